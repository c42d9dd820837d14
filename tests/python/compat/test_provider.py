"""spanattn as PyTorch's flash attention. Without a GPU, the same functions serve those operators on the CPU."""

import faulthandler
import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention

import reference
from spanattn._runtime import passes
from spanattn.compat._provider import Provider
from test_mask_functions import on_each_device
from worlds import World

aten = torch.ops.aten


@contextmanager
def served(device):
    """Fails unless a forward pass of ours ran. The result counts the backward ones."""
    provider = Provider("CPU") if device == "cpu" else attention.activate_flash_attention_impl("spanattn")
    forward, backward = (
        mock.patch.object(passes, name, wraps=getattr(passes, name)) for name in ("forward", "backward")
    )
    try:
        with forward as forwards, backward as backwards:
            yield backwards
        assert forwards.called
    finally:
        provider.remove() if device == "cpu" else attention.restore_flash_attention_impl()


def randn(device, *shapes):
    return [torch.randn(shape, device=device, dtype=torch.float16, requires_grad=True) for shape in shapes]


def assert_attends(out, inputs, visible, heads_first=True, **options):
    dout, turn = torch.randn_like(out), lambda tensor: tensor.transpose(1, 2) if heads_first else tensor
    expected = turn(reference.attention(*(turn(tensor).double() for tensor in inputs), visible, **options)[0])
    results, exact = ((t, *torch.autograd.grad(t, inputs, dout)) for t in (out, expected))
    for result, plain in zip(results, exact, strict=True):
        torch.testing.assert_close(result.double(), plain.double(), rtol=0, atol=1e-2)


def test_importing_registers_and_activating_can_be_undone():
    before = torch._C._get_sdp_priority_order(), dict(os.environ)
    assert attention.current_flash_attention_impl() is None
    attention.activate_flash_attention_impl("spanattn")
    assert torch._C._get_sdp_priority_order()[0] == int(attention.SDPBackend.FLASH_ATTENTION)
    attention.restore_flash_attention_impl()
    assert (torch._C._get_sdp_priority_order(), dict(os.environ)) == before


@on_each_device
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_results_have_the_layouts_that_compiled_code_expects(device, order):
    fused = torch.empty_permuted((2, 4, 70, 96), order, device=device, dtype=torch.float16).normal_()

    def both_passes(q, k, v):
        out, lse, *sizes, seed, offset, debug = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
        gradients = aten._scaled_dot_product_flash_attention_backward(
            out, q, k, v, out, lse, *sizes, 0.0, True, seed, offset
        )
        return [(t.shape, t.stride(), t.dtype) for t in (out, lse, seed, offset, debug, *gradients)]

    with served(device):
        assert both_passes(*fused.chunk(3, 3)) == both_passes(*fused.to("meta").chunk(3, 3))


@on_each_device
def test_the_operator_is_causal_from_the_bottom_right(device):
    inputs = randn(device, (2, 4, 90, 32), *[(2, 2, 70, 32)] * 2)
    with served(device):
        out, lse = aten._scaled_dot_product_flash_attention(*inputs, 0.0, True, scale=0.2)[:2]
        assert_attends(out, inputs, reference.causal(90, 70), scale=0.2)
    assert lse[..., :20].isposinf().all()
    assert lse[..., 20:].isfinite().all()


@on_each_device
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (9, 3)])
def test_varlen_attn(device, window):
    from torch.nn.attention.varlen import varlen_attn

    offsets, inputs = [0, 30, 31, 200], randn(device, *[(200, 2, 32)] * 3)
    cu = torch.tensor(offsets, device=device, dtype=torch.int32)
    visible = reference.packed(offsets, offsets, 200, 200, reference.window(*[None if n < 0 else n for n in window]))
    with served(device) as backwards:
        assert_attends(varlen_attn(*inputs, cu, cu, 169, 169, window_size=window), inputs, visible, heads_first=False)
    assert backwards.called


@on_each_device
def test_dropout_drops_the_same_cells_in_both_passes(device):
    q, k = randn(device, *[(1, 1, 64, 64)] * 2)
    v = torch.eye(64, device=device, dtype=torch.float16).expand(1, 1, 64, 64).requires_grad_()
    with served(device):
        out = aten._scaled_dot_product_flash_attention(q, k, v, 0.25)[0]
        assert 0.2 < (out == 0).float().mean() < 0.3
        assert_attends(out, (q, k, v), None, dropout_factor=(out != 0) / 0.75)


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("size", [20, 128])
def test_scaled_dot_product_attention_reaches_us_and_not_cudnn(size, is_compiled):
    inputs = randn("cuda", (2, 4, 300, size), *[(2, 2, 300, size)] * 2)
    attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    torch.compiler.reset()
    with served("cuda") as backwards:
        out = (torch.compile(lambda *qkv: attend(*qkv), fullgraph=True) if is_compiled else attend)(*inputs)
        assert_attends(out, inputs, reference.causal(300, 300))
    assert backwards.called


@pytest.mark.gpu
@pytest.mark.parametrize("is_training", [False, True])
def test_multihead_attention(is_training):
    layer = torch.nn.MultiheadAttention(256, 4, batch_first=True, device="cuda", dtype=torch.float16).train(is_training)
    (x,) = randn("cuda", (2, 100, 256))
    with torch.set_grad_enabled(is_training):
        expected = layer(x, x, x, need_weights=False)[0]
        with served("cuda"):
            torch.testing.assert_close(layer(x, x, x, need_weights=False)[0], expected, rtol=0, atol=2e-3)


def through_the_host(collective, tensor, *arguments, **keywords):
    return collective(tensor.cpu(), *arguments, **keywords).wait().to(tensor.device)


def in_pytorchs_ring(device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._context_parallel import _attention

    torch.manual_seed(0)
    faulthandler.enable()
    for name in ("all_gather_tensor", "permute_tensor"):  # two ranks on one GPU must talk through the host
        setattr(_attention.ft_c, name, partial(through_the_host, getattr(_attention.ft_c, name)))
    mesh, whole = DeviceMesh.from_group(dist.group.WORLD, device), randn(device, *[(1, 2, 256, 32)] * 4)
    out = reference.attention(*(t.transpose(1, 2).double() for t in whole[:3]), reference.causal(256, 256))[
        0
    ].transpose(1, 2)
    buffers = [t.detach().clone() for t in (*whole, out, *torch.autograd.grad(out, whole[:3], whole[3].double()))]
    with served(device) as backwards, context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 8):
        qkv = [tensor.clone().requires_grad_() for tensor in buffers[:3]]
        if device == "cuda":
            out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
            results = out, *torch.autograd.grad(out, qkv, buffers[3])
        else:  # where that function would choose another operator
            out, lse, *rest = _attention._scaled_dot_product_ring_flash_attention(mesh, *buffers[:3], is_causal=True)
            ring = _attention._scaled_dot_product_ring_flash_attention_backward
            results = out, *ring(mesh, buffers[3], *buffers[:3], out, lse, *rest[:4], 0.0, True, *rest[4:6])[:3]
        for result, expected in zip(results, buffers[4:], strict=True):
            torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=1e-2)
    return backwards.call_count


@on_each_device
def test_context_parallel(device):
    world = World(2)
    try:
        assert world.run(in_pytorchs_ring, device) == [2, 2]
    finally:
        world.close()
