"""Backward passes large enough for the passes over the queries to run beside the main kernel."""

import random
from functools import partial
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch

import reference
from checks import Expected, Results, Target, Trial, assert_repeats, kernels_among, largest
from memory import fenced_allocations
from spanattn import masks
from spanattn._runtime import passes
from spanattn.masks import _lenient

pytestmark = [pytest.mark.hopper, pytest.mark.filterwarnings("error:spanattn falls back")]

SM90 = Target("cuda", "sm90")
HEAD_SIZES = pytest.mark.parametrize(("size", "value_size"), [(64, 64), (72, 96), (128, 128), (100, 37), (192, 128)])
SIDE_KERNELS = ["prepare_shares", "finish_shares"]


def in_turn():
    """A spare multiprocessor makes the passes run before and after the main kernel."""
    return mock.patch.object(passes, "backward", partial(passes.backward, spare_processors=1))


def run_both_ways(*arguments, **options):
    """Returns the results from beside the main kernel, which differ at most in the order of their sums."""
    results = []
    with in_turn():
        assert not kernels_among(SIDE_KERNELS, lambda: results.append(SM90.run(*arguments, **options)))
    with fenced_allocations():
        assert kernels_among(SIDE_KERNELS, lambda: results.append(SM90.run(*arguments, **options))) == SIDE_KERNELS
    for expected, got in zip(*results, strict=True):
        assert_within_last_bit(got, expected)
    return results[1]


def assert_within_last_bit(got, expected):
    scale = largest(expected.nan_to_num(neginf=0))
    torch.testing.assert_close(got, expected, rtol=max(torch.finfo(got.dtype).eps, 1e-5), atol=1e-5 * scale)


def random_offsets(seed, lengths, count, first):
    return list(accumulate(random.Random(seed).choices(lengths, k=count), initial=first))


@HEAD_SIZES
@pytest.mark.parametrize("kind", ["full", "causal", "window", "blocks"])
def test_masks_on_the_gpu(size, value_size, kind):
    """The first queries of the causal mask, and some of the blocks, are in no tile."""
    keep = torch.rand(24, 5, 4) < 0.4
    mask, visible = {
        "full": (None, None),
        "causal": (masks.causal(), reference.causal(555, 400)),
        "window": (masks.window(90, 10), reference.window(90, 10)(555, 400)),
        "blocks": (masks.blocks(keep.cuda()), reference.blocks(keep, 128, 128, 555, 400)),
    }[kind]
    q, k, v = SM90.inputs(36, 555, 400, 24, 12, size, value_size, torch.bfloat16)
    dout = SM90.randn(36, 555, 24, value_size, dtype=q.dtype)
    results = run_both_ways(q, k, v, mask, dout=dout)
    Expected(q[-2:], k[-2:], v[-2:], visible, dout[-2:]).assert_matches(Results(*(x[-2:] for x in results)))


@HEAD_SIZES
@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("shares_offsets", [True, False])
def test_packed_sequences_of_every_length_on_the_gpu(size, value_size, group, shares_offsets):
    """Some have no queries or no keys, and some tokens are in no sequence."""
    lengths = [0, 1, 20, 64, 129, 300, 777, 2200]
    q_offsets = random_offsets(size, lengths, 30, 21)
    k_offsets = q_offsets if shares_offsets else random_offsets(group, lengths, 30, 3)
    q, k, v = SM90.inputs(None, q_offsets[-1] + 70, k_offsets[-1] + 200, 24, 24 // group, size, value_size)
    dout = SM90.randn(*q.shape[:2], value_size)
    results = run_both_ways(q, k, v, _lenient.packed(q_offsets, k_offsets) & masks.causal(), dout=dout)
    assert not results.dq[: q_offsets[0]].any()
    assert not results.dq[q_offsets[-1] :].any()
    for queries, keys in zip(pairwise(q_offsets), pairwise(k_offsets), strict=True):
        rows, columns = (slice(*queries), slice(-group, None)), (slice(*keys), slice(-1, None))
        if queries[0] == queries[1] or keys[0] == keys[1]:
            assert not results.dq[rows].any()
            continue
        visible = reference.causal(queries[1] - queries[0], keys[1] - keys[0])
        own = Results(*(x[rows] for x in results[:3]), *(x[columns] for x in results[3:]))
        Expected(q[rows], k[columns], v[columns], visible, dout[rows]).assert_matches(own, unit_normal=False)


def test_more_sequences_than_a_block_has_threads_on_the_gpu():
    offsets = random_offsets(0, [0, 5, 300, 900], 1500, 0)
    q, k, v = SM90.inputs(None, offsets[-1], offsets[-1], 2, 1, 64)
    run_both_ways(q, k, v, masks.packed(offsets) & masks.causal(), dout=torch.randn_like(q))


def test_padding_that_holds_nan_on_the_gpu():
    q_lens, k_lens = [500, 0, 17, 500, 333, 64] * 3, [500, 200, 500, 0, 3, 129] * 3
    visible = reference.padded(q_lens, k_lens, 500, 500)
    trial = Trial(*SM90.inputs(18, 500, 500, 32, 8, 64), _lenient.padded(q_lens, k_lens), visible, inside=visible)
    trial.expected.assert_matches(run_both_ways(*trial.arguments, **trial.options))


@pytest.mark.parametrize("size", [64, 128, 192])
def test_options_and_the_gradient_of_lse_on_the_gpu(size):
    q, k, v = SM90.inputs(30, 400, 400, 24, 8, size, 64)
    dout, dlse, options = torch.randn_like(q[..., :64]), torch.randn(30, 400, 24, device="cuda"), {"softcap": 5.0}
    results = run_both_ways(q, k, v, masks.causal(), dout=dout, dlse=dlse, **options)
    expected = Expected(q[:2], k[:2], v[:2], reference.causal(400, 400), dout[:2], dlse[:2], **options)
    expected.assert_matches(Results(*(x[:2] for x in results)))


def test_the_gradient_of_sinks_reads_the_queries_that_no_ticket_has_on_the_gpu():
    offsets = random_offsets(0, [0, 9, 600, 900], 24, 5)
    q, k, v = (x.requires_grad_() for x in SM90.inputs(None, offsets[-1] + 9, offsets[-1] + 9, 24, 8, 64))
    sinks = torch.randn(24, device="cuda", requires_grad=True)
    results = SM90.attention(q, k, v, _lenient.packed(offsets), sinks=sinks, return_lse=True)
    given = [torch.randn_like(result) for result in results]
    gradients = partial(torch.autograd.grad, results, (q, k, v, sinks), given, retain_graph=True)
    with in_turn():
        expected = gradients()
    with fenced_allocations():
        for got, own in zip(gradients() + gradients(), expected * 2, strict=True):
            assert_within_last_bit(got, own)


def test_a_graph_and_two_streams_at_once_on_the_gpu():
    q, k, v = SM90.inputs(16, 700, 700, 32, 8, 128, dtype=torch.bfloat16)
    dout, graph, streams = torch.randn_like(q), torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in range(2)]
    run = partial(SM90.run, q, k, v, masks.causal(), dout=dout)
    expected = run()
    with torch.cuda.graph(graph):
        replayed = run()
    for _ in range(5):
        replayed.dq.fill_(torch.nan)
        torch.cuda.synchronize()
        results = [replayed]
        for stream in streams:
            with torch.cuda.stream(stream):
                results.append(run())
        graph.replay()
        torch.cuda.synchronize()
        for own in results:
            assert_repeats(own, expected)
