"""PyTorch's tools that watch the operators: the counter of operations, and selective checkpointing."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import flop_counter
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import spanattn
from spanattn import masks
from spanattn._runtime import passes


def flops(function):
    with flop_counter.FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mask", [None, masks.causal(), masks.padded(k_lens=[7, 30])], ids=["none", "causal", "padded"])
def test_both_passes_count_as_pytorch_s_attention_does(device, mask):
    shapes = (2, 4, 20, 16), (2, 4, 30, 16), (2, 4, 30, 8)
    q, k, v = (torch.randn(shape, device=device).transpose(1, 2).requires_grad_() for shape in shapes)
    forward = flop_counter.sdpa_flop_count(*shapes)
    backward = flop_counter.sdpa_backward_flop_count((2, 4, 20, 8), *shapes)
    assert flops(lambda: spanattn.attention(q, k, v, mask).sum().backward()) == forward + backward
    with torch.no_grad():
        assert flops(lambda: spanattn.attention(q, k[:, :, :2], v[:, :, :2], mask)) == forward


def test_packed_and_cached_sequences_count_their_own_keys():
    q, cache, per_cell = torch.randn(12, 2, 8), torch.randn(2, 16, 1, 8), 2 * 2 * (8 + 8)
    assert flops(lambda: spanattn.attention(q, q, q, masks.packed([0, 5, 12]))) == (25 + 49) * per_cell
    step = partial(spanattn.attention, q[:2, None], cache, cache, page_table=[[1], [0]])
    assert flops(lambda: step(masks.padded(k_lens=[3, 9]))) == 12 * per_cell
    with FakeTensorMode():
        q = torch.empty(12, 2, 8)
        assert flops(lambda: spanattn.attention(q, q, q, masks.packed(torch.empty(3).int()))) == 144 * per_cell


@pytest.mark.parametrize("is_saved", [False, True])
def test_selective_checkpointing_can_keep_attention_s_results(is_saved, monkeypatch):
    calls, forward = [], passes.forward
    x, mask = torch.randn(12, 2, 8, requires_grad=True), masks.packed(torch.tensor([0, 5, 12]))

    def layer(x):
        return spanattn.attention(x.sin(), x, x, mask).square().sum()

    expected = torch.autograd.grad(layer(x), x)
    monkeypatch.setattr(passes, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    saved = [torch.ops.spanattn.recorded_attention.default] if is_saved else []
    loss = checkpoint(layer, x, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, saved))
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
    assert len(calls) == (1 if is_saved else 2)
