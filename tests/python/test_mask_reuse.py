"""A mask that is used again never gives what it gave for other values, shapes or modes."""

import pytest
import torch

import reference
from checks import assert_identical, assert_repeats
from spanattn import masks

# How each mask is made from one tensor, and two values of that tensor.
KINDS = {
    "packed": (masks.packed, [0, 100, 260], [0, 150, 200]),
    "padded": (lambda lengths: masks.padded(k_lens=lengths) & masks.causal(), [260], [70]),
    "spans": (lambda ranges: masks.spans(ranges, ranges), [[0, 140], [100, 260]], [[0, 9], [200, 210]]),
    "blocks": (lambda keep: masks.blocks(keep, 130), [[True, False], [True, True]], [[False, True], [True, False]]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["host", "device"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=["no_grad", "inference"])
def test_writes_to_its_tensors_take_effect(target, kind, place, mode):
    make, before, after = KINDS[kind]
    q, k, v = target.inputs(1, 260, 260)
    expected = [target.attention(q, k, v, make(values)) for values in (before, before, after)]
    assert not torch.equal(expected[0], expected[2])
    with mode():
        tensor = torch.tensor(before, device="cpu" if place == "host" else target.device)
        mask = make(tensor)
        outs = [target.attention(q, k, v, mask) for _ in range(2)]
        tensor.copy_(torch.tensor(after))
        outs.append(target.attention(q, k, v, mask))
    assert_identical(outs, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_backward_uses_the_mask_that_forward_saw(target, kind):
    make, before, after = KINDS[kind]
    q, k, v = (tensor.requires_grad_() for tensor in target.inputs(1, 260, 260))
    dout, tensor = torch.randn_like(q), target.tensor(before)
    mask = make(tensor)
    with torch.no_grad():  # this call borrows the tensor, and the next must not
        target.attention(q, k, v, mask)
    out = target.attention(q, k, v, mask)
    tensor.copy_(torch.tensor(after))
    target.attention(q, k, v, mask)
    assert_repeats(torch.autograd.grad(out, (q, k, v), dout), target.run(q, k, v, make(before), dout=dout)[2:])


def test_backward_refuses_a_dense_mask_that_has_changed(target):
    q, k, v = target.inputs(1, 9, 9)
    keep = target.tensor(reference.causal(9, 9))
    out = target.attention(q.requires_grad_(), k, v, masks.dense(keep))
    keep.fill_(True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_one_mask_serves_many_shapes(target):
    ranges = ([[0, 140], [60, 150]], [[0, 100], [170, 200]])
    mask = masks.spans(*map(target.tensor, ranges)) & masks.causal()
    shapes = [(1, 150, 200, 2, 32), (1, 150, 200, 2, 256), (3, 150, 200, 1, 32), (1, 300, 210, 2, 32)]
    for batch, q_len, k_len, heads, size in shapes * 2:
        visible = reference.spans(*ranges, None, q_len, k_len) & reference.causal(q_len, k_len)
        target.check(*target.inputs(batch, q_len, k_len, heads, size=size), mask, visible, gradients=False)


def test_a_mask_used_for_inference_can_then_train(target):
    mask, (q, k, v) = masks.packed([0, 4, 20]), target.inputs(1, 20, 20)
    with torch.inference_mode():
        target.attention(q, k, v, mask)
    target.check(q, k, v, mask, reference.packed([0, 4, 20], [0, 4, 20], 20, 20))


def test_a_learnt_mask_gets_its_gradient_at_every_step(target):
    added = target.randn(9, 9).requires_grad_()
    mask, (q, k, v) = masks.dense(added), target.inputs(1, 9, 9)
    first, second = (torch.autograd.grad(target.attention(q, k, v, mask).sum(), added)[0] for _ in range(2))
    assert first.any()
    assert torch.equal(first, second)


def test_backward_repeats_over_a_retained_graph(target):
    q, k, v = (tensor.requires_grad_() for tensor in target.inputs(None, 150, 150))
    out = target.attention(q, k, v, masks.packed([0, 20, 150]) & masks.causal(), deterministic=True)
    dout = torch.randn_like(out)
    assert_identical(*(torch.autograd.grad(out, (q, k, v), dout, retain_graph=True) for _ in range(2)))


def test_a_union_of_bands_is_planned_for_each_shape(target):
    mask = masks.window(2, 0) | masks.window(-200, 300)
    for tokens in (700, 150, 900):
        visible = reference.window(2, 0)(tokens, tokens) | reference.window(-200, 300)(tokens, tokens)
        target.check(*target.inputs(1, tokens, tokens), mask, visible)
