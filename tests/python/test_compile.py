"""The operators under torch.compile and torch's own checks."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import spanattn
from checks import assert_repeats, differentiate
from spanattn import masks


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_same_passes(first, second, q, k, v, *rest):
    """Two functions of (q, k, v, *rest) give the same out, lse and gradients."""
    dout, dlse = torch.randn_like(q), torch.randn_like(q[..., 0])

    def passes(function):
        torch.manual_seed(0)
        return differentiate(lambda *qkv: function(*qkv, *rest), q, k, v, dout, dlse)

    assert_repeats(passes(first), passes(second))


def test_one_graph_serves_changing_packed_lengths(target):
    def layer(q, k, v, cu):
        return target.attention(q, k, v, masks.packed(cu) & masks.causal(), return_lse=True)

    def compare(cu):
        assert_same_passes(graph, layer, *target.inputs(None, cu[-1], cu[-1], heads=6), target.tensor(cu))

    graph = compiled(layer, dynamic=True)
    compare([0, 30, 70])
    with torch.compiler.set_stance("fail_on_recompile"):
        compare([0, 60, 70])
        compare([0, 5, 5, 140, 200])


def test_every_mask_can_be_built_inside(target):
    def layer(q, k, v, lengths, keep):
        tokens = q.shape[1]
        either = masks.window(tokens // 4, 0) | masks.blocks(keep, 64) | masks.spans([[0, 9]], [[3, 50]], [1])
        mask = masks.padded(lengths) & either & masks.neighborhood(tokens, 3)
        return target.attention(q, k, v, mask, return_lse=True)

    graph = compiled(layer)
    for tokens in (192, 320):
        keep = target.tensor(torch.rand(tokens // 64, tokens // 64) < 0.3)
        assert_same_passes(graph, layer, *target.inputs(2, tokens, tokens), target.tensor([tokens, 70]), keep)


def test_a_mask_built_outside_follows_its_tensor(target):
    cu = target.tensor([0, 10, 40])

    def layer(q, k, v, mask):
        return target.attention(q, k, v, mask, return_lse=True)

    graph, mask = compiled(layer), masks.packed(cu)
    for middle in (10, 25):
        cu[1] = middle
        assert_same_passes(graph, layer, *target.inputs(1, 40, 40), mask)


def test_options_and_their_gradients(target):
    def layer(q, k, v):
        # Taken from q, k and v, so that their gradients show in those. Only two heads add to a cell, in either order.
        bias, sinks, added = q[0, :, 0, :20], k[0, :3, :, 0], v[0, :, 0, :12].T
        options = {"scale": 0.3, "softcap": 5.0, "alibi_slopes": [0.1, 0.2], "dropout_p": 0.2, "return_lse": True}
        return target.attention(q, k, v, masks.dense(added) & masks.causal(), bias=bias, sinks=sinks, **options)

    assert_same_passes(compiled(layer), layer, *target.inputs(1, 12, 20))


def test_numpy_numbers_are_followed(cpu):
    def layer(q, k, v, reach, scale):
        return cpu.attention(q, k, v, masks.window(reach, np.int32(0)), scale=scale, return_lse=True)

    graph = compiled(layer)
    for reach, scale in ((3, 0.5), (9, 0.25)):
        assert_same_passes(graph, layer, *cpu.inputs(1, 20, 20), np.int64(reach), np.float64(scale))


def test_a_numpy_softcap_is_the_only_option():
    def layer(q, k, v, softcap):
        return spanattn.attention(q, k, v, softcap=softcap, return_lse=True)

    assert_same_passes(compiled(layer), layer, *torch.randn(3, 1, 20, 2, 8), np.float64(0.5))


@pytest.mark.parametrize("form", [torch.tensor, np.float32])
def test_one_graph_serves_every_scale_on_the_host(target, form):
    def layer(q, k, v, scale):
        return target.attention(q, k, v, masks.causal(), scale=scale, return_lse=True)

    graph, inputs = compiled(layer), target.inputs(1, 20, 20)
    assert_same_passes(graph, layer, *inputs, form(0.3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_passes(graph, layer, *inputs, form(-0.7))


def test_a_paged_call_takes_a_tensor_as_the_scale(target):
    def layer(q, k, v, scale):
        return target.attention(q, k, v, page_table=[[1], [0]], scale=scale)

    inputs = target.inputs(2, 3, 16)
    assert torch.equal(compiled(layer)(*inputs, torch.tensor(0.75)), layer(*inputs, 0.75))


def test_the_operator_s_scale_tensor_may_be_left_out():
    def operator(q, k, v):
        return torch.ops.spanattn.attention(q, k, v, [], [], *[None] * 4, 0.3, 0.0, 0.0, False, None, None)[:2]

    function = partial(spanattn.attention, scale=0.3, return_lse=True)
    assert_same_passes(operator, function, *torch.randn(3, 1, 20, 2, 8))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="older compilers give their own reason")
@pytest.mark.parametrize(("name", "device"), [("scale", "meta"), ("softcap", "cpu"), ("dropout_p", "cpu")])
def test_a_number_that_one_graph_cannot_read_is_named(name, device):
    graph = compiled(lambda q, number: spanattn.attention(q, q, q, **{name: number}))
    with pytest.raises(RuntimeError, match=f"{name} is torch.float32 on {device}, which can be read only between"):
        graph(torch.randn(1, 20, 2, 8), torch.tensor(0.5, device=device))


@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_a_number_on_the_device_is_read_between_graphs(target, name):
    def layer(q, k, v, number):
        return target.attention(q, k, v, return_lse=True, **{name: number})

    graphs = torch.compile(layer, backend="aot_eager")
    for number in (0.5, 0.25):
        assert_same_passes(graphs, layer, *target.inputs(1, 20, 20), torch.tensor(number, device=target.device))


def test_checkpointing_inside_a_graph(target):
    def layer(q, k, v):
        return target.attention(q, k, v, masks.causal(), return_lse=True)

    graph = compiled(lambda *qkv: checkpoint(layer, *qkv, use_reentrant=False))
    assert_same_passes(graph, layer, *target.inputs(1, 40, 50))


def test_autocast_and_inference_mode_round_a_graph(target):
    def layer(q, k, v, cu):
        return target.attention(q, k, v, masks.packed(cu) & masks.causal())

    q, k, v = target.inputs(None, 70, 70, dtype=torch.float32)
    graph = compiled(layer)
    with torch.inference_mode():
        for middle in (30, 60):
            cu = target.tensor([0, middle, 70])
            with torch.autocast(target.device, torch.bfloat16):
                out = graph(q, k, v, cu)
            assert out.dtype == torch.bfloat16
            assert torch.equal(out, layer(q.bfloat16(), k.bfloat16(), v.bfloat16(), cu))


class Recorder(TorchDispatchMode):
    """Keeps the arguments with which the package calls its operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "spanattn":
            self.calls[operator] = (args, kwargs)
        return operator(*args, **(kwargs or {}))


def test_operators_pass_opcheck(target):
    q, k, v = (t.transpose(0, 1).requires_grad_() for t in target.inputs(140, 1, 1, 4, 2, size=16, value_size=24))
    options = {"sinks": target.randn(4).requires_grad_(), "softcap": 4.0}
    with Recorder() as recorder:
        mask = masks.packed(target.tensor([0, 9, 140])) & masks.causal() & masks.neighborhood(140, 2)
        target.attention(q, k, v, mask, **options).sum().backward()
    assert len(recorder.calls) == 4
    for operator, (args, kwargs) in recorder.calls.items():
        is_backward = operator is torch.ops.spanattn.attention_backward.default  # which has no gradient of its own
        with torch.set_grad_enabled(not is_backward):
            only = {"test_utils": ("test_schema", "test_faketensor")} if is_backward else {}
            torch.library.opcheck(operator, args, kwargs, **only)


def test_meta_tensors_give_shapes():
    q, v = torch.empty(2, 9, 4, 8, device="meta").half(), torch.empty(2, 9, 2, 5, device="meta").half()
    out, lse = spanattn.attention(q, q[:, :, :2], v, masks.causal(), return_lse=True, out_dtype=torch.float32)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 9, 4, 5), torch.float32, (2, 9, 4), torch.float32)
