"""Rows whose keys are cut among a GPU's blocks: decoding, and the last wave of either pass."""

import math
from itertools import accumulate

import pytest
import torch

import reference
import spanattn
from checks import Expected, assert_identical, assert_l2_close, assert_lse_close, kernels_among
from spanattn import masks
from spanattn._api.attention import attention_gradients
from spanattn._runtime.options import DEFAULT_OPTIONS
from spanattn.masks import _lenient

pytestmark = pytest.mark.gpu

HALF_DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
HEAD_SIZES = pytest.mark.parametrize(
    ("size", "value_size"), [(64, 64), (88, 88), (128, 128), (192, 128), (256, 256), (20, 131)]
)
# Rows for the decoding kernel, and for the forward kernel's last wave.
EITHER_KERNEL = pytest.mark.parametrize("queries", [3, 150])


def kernels_of(function):
    return kernels_among(("decode_attention", "merge_decoded_rows", "forward_attention", "merge_wave_rows"), function)


def test_each_shape_takes_its_kernels(gpu):
    def kernels(queries, keys, mask=None, **options):
        inputs = gpu.inputs(1, queries, keys, 8, 2)
        return kernels_of(lambda: gpu.attention(*inputs, mask, **options))

    assert kernels(1, 200) == ["decode_attention"]
    assert kernels(16, 5000, masks.causal()) == ["decode_attention", "merge_decoded_rows"]
    assert kernels(150, 5000, masks.causal()) == ["forward_attention", "merge_wave_rows"]
    assert kernels(150, 5000, sinks=[0.5] * 8) == ["forward_attention", "merge_wave_rows"]
    assert kernels(150, 5000, deterministic=True) == ["forward_attention"]
    assert kernels(150, 5000, masks.packed([0, 1, 150], [0, 3000, 5000]))[:3] == [
        "decode_attention",
        "merge_decoded_rows",
        "forward_attention",
    ]


@HALF_DTYPES
@HEAD_SIZES
@pytest.mark.parametrize(
    ("queries", "heads", "key_heads"), [(1, 8, 2), (5, 10, 2), (13, 4, 1), (20, 16, 2), (32, 4, 2), (200, 2, 1)]
)
def test_ragged_lengths(gpu, dtype, size, value_size, queries, heads, key_heads):
    lengths = [4500, 0, 1, 777]
    inside, visible = (
        reference.padded([queries] * 4, lengths, queries, 4600, rule)
        for rule in (reference.everything, reference.causal)
    )
    q, k, v = gpu.inputs(4, queries, 4600, heads, key_heads, size, value_size, dtype)
    mask = masks.padded(k_lens=gpu.tensor(lengths)) & masks.causal()
    gpu.check(q, k, v, mask, visible, inside=inside)


@pytest.mark.parametrize("deterministic", [False, True])
def test_many_sequences_that_decode_beside_some_that_prefill(gpu, deterministic):
    q_lens = [300 if n % 30 == 7 else [1, 1, 0, 4, 16, 17][n % 6] for n in range(80)]
    k_lens = [4200 if n % 25 == 1 else n * 37 % 150 for n in range(80)]
    cu_q, cu_k = (list(accumulate(lengths, initial=2)) for lengths in (q_lens, k_lens))
    sizes = (cu_q[-1] + 40, cu_k[-1] + 3)
    inside, visible = (reference.packed(cu_q, cu_k, *sizes, rule) for rule in (reference.everything, reference.causal))
    mask = _lenient.packed(gpu.tensor(cu_q), gpu.tensor(cu_k)) & masks.causal()
    inputs = gpu.inputs(1, *sizes, 4, 1, 64)
    gpu.check(*inputs, mask, visible, inside=inside, gradients=False, plain_options={}, deterministic=deterministic)


@pytest.mark.parametrize("queries", [1, 8, 9, 40])
def test_deterministic_bits_do_not_depend_on_the_batch(gpu, queries):
    q, k, v = gpu.inputs(None, 500, 30000, 14, 2, 64, dtype=torch.bfloat16)
    alone = gpu.run(q[:queries], k[:19802], v[:19802], masks.causal(), deterministic=True)
    packed = masks.packed([0, queries, queries + 1, 500], [0, 19802, 25000, 30000])
    padded = masks.padded([queries, 250], [19802, 30000])
    among_packed = gpu.run(q, k, v, packed & masks.causal(), deterministic=True)
    rows = (q.unflatten(0, (2, 250)), k.expand(2, -1, -1, -1), v.expand(2, -1, -1, -1))
    among_padded = gpu.run(*rows, padded & masks.causal(), deterministic=True)
    assert_identical(alone[:2], [result[:queries] for result in among_packed[:2]])
    assert_identical(alone[:2], [result[0, :queries] for result in among_padded[:2]])


@EITHER_KERNEL
@pytest.mark.parametrize("scale", [30.0, -1e7, 1e30, 0.0])
def test_extreme_scales(gpu, queries, scale):
    q, k, v = gpu.inputs(1, queries, 5000, 4, 2, 128, dtype=torch.bfloat16)
    Expected(q, k, v, scale=scale).assert_matches(gpu.run(q, k, v, scale=scale), unit_normal=False)


@EITHER_KERNEL
@pytest.mark.parametrize("jump", [85, 3000])
def test_one_piece_far_above_the_others(gpu, queries, jump):
    q, k, v = gpu.inputs(1, queries, 5000, 4, 2, 64, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 0, 0
    k[:, 3333, :, 0] = 8
    q[:, 1::50, ::2, 0] = jump
    gpu.check(q, k, v, unit_normal=False)


@EITHER_KERNEL
@pytest.mark.parametrize("with_sinks", [False, True])
def test_options_count_once(gpu, queries, with_sinks):
    q, k, v = gpu.inputs(2, queries, 5000, 4, 2)
    slopes = gpu.tensor([0.0, 1e-3, 0.01, 0.3])
    options = {"softcap": 2.0} | ({"sinks": gpu.randn(2, 4) + 7} if with_sinks else {})
    plain = options | {"bias": -slopes.double()[:, None, None] * gpu.tensor(reference.offset(queries, 5000)).abs()}
    visible = reference.window(4500, 0)(queries, 5000)
    gpu.check(q, k, v, masks.window(4500, 0), visible, plain_options=plain, alibi_slopes=slopes, **options)


@pytest.mark.parametrize("added", [0, 1])
def test_pieces_that_a_dense_mask_leaves_empty(gpu, added):
    q, k, v = gpu.inputs(1, 2, 9000, 4, 2, 128)
    visible = torch.rand(2, 9000) < 0.5
    visible[:, 1000:6000], visible[1, :8000] = False, False
    values = gpu.randn(2, 9000) * added
    mask = masks.dense(values.masked_fill(~visible.cuda(), -math.inf))
    gpu.check(q, k, v, mask, visible, plain_options={"bias": values.double()})


def test_the_last_of_several_waves(gpu):
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    gpu.check(*gpu.inputs(1, 128 * (2 * processors + 5) - 9, 4200, 1, 1, 128), gradients=False)


@HALF_DTYPES
@pytest.mark.parametrize(("keys", "size", "value_size"), [(300, 128, 128), (90, 100, 20), (128 * 34 + 5, 128, 128)])
def test_the_last_wave_of_the_backward_pass(gpu, dtype, keys, size, value_size):
    q, k, v = gpu.inputs(2, 4200, keys, 4, 2, size, value_size, dtype)
    gpu.check(q, k, v)
    dout = gpu.randn(2, 4200, 4, value_size, dtype=dtype)
    assert_identical(*(gpu.run(q, k, v, dout=dout)[3:] for _ in range(2)))


def test_that_wave_adds_to_float32_gradients(gpu):
    q, k, v = gpu.inputs(1, 4200, 300, 2, 1, 128)
    dout, sums = torch.randn_like(q), [torch.ones_like(tensor, dtype=torch.float32) for tensor in (q, k, v)]
    out, lse = gpu.attention(q, k, v, return_lse=True)
    options = DEFAULT_OPTIONS._replace(backend=gpu.backend)
    attention_gradients(dout, q, k, v, out, lse, None, options, into=sums, accumulate=True)
    for name, total, exact in zip(("dq", "dk", "dv"), sums, Expected(q, k, v, None, dout).exact[2:], strict=True):
        assert_l2_close(total - 1, exact, q.dtype, name)


@EITHER_KERNEL
def test_pieces_merge_into_the_result_of_other_chunks(gpu, queries):
    q, k, v = gpu.inputs(2, queries, 9000, 4, 2, 72)
    chunks = (tensor.split([3000, 100, 5900], 1) for tensor in (k, v))
    mask = masks.padded(k_lens=[9000, 3050]) & masks.causal()
    out, lse = spanattn.chunked_attention(q, *chunks, mask, return_lse=True, backend=gpu.backend)
    expected = Expected(q, k, v, reference.padded([queries] * 2, [9000, 3050], queries, 9000, reference.causal)).exact
    assert_l2_close(out, expected.out, q.dtype)
    assert_lse_close(lse, expected.lse)


@EITHER_KERNEL
def test_nan_in_one_piece_reaches_the_result(gpu, queries):
    q, k, v = gpu.inputs(1, queries, 5000)
    k[0, 2500, 1, 5] = math.nan
    out = gpu.attention(q, k, v)
    assert out[:, :, 1].isnan().all()
    assert out[:, :, 0].isfinite().all()
