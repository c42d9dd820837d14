"""Passes of so many waves that their jobs are listed, and backward ones in which a block writes dQ whole."""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch

import reference
import spanattn
from checks import Expected, Target, assert_identical, assert_l2_close, assert_repeats, dirty_allocator
from random_call import RandomCall
from spanattn import masks
from spanattn._runtime import passes
from spanattn.masks import _lenient

pytestmark = [pytest.mark.hopper, pytest.mark.filterwarnings("error:spanattn falls back")]

SM90 = Target("cuda", "sm90")


@pytest.fixture(params=[1], ids="cuda-{}-blocks".format)
def few_blocks(request, monkeypatch):
    """So that small problems have many waves."""
    spare = torch.cuda.get_device_properties().multi_processor_count - request.param
    for name in ("forward", "backward"):
        monkeypatch.setattr(passes, name, partial(getattr(passes, name), spare_processors=spare))


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (256, 256)])
@pytest.mark.parametrize("key_heads", [12, 4])
@pytest.mark.parametrize("kind", ["full", "causal", "window", "blocks"])
def test_masks(few_blocks, size, value_size, key_heads, kind):
    keep = torch.rand(12, 6, 7) < 0.4
    mask, visible = {
        "full": (None, None),
        "causal": (masks.causal(), reference.causal(700, 850)),
        "window": (masks.window(90, 10), reference.window(90, 10)(700, 850)),
        "blocks": (masks.blocks(keep.cuda()), reference.blocks(keep, 128, 128, 700, 850)),
    }[kind]
    SM90.check(*SM90.inputs(3, 700, 850, 12, key_heads, size, value_size, torch.bfloat16), mask, visible)


@pytest.mark.parametrize("size", [64, 128, 192, 256])
@pytest.mark.parametrize("options", [{}, {"softcap": 20.0}, {"deterministic": True}], ids=str)
@pytest.mark.parametrize("lengths", [[0, 3, 130, 260, 401], [0, 9, 32, 33, 70, 200, 330]], ids=["long", "some-short"])
def test_packed_with_sequences_of_one_tile_and_of_none(few_blocks, size, options, lengths):
    rng = random.Random(size)
    q_offsets, k_offsets = (list(accumulate(rng.choices(lengths, k=23), initial=first)) for first in (21, 3))
    queries, keys = q_offsets[-1] + 40, k_offsets[-1] + 5
    mask = _lenient.packed(q_offsets, k_offsets) & masks.causal()
    visible = reference.packed(q_offsets, k_offsets, queries, keys, reference.causal)
    plain = {name: value for name, value in options.items() if name != "deterministic"}
    inputs = SM90.inputs(None, queries, keys, 12, 12 if len(lengths) > 5 else 4, size, min(size, 128))
    SM90.check(*inputs, mask, visible, inside=visible, plain_options=plain, **options)


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_seeded_sample_of_calls(few_blocks, seed):
    rng = random.Random(seed)
    for _ in range(10):
        RandomCall(SM90, rng).check()


def test_chunks_that_add_to_a_float32_dq(few_blocks):
    q, k, v = SM90.inputs(2, 900, 1800, 8, size=128, dtype=torch.bfloat16)
    dout, leaves = torch.randn_like(q), [tensor.requires_grad_() for tensor in (q, k, v)]
    out, lse = spanattn.chunked_attention(q, k.chunk(2, 1), v.chunk(2, 1), masks.causal(), return_lse=True)
    expected = Expected(q, k, v, reference.causal(900, 1800), dout)
    expected.assert_matches(type(expected.exact)(out, lse, *torch.autograd.grad(out, leaves, dout)))


@pytest.mark.parametrize("mask", [None, masks.causal(), masks.window(300, 0)], ids=["full", "causal", "window"])
def test_listed_jobs_give_the_bits_of_one_row_at_a_time_on_the_gpu(mask):
    """One row is too few waves for a list."""
    q, k, v = SM90.inputs(12, 1500, 1500, 32, 16, 128, dtype=torch.bfloat16)
    dout = torch.randn_like(q)
    rows = [
        SM90.run(*(x[n : n + 1] for x in (q, k, v)), mask, dout=dout[n : n + 1], deterministic=True) for n in range(12)
    ]
    expected = [torch.cat(parts) for parts in zip(*rows, strict=True)]
    first = SM90.run(q, k, v, mask, dout=dout)
    for _ in range(3):
        dirty_allocator(q.float())
        assert_identical(SM90.run(q, k, v, mask, dout=dout, deterministic=True), expected)
        assert_repeats(SM90.run(q, k, v, mask, dout=dout), first)


@pytest.mark.parametrize(("size", "value_size"), [(128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("tokens", [64, 600, 2500])
def test_the_first_keys_dv_is_off_by_little_more_than_its_own_rounding_on_the_gpu(size, value_size, tokens):
    """A sweep meets the first queries last."""
    q, k, v = (tensor / 10 for tensor in SM90.inputs(2, tokens, tokens, 8, 2, size, value_size, torch.bfloat16))
    dout = SM90.randn(2, tokens, 8, value_size, dtype=q.dtype)
    got = SM90.run(q, k, v, masks.causal(), dout=dout).dv[:, :8]
    exact = Expected(q, k, v, reference.causal(tokens, tokens), dout).exact.dv[:, :8]
    assert (got - exact).norm() <= 1.08 * (exact.bfloat16() - exact).norm()


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("keys", [100, 512])
@pytest.mark.parametrize("mask", [None, masks.window(3000, 3000)], ids=["equal", "listed"])
def test_values_that_overflow_in_a_few_of_many_short_jobs_on_the_gpu(size, keys, mask):
    """Their warps must store nothing, nor pass anything on to the next job, which starts without clearing its rows."""
    q, k, v = SM90.inputs(4, 3000, keys, 40, 40, size, dtype=torch.bfloat16)
    calm = SM90.attention(q, k, v, mask)
    q[1, ..., 3::8, 0], k[1, ..., 3::8, 0] = 8, 0
    k[1, -1, 3::8, 0] = 1.5 * size**0.5
    v[1, :, 3::8] *= 2.0**118
    out = SM90.attention(q, k, v, mask)
    wild = (slice(1, 2), slice(None), slice(3, None, 8))
    assert_l2_close(out[wild], Expected(q[wild], k[wild], v[wild]).exact.out, torch.bfloat16)
    calm[wild] = out[wild]
    assert_identical([out], [calm])


@pytest.mark.parametrize(
    ("size", "value_size"), [(64, 64), (128, 128), (100, 37), (24, 24), (192, 128), (200, 256), (256, 256)]
)
@pytest.mark.parametrize("options", [{}, {"softcap": 20.0}], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(3001, 77), (128, 128), (45, 100), (333, 61)])
def test_one_tile_of_keys_on_the_gpu(size, value_size, options, queries, keys):
    """Under the causal mask, the first of many queries are in no tile."""
    inputs = SM90.inputs(2, queries, keys, 6, 2, size, value_size, torch.bfloat16)
    SM90.check(*inputs, **options)
    SM90.check(*inputs, masks.causal(), reference.causal(queries, keys), **options)


@pytest.mark.parametrize(("keys", "size", "value_size"), [(77, 64, 64), (128, 192, 128), (64, 256, 256)])
def test_one_tile_of_keys_needs_no_float32_dq_on_the_gpu(keys, size, value_size):
    q, k, v = (tensor.requires_grad_() for tensor in SM90.inputs(2, 8192, keys, 20, 20, size, value_size))
    out = SM90.attention(q, k, v)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(out, (q, k, v), out.detach())
    assert torch.cuda.max_memory_allocated() - before < 1.5 * q.nbytes
