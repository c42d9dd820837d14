import math
import weakref

import pytest
import torch

import reference
from checks import Expected, assert_l2_close, assert_lse_close
from spanattn.compat.magi import flex_flash_attn_func
from stored_keys import as_plain, random_lists
from surfaces import CPU, check, everywhere

# Unsorted, unaligned and overlapping. The last is bicausal and taller than wide, and so empty.
Q_RANGES = [[100, 190], [0, 70], [30, 120], [120, 170], [190, 200]]
K_RANGES = [[0, 33], [20, 130], [100, 240], [140, 250], [0, 5]]
TYPES = [0, 1, 2, 3, 3]
VISIBLE = reference.spans(Q_RANGES, K_RANGES, TYPES, 200, 250)


def flex(place, *qkv, **keywords):
    return flex_flash_attn_func(*qkv, *map(place.integers, (Q_RANGES, K_RANGES, TYPES)), **keywords)


@everywhere
def test_the_four_types_with_hints(place):
    hints = {"auto_range_merge": True, "max_seqlen_q": 1, "disable_fwd_atomic_reduction": True, "sm_margin": 4}
    check(lambda *qkv: flex(place, *qkv, **hints), *place.inputs(None, 200, 250), VISIBLE)


@everywhere
def test_no_types_mean_full_slices(place):
    def call(*qkv):
        return flex_flash_attn_func(*qkv, q_ranges=Q_RANGES, k_ranges=K_RANGES, softmax_scale=0.2, softcap=5.0)

    visible = reference.spans(Q_RANGES, K_RANGES, None, 200, 250)
    check(call, *place.inputs(None, 200, 250), visible, scale=0.2, softcap=5.0)


@everywhere
@pytest.mark.parametrize("layout", ["sh", "ssh"])
def test_sinks(place, layout):
    """The reference takes sinks as further keys with zero values, whose scores come from a bias."""
    q, k, v = place.inputs(None, 200, 250)
    sink = (torch.randn(*[200] * (layout == "ssh"), 3, 4, device=place.device) + 2).requires_grad_()
    dout = place.randn(*q.shape)
    leaves = [tensor.requires_grad_() for tensor in (q, k, v, sink)]
    out, lse = flex(place, q, k, v, sink=sink, sink_layout=layout)

    exact = [tensor.detach().double().requires_grad_() for tensor in leaves]
    keys, values = (torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, 3)) for tensor in exact[1:3])
    bias = torch.nn.functional.pad(exact[3].expand(200, 3, 4).permute(2, 0, 1), (250, 0))
    visible = torch.cat([VISIBLE, VISIBLE.any(1, keepdim=True).expand(200, 3)], 1)
    exact_out, exact_lse = reference.attention(exact[0], keys, values, visible, bias=bias)
    assert out.dtype == q.dtype
    assert_l2_close(out, exact_out, q.dtype)
    assert_lse_close(lse, exact_lse)
    gradients = (torch.autograd.grad(out, leaves, dout), torch.autograd.grad(exact_out, exact, dout.double()))
    for name, got, expected in zip(("dq", "dk", "dv"), *gradients, strict=False):
        assert_l2_close(got, expected, q.dtype, name)
    # A shared sink's gradient is a sum that may nearly cancel, so it is judged by the size of its terms.
    allowed = 8 * torch.finfo(q.dtype).eps * (dout * exact_out).norm()
    assert (gradients[0][3] - gradients[1][3]).norm() < min(allowed, 0.05 * gradients[1][3].norm())


@everywhere
@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_the_second_result_serves_old_and_new_callers(place, softcap):
    q, k, v = place.inputs(None, 200, 250)
    _, meta = flex(place, q, k, v, softcap=softcap, return_max_logits=True)
    assert_lse_close(meta, Expected(q, k, v, VISIBLE, softcap=softcap).exact.lse)
    assert torch.equal(meta.lse, meta)
    scores = torch.einsum("ihd,jhd->hij", q.double(), k.double().repeat_interleave(2, 1)).cpu() / 8
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    assert meta.max_logits.dtype == torch.float32
    assert_lse_close(meta.max_logits.cpu(), scores.masked_fill(~VISIBLE, -math.inf).amax((1, 2)))
    assert flex(place, q, k, v)[1].max_logits is None


@everywhere
def test_listed_keys(place):
    lists = random_lists(40, 2, 50, keys=90, device=place.device)
    plain = as_plain(lists, 90, 4)
    check(lambda *qkv: flex_flash_attn_func(*qkv, index_attn_indices=lists), *place.inputs(None, 40, 90), **plain)


def test_the_second_result_is_freed_at_once():
    meta = weakref.ref(flex(CPU, *CPU.inputs(None, 200, 250))[1])
    assert meta() is None


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"index_attn_indices": torch.zeros(200, 2, 1)}, TypeError, "takes no q_ranges"),
        ({"causal": True}, TypeError, "takes no causal"),
        ({"sink_layout": "shd"}, ValueError, "sink_layout"),
        ({"sink": torch.zeros(3, 4), "sink_layout": "ssh"}, ValueError, "sink has shape"),
    ],
)
def test_bad_input(keywords, error, message):
    with pytest.raises(error, match=message):
        flex(CPU, *CPU.inputs(None, 200, 250), **keywords)
