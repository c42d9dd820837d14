import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch

import reference
from spanattn.compat.sdpa import scaled_dot_product_attention as ours
from surfaces import CPU, check, everywhere, heads_first


def grouped(**keywords):
    return heads_first(lambda *qkv: ours(*qkv, enable_gqa=True, **keywords))


@everywhere
@pytest.mark.parametrize(("q_len", "k_len"), [(90, 150), (150, 90)])
def test_causal_is_top_left(place, q_len, k_len):
    q, k, v = place.inputs(2, q_len, k_len, value_size=32)
    check(grouped(is_causal=True, scale=0.2), q, k, v, reference.causal_top_left(q_len, k_len), scale=0.2)


@everywhere
@pytest.mark.parametrize("is_additive", [False, True], ids=["boolean", "additive"])
def test_a_wholly_masked_row_is_zero(place, is_additive):
    visible = torch.rand(2, 1, 90, 150) < 0.5
    visible[:, :, 7] = False
    bias = place.randn(2, 1, 90, 150) if is_additive else None
    mask = visible.to(place.device)
    mask = bias.masked_fill(~mask, torch.finfo(bias.dtype).min) if is_additive else mask
    check(grouped(attn_mask=mask), *place.inputs(2, 90, 150), visible, bias=bias)


@pytest.mark.parametrize(
    ("bias", "rule"), [(causal_lower_right, reference.causal), (causal_upper_left, reference.causal_top_left)]
)
def test_causal_bias_objects(bias, rule):
    check(grouped(attn_mask=bias(20, 30)), *CPU.inputs(2, 20, 30), rule(20, 30))


@pytest.mark.parametrize(
    ("q_lead", "k_lead", "v_lead", "mask_lead", "enable_gqa"),
    [
        ((), (), (), (), False),
        ((3,), (3,), (3,), (3,), False),
        ((2, 4), (2, 1), (2, 1), (2, 1), False),
        ((2, 1), (1, 4), (2, 4), (4,), False),
        ((2, 4), (), (), (), False),
        ((2, 6), (2, 2), (2, 3), (1, 6), True),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), (3, 1), False),
        ((2, 3, 4), (2, 1, 2), (2, 1, 2), (2, 1, 4), True),
        ((0, 2, 4), (0, 2, 4), (0, 2, 4), (4,), False),
    ],
)
def test_leading_axes_and_mask_gradients_as_in_pytorch(q_lead, k_lead, v_lead, mask_lead, enable_gqa):
    shapes = ((*q_lead, 5, 8), (*k_lead, 7, 8), (*v_lead, 7, 4), (*mask_lead, 5, 7))
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    got, expected = (function(*leaves, enable_gqa=enable_gqa) for function in (ours, pytorch))
    torch.testing.assert_close(got, expected)
    if got.numel():
        dout = torch.randn_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(out, leaves, dout) for out in (got, expected)))


def test_dropout_always_applies():
    q = k = torch.zeros(1, 1, 200, 8)
    with torch.no_grad():
        weights = ours(q, k, torch.eye(200)[None, None], None, 0.25)
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert weights.max() == pytest.approx(1 / 200 / 0.75)


def test_bad_input():
    q, k, v = (tensor.transpose(1, 2) for tensor in CPU.inputs(1, 8, 8))
    with pytest.raises(ValueError, match="enable_gqa"):
        ours(q, k, v)
    with pytest.raises(ValueError, match="attn_mask and is_causal"):
        ours(q, q, q, torch.zeros(8, 8), is_causal=True)
    with pytest.raises(ValueError, match=r"must end in \[tokens, head size\]"):
        ours(q[0, 0, 0], k, v)
