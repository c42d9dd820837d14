"""The GPU's softmax, whose reference lags behind each row's maximum."""

import math

import pytest
import torch

import reference
from checks import Expected, assert_identical, assert_l2_close
from spanattn import masks
from test_gpu_forward import HALF_DTYPES, HEAD_SIZES, check_forward

pytestmark = pytest.mark.gpu


@HALF_DTYPES
@HEAD_SIZES
@pytest.mark.parametrize("q_len", [700, 2500])
@pytest.mark.parametrize("jump", [30, 85, 200, 3000])
def test_a_late_key_far_above_the_anchor(gpu, dtype, size, value_size, q_len, jump):
    """Some rows need a new anchor, some a peak, and their neighbours neither."""
    q, k, v = gpu.inputs(1, q_len, q_len - 100, 16, 16, size, value_size, dtype)
    q[..., 0], k[..., 0] = 0, 0
    k[:, 500, :, 0] = size**0.5
    q[:, 5::97, ::2, 0] = jump
    check_forward(gpu, q, k, v)


@HALF_DTYPES
@HEAD_SIZES
@pytest.mark.parametrize("shift", [-60, -9, 5, 25, 60])
def test_scores_on_either_side_of_a_zero_anchor(gpu, dtype, size, value_size, shift):
    q, k, v = gpu.inputs(1, 400, 900, 2, 2, size, value_size, dtype)
    q[..., 0], k[..., 0] = shift, size**0.5
    check_forward(gpu, q, k, v, masks.window(600, 0), reference.window(600, 0)(400, 900))


@HALF_DTYPES
@pytest.mark.parametrize("step", [3, 20, -20])
def test_scores_that_move_at_every_tile(gpu, dtype, step):
    q, k, v = gpu.inputs(1, 300, 2000, 4, 4, 64, dtype=dtype)
    q[..., 0] = 8
    k[..., 0] = (torch.arange(2000, device="cuda") // 128 * step)[:, None]
    check_forward(gpu, q, k, v)


def test_every_row_moving_its_anchor_under_a_mask(gpu):
    q, k, v = gpu.inputs(2, 1500, 1500, 40, 40, 128, dtype=torch.bfloat16)
    results = gpu.run(q, k, v, masks.causal(), scale=30.0)
    Expected(q, k, v, reference.causal(1500, 1500), scale=30.0).assert_matches(results, unit_normal=False)


def test_values_that_overflow_only_under_a_low_anchor(gpu):
    q, k, v = gpu.inputs(1, 200, 300, 2, 2, 64, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 8, 0
    k[:, 290, :, 0] = 12
    assert_l2_close(gpu.attention(q, k, v * 2.0**118), Expected(q, k, v * 2.0**118).exact.out, torch.bfloat16)


@pytest.mark.parametrize("gain", [1, 300])
def test_a_sequence_has_the_same_bits_paired_or_not(gpu, gain):
    q, k, v = gpu.inputs(1, 2600, 2600, 8, 8, 128, dtype=torch.bfloat16)
    q[:, ::50] *= gain
    alone = gpu.run(q[:, :2300], k[:, :2300], v[:, :2300], deterministic=True)
    among_short_ones = gpu.run(q, k, v, masks.packed([0, 2300, 2400, 2500, 2600]), deterministic=True)
    assert_identical(alone[:2], [result[:, :2300] for result in among_short_ones[:2]])


def test_nan_in_an_attended_key_survives_the_second_try(gpu):
    q, k, v = gpu.inputs(1, 2500, 2400, size=128)
    k[0, 300, 1, 5] = math.nan
    out = gpu.attention(q, k, v)
    assert out[:, :, 1].isnan().all()
    assert out[:, :, 0].isfinite().all()


@HALF_DTYPES
@HEAD_SIZES
@pytest.mark.parametrize("mask", [None, masks.causal()], ids=["full", "causal"])
def test_no_bit_depends_on_whether_a_tile_was_redone(gpu, dtype, size, value_size, mask):
    """A few rows make their warps compute tiles again, or look at maxima first; the other rows must not notice."""
    q, k, v = gpu.inputs(1, 2304, 2304, 4, 4, size, value_size, dtype)
    q[:, ::3] *= 12
    disturbed = q.clone()
    disturbed[:, 7::16] *= 100
    calm = torch.arange(2304) % 16 != 7
    first, second = (gpu.run(own, k, v, mask, deterministic=True) for own in (q, disturbed))
    assert_identical(*([result[:, calm] for result in results[:2]] for results in (first, second)))


@pytest.mark.parametrize("jump", [-math.inf, -1e30])
def test_first_keys_far_below_the_rest(gpu, jump):
    q, k, v = gpu.inputs(1, 200, 256, size=64, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 1, 0
    k[:, :40, :, 0] = jump
    assert_l2_close(gpu.attention(q, k, v), Expected(q, k[:, 40:], v[:, 40:]).exact.out, torch.bfloat16)
