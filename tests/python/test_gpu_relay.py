"""Backward passes in which several blocks share a key head's query heads, and add to its dK and dV in turn."""

from functools import partial

import pytest
import torch

import reference
import spanattn
from checks import Expected, Results, Target, Trial, assert_identical, assert_repeats, kernels_among
from memory import fenced_allocations
from spanattn import masks
from spanattn.masks import _lenient
from test_gpu_forward import HEAD_SIZES

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:spanattn falls back")]


def has_relay(function):
    """Of tensors that need no other copies: a relay's sums are rounded by one."""
    return bool(kernels_among(["copy_vectors"], function))


@HEAD_SIZES
@pytest.mark.parametrize("options", [{}, {"softcap": 4.0}, {"deterministic": True}], ids=str)
def test_one_key_head_gives_the_same_gradients_every_time(gpu, size, value_size, options):
    q, k, v = gpu.inputs(1, 1500, 1400, 16, 1, size, value_size, torch.bfloat16)
    plain = {name: value for name, value in options.items() if name == "softcap"}
    trial = Trial(q, k, v, masks.causal(), reference.causal(1500, 1400), plain_options=plain, **options)
    run = partial(gpu.run, *trial.arguments, **trial.options)
    with fenced_allocations():
        first = trial.check(gpu)
    assert has_relay(run)
    for _ in range(5):
        assert_repeats(run(), first)


@pytest.mark.parametrize(("size", "value_size"), [(100, 37), (64, 64)])
def test_packed_sequences_with_padding_and_without_queries(gpu, size, value_size):
    layout = ([3, 900, 900, 2400, 2411], [7, 1000, 1200, 2500, 2500], 2450, 2600)
    q, k, v = gpu.inputs(None, 2450, 2600, 24, 2, size, value_size)
    mask, visible = _lenient.packed(*layout[:2]) & masks.causal(), reference.packed(*layout, reference.causal)
    gpu.check(q, k, v, mask, visible, inside=reference.packed(*layout))


@pytest.mark.parametrize("map_heads", [1, 8])
def test_a_long_pattern_has_one_unless_it_differs_between_heads(gpu, map_heads):
    keep = torch.rand(map_heads, 33, 33) < 0.3
    q, k, v = gpu.inputs(1, 4200, 4200, 8, 2, 64)
    trial = Trial(q, k, v, masks.blocks(keep.cuda()), reference.blocks(keep, 128, 128, 4200, 4200))
    assert has_relay(partial(trial.check, gpu)) == (map_heads == 1)


@pytest.mark.hopper
def test_many_sequences_whose_passes_run_beside_it():
    gpu = Target("cuda", "sm90")
    q, k, v = gpu.inputs(6, 4096, 4096, 16, 2, 128, dtype=torch.bfloat16)
    dout = torch.randn_like(q)
    run = partial(gpu.run, q, k, v, masks.causal(), dout=dout)
    assert has_relay(run)
    assert kernels_among(["finish_shares"], run)
    results = run()
    assert_repeats(run(), results)
    rows, columns = (-1, slice(None), slice(-8, None)), (-1, slice(None), slice(-1, None))
    own = Results(*(x[rows] for x in results[:3]), *(x[columns] for x in results[3:]))
    Expected(q[rows], k[columns], v[columns], reference.causal(4096, 4096), dout[rows]).assert_matches(own)


def test_a_deterministic_sequence_ignores_the_rest_of_the_batch(gpu):
    q, k, v = gpu.inputs(40, 700, 700, 8, 1, 128, dtype=torch.bfloat16)
    dout = torch.randn_like(q)
    together = gpu.run(q, k, v, masks.causal(), dout=dout, deterministic=True)
    alone = gpu.run(q[-1:], k[-1:], v[-1:], masks.causal(), dout=dout[-1:], deterministic=True)
    assert_identical([x[-1:] for x in together], alone)


def test_chunks_add_to_the_sums_that_they_are_given(gpu):
    q, k, v = (x.requires_grad_() for x in gpu.inputs(1, 1500, 1500, 16, 1, 64))
    dout = torch.randn_like(q)
    chunks = (x.split(600, 1) for x in (k, v))
    out, lse = spanattn.chunked_attention(q, *chunks, masks.causal(), return_lse=True, backend=gpu.backend)
    results = Results(out, lse, *torch.autograd.grad(out, (q, k, v), dout))
    Expected(q, k, v, reference.causal(1500, 1500), dout).assert_matches(results)
