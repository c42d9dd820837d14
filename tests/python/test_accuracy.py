"""Results and gradients against float64, over shapes and dtypes."""

import pytest
import torch

import reference
from checks import Expected, assert_identical
from spanattn import masks

pytestmark = pytest.mark.each_cpu_level

HALVES = [torch.bfloat16, torch.float16]
# Around the kernel's tiles of 128 queries by 128 or 80 keys, and well above them.
LENGTHS = [(1, 1), (1, 300), (7, 3), (127, 129), (128, 128), (129, 79), (200, 80), (256, 81), (257, 161), (700, 1100)]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("sharpness", [1, 4])
@pytest.mark.parametrize("is_causal", [False, True])
def test_half_precision(target, dtype, sharpness, is_causal):
    q, k, v = target.inputs(2, 300, 333, size=64, dtype=dtype)
    mask, visible = (masks.causal(), reference.causal(300, 333)) if is_causal else (None, None)
    target.check(q, k, v, mask, visible, scale=sharpness / 8)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("queries", "keys", "seen"), [(6000, 2, 2), (3000, 3000, 3), (2, 6, 6), (3, 500, 500)])
def test_peaked_scores_of_few_keys_or_few_rows(target, dtype, queries, keys, seen):
    """With delta from the rounded `out`, these exceed the bound always, or for some seeds."""
    for _ in range(1 if queries > 100 else 10):
        q, k, v = target.inputs(1, queries, keys, heads=4, size=64, dtype=dtype)
        mask, visible = masks.window(seen - 1, 0), reference.window(seen - 1, 0)(queries, keys)
        target.check(q * 4, k, v, *((mask, visible) if seen < keys else ()))


def check_full_precision(target, dtype, sharpness):
    q, k, v = target.inputs(2, 300, 333, size=64, dtype=dtype)
    results = target.check(q, k, v, masks.causal(), reference.causal(300, 333), scale=sharpness / 8)
    assert {tensor.dtype for tensor in results} == {dtype}


@pytest.mark.parametrize("sharpness", [1, 4])
def test_float32(float32_target, sharpness):
    check_full_precision(float32_target, torch.float32, sharpness)


@pytest.mark.parametrize("sharpness", [1, 4])
def test_float64(portable, sharpness):
    check_full_precision(portable, torch.float64, sharpness)


@pytest.mark.parametrize(("q_len", "k_len"), LENGTHS)
@pytest.mark.parametrize("size", [64, 256])
def test_lengths(target, q_len, k_len, size):
    q, k, v = target.inputs(1, q_len, k_len, size=size)
    target.check(q, k, v)
    target.check(q, k, v, masks.causal(), reference.causal(q_len, k_len))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("size", "value_size"),
    [(s, s) for s in (1, 3, 8, 40, 65, 96, 128, 136, 192, 255)] + [(192, 128), (160, 72), (16, 256), (256, 1)],
)
def test_head_sizes(target, dtype, size, value_size):
    q, k, v = target.inputs(1, 140, 170, size=size, value_size=value_size, dtype=dtype)
    target.check(q, k, v, masks.causal(), reference.causal(140, 170))


def test_head_size_beyond_the_kernels(portable):
    portable.check(*portable.inputs(1, 40, 50, size=576, value_size=512))


@pytest.mark.parametrize(("heads", "key_heads"), [(6, 1), (6, 2), (6, 3), (21, 7)])
def test_grouped_heads(target, heads, key_heads):
    target.check(*target.inputs(2, 150, 140, heads, key_heads), masks.causal(), reference.causal(150, 140))


@pytest.mark.parametrize("is_causal", [False, True])
def test_several_hundred_work_items(target, is_causal):
    mask, visible = (masks.causal(), reference.causal(650, 520)) if is_causal else (None, None)
    target.check(*target.inputs(5, 650, 520, heads=12, key_heads=6, size=16), mask, visible)


def test_long_rows(target):
    target.check(*target.inputs(1, 130, 20000, heads=2, key_heads=1, size=16))


def test_three_axes_are_a_batch_of_one(target):
    q, k, v = target.inputs(None, 150, 170, heads=4, key_heads=2, value_size=24)
    results = target.check(q, k, v, masks.causal(), reference.causal(150, 170))
    assert results.out.shape == (150, 4, 24)
    assert results.lse.shape == (150, 4)
    assert (results.out.dtype, results.lse.dtype) == (q.dtype, torch.float32)


def test_lse_is_differentiable(target):
    q, k, v = target.inputs(2, 150, 130)
    dout, dlse, visible = target.randn(2, 150, 2, 32), target.randn(2, 150, 2), reference.causal(150, 130)
    Expected(q, k, v, visible, dout, dlse).assert_matches(target.run(q, k, v, masks.causal(), dout=dout, dlse=dlse))


def test_a_loss_of_lse_alone(target):
    q, k, v = (tensor.requires_grad_() for tensor in target.inputs(2, 50, 60))
    dlse = target.randn(2, 50, 2, dtype=torch.float32)
    _, lse = target.attention(q, k, v, return_lse=True)
    expected = target.run(q, k, v, dout=torch.zeros_like(q), dlse=dlse)
    assert_identical(torch.autograd.grad(lse, (q, k, v), dlse), expected[2:])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("q_len", "k_len"), [(200, 200), (90, 200)])
def test_inference_without_lse(target, dtype, is_causal, q_len, k_len):
    q, k, v = target.inputs(2, q_len, k_len, heads=4, key_heads=2, size=64, dtype=dtype)
    mask, visible = (masks.causal(), reference.causal(q_len, k_len)) if is_causal else (None, None)
    out = target.attention(q, k, v, mask)
    assert out.is_contiguous()
    Expected(q, k, v, visible).assert_matches(target.run(q, k, v, mask)._replace(out=out))
