"""Tensors whose memory is not what their shapes and strides say: negated views, and freed storages."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import spanattn
from checks import assert_identical, assert_repeats, differentiate
from spanattn import masks


def negated(tensor):
    """The same values, of which memory holds the opposites, as in `x.conj().imag`."""
    return torch._neg_view(-tensor)


def freed(tensor):
    """As FSDP leaves a parameter, which lies some way into a flat buffer."""
    view = torch.cat([tensor.flatten()] * 2)[tensor.numel() :].view_as(tensor)
    view.untyped_storage().resize_(0)
    return view


def arguments_of(target):
    q, k, v = target.inputs(1, 20, 20)
    floats = {"bias": (20, 20), "added": (20,), "sinks": (2,), "alibi_slopes": (2,), "dout": q.shape}
    return {
        **{"q": q, "k": k, "v": v, "dlse": target.randn(1, 20, 2, dtype=torch.float32), "scale": torch.tensor(0.25)},
        **{name: target.randn(*shape) for name, shape in floats.items()},
        "offsets": target.tensor([0, 7, 20]),
        "short_offsets": torch.tensor([0, 20], dtype=torch.int16),
        "ranges": target.tensor([[0, 15], [9, 20]]),
        "keep": target.tensor([[1, 0], [1, 1]]),
    }


NAMES = ["q", "k", "v", "dlse", "scale", "bias", "added", "sinks", "alibi_slopes", "dout"]
NAMES += ["offsets", "short_offsets", "ranges", "keep"]


def run(attend, q, k, v, dout, dlse, added, offsets, short_offsets, ranges, keep, **options):
    mask = masks.packed(offsets) & masks.packed(short_offsets) & masks.dense(added)
    mask &= masks.spans(ranges, ranges) & masks.blocks(keep, 10)
    return differentiate(lambda *qkv: attend(*qkv, mask, return_lse=True, **options), q, k, v, dout, dlse)


def entry(target, name):
    def chunked(q, k, v, mask, **options):
        return spanattn.chunked_attention(q, [k], [v], mask, backend=target.backend, **options)

    torch.compiler.reset()
    compiled = torch.compile(target.attention, fullgraph=True, backend="aot_eager") if name == "compiled" else None
    return {"eager": target.attention, "chunked": chunked, "compiled": compiled}[name]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("how", ["eager", "chunked"])
def test_a_negated_view_counts_with_its_sign(target, name, how):
    arguments, attend = arguments_of(target), entry(target, how)
    changed = {**arguments, name: negated(arguments[name])}
    assert_repeats(run(attend, **changed), run(attend, **arguments))
    assert_identical(*(run(attend, **{**given, "dout": None})[:2] for given in (changed, arguments)))


def test_negated_views_in_compiled_code(target):
    arguments = arguments_of(target)
    changed = {name: negated(tensor) for name, tensor in arguments.items()}
    assert_repeats(run(entry(target, "compiled"), **changed), run(target.attention, **arguments))


def test_the_imaginary_part_of_a_conjugate(float32_target):
    q, k, _ = float32_target.inputs(1, 9, 9)
    x = torch.complex(q, k)
    torch.testing.assert_close(float32_target.attention(q, k, x.conj().imag), float32_target.attention(q, k, -x.imag))


def test_negated_views_are_appended_and_merged(target):
    q, k, v = target.inputs(1, 4, 4)
    caches = [torch.zeros_like(k), torch.zeros_like(v)]
    spanattn.append(*caches, negated(k), negated(v), 0)
    assert_identical(caches, (k, v))
    with pytest.raises(ValueError, match=r"^k_cache is a negated view"):
        spanattn.append(negated(caches[0]), caches[1], k, v, 0)
    out, lse = target.attention(q, k, v, return_lse=True)
    assert_identical(spanattn.merge([negated(out), out], [negated(lse), lse]), spanattn.merge([out] * 2, [lse] * 2))


def test_a_graph_leaves_negated_views_for_append_to_resolve(target):
    """Otherwise it holds a copy of each, from which inductor drops the sign."""
    _, k, v = target.inputs(1, 4, 4)
    caches = [torch.zeros_like(k), torch.zeros_like(v)]
    graph = make_fx(lambda *tensors: spanattn.append(*tensors, 0))(*caches, negated(k), negated(v)).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.spanattn.append.default)
    assert [argument.op for argument in node.args[:4]] == ["placeholder"] * 4
    assert_identical(caches, (k, v))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("how", ["eager", "chunked"])
def test_a_freed_storage_is_refused(target, name, how):
    arguments = arguments_of(target)
    arguments[name] = freed(arguments[name])
    with pytest.raises(ValueError, match="storage was resized to 0"):
        run(entry(target, how), **arguments)


def test_wherever_it_is_first_read(target):
    q, k, v = target.inputs(1, 4, 4, dtype=torch.float32)
    for attempt in (
        lambda: target.attention(q, k, v, masks.packed(freed(target.tensor([0, 4])))),
        lambda: masks.dense(freed(q[0, :, 0, 0])).frozen(),
        lambda: target.attention(q, k, v, page_table=freed(target.tensor([[0]]))),
        lambda: spanattn.append(k, v, freed(k), v, 0),
        lambda: spanattn.merge([freed(q)], [q[..., 0]]),
    ):
        with torch.autocast(target.device, torch.bfloat16), pytest.raises(ValueError, match="resized to 0"):
            attempt()
    with torch.autocast(target.device, torch.bfloat16), pytest.raises(ValueError, match=r"^k .*resized to 0"):
        target.attention(q, freed(k), v)


def test_a_storage_that_is_freed_before_backward(target):
    q, k, v = target.inputs(1, 4, 4)
    k = torch.stack([k, k])[1]
    out = target.attention(q.requires_grad_(), k, v)
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^k .*resized to 0"):
        out.sum().backward()
