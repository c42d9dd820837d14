"""torch.compile's default back end, which trusts the operators' strides and takes long to start."""

from functools import partial

import pytest
import torch

from checks import assert_identical, differentiate
from spanattn import masks

pytestmark = pytest.mark.stress


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer_on(target):
    def layer(q, k, v, cu):
        # Doubling is exact, and makes the compiler generate kernels on both sides of the call.
        mask = masks.packed(cu) & masks.causal()
        out, lse = target.attention((2 * q).transpose(0, 1), k, v, mask, return_lse=True, deterministic=True)
        return 2 * out, lse

    return layer


def assert_same_passes(target, graph, cu):
    q, k, v = target.inputs(None, cu[-1], cu[-1], 6, 2, size=64)
    dout, offsets = torch.randn_like(q), target.tensor(cu)
    results, expected = (
        differentiate(lambda *qkv, layer=layer: layer(*qkv, offsets), q.transpose(0, 1).contiguous(), k, v, dout)
        for layer in (graph, layer_on(target))
    )
    assert_identical(results, expected)


def test_one_graph_serves_changing_lengths(native):
    graph = torch.compile(layer_on(native), fullgraph=True, dynamic=True)
    assert_same_passes(native, graph, [0, 30, 70])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_passes(native, graph, [0, 5, 5, 140, 200])
        assert_same_passes(native, graph, [0, 333, 700])


def test_one_graph_serves_every_scale_on_the_host(native):
    def layer(q, k, v, scale):
        return native.attention(2 * q, k, v, scale=2 * scale, return_lse=True, deterministic=True)

    graph, (q, k, v) = torch.compile(layer, fullgraph=True), native.inputs(1, 40, 50, size=64)
    dout = torch.randn_like(q)
    for scale, stance in ((0.125, "default"), (-0.25, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            results = differentiate(partial(graph, scale=torch.tensor(scale)), q, k, v, dout)
        assert_identical(results, differentiate(partial(layer, scale=scale), q, k, v, dout))


@pytest.mark.gpu
def test_the_compilers_cuda_graphs_follow_the_lengths(gpu):
    graph = torch.compile(layer_on(gpu), fullgraph=True, mode="reduce-overhead")
    # The first call warms up, the second is captured, and the others are replays.
    for middle in (30, 100, 250, 7, 299):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_passes(gpu, graph, [0, middle, 300])


def test_negated_views_and_a_mask_that_changes_before_backward(native):
    def layer(q, k, v, cu, keep):
        return native.attention(q, k, v.transpose(0, 1), masks.packed(cu) & masks.dense(keep.expand(40, 40)))

    q, k, v = native.inputs(None, 40, 40)
    k, v = torch._neg_view(k), torch._neg_view(v.transpose(0, 1).contiguous())
    leaves, cu, keep = [t.requires_grad_() for t in (q, k, v)], native.tensor([0, 9, 40]), native.randn(40) > -1
    dout = torch._neg_view(torch.randn_like(q))
    out = layer(*leaves, cu, keep)
    expected = [out, *torch.autograd.grad(out, leaves, dout)]
    out = torch.compile(layer, fullgraph=True)(*leaves, cu, keep)
    cu.data[1] = 30
    keep.fill_(True)
    torch.testing.assert_close([out, *torch.autograd.grad(out, leaves, dout)], expected)
