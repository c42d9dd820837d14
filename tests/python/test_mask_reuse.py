"""A mask that is used again never gives what it gave for other values, shapes or modes."""

import gc
import pickle
from importlib import import_module
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import reference
import spanattn
from checks import assert_identical, assert_repeats
from spanattn import masks
from spanattn._runtime.library import library

# How each mask is made from one tensor, and two values of that tensor.
KINDS = {
    "packed": (masks.packed, [0, 100, 260], [0, 150, 200]),
    "padded": (lambda lengths: masks.padded(lengths) & masks.causal(), [260], [70]),
    "spans": (lambda ranges: masks.spans(ranges, ranges), [[0, 140], [100, 260]], [[0, 9], [200, 210]]),
    "blocks": (lambda keep: masks.blocks(keep, 130), [[True, False], [True, True]], [[False, True], [True, False]]),
    "dense": (masks.dense, [n % 2 == 0 for n in range(260)], [n < 99 for n in range(260)]),
    "additive": (masks.dense, [n / 100 for n in range(260)], [-n / 50 for n in range(260)]),
}


def strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


# All but the first pass torch's version counter by, as collectives, graph replays and NumPy do.
WRITES = {
    "in_place": lambda tensor, new: tensor.copy_(new),
    "unseen": lambda tensor, new: tensor.data.copy_(new),
    "other_memory": lambda tensor, new: setattr(tensor, "data", strided(new)),
    "shared_memory": lambda tensor, new: tensor.share_memory_().data.copy_(new),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", ["host", "device"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=["no_grad", "inference"])
def test_writes_to_its_tensors_take_effect_unless_it_is_frozen(target, kind, place, mode):
    make, before, after = KINDS[kind]
    q, k, v = target.inputs(1, 260, 260, heads=1, size=8)
    device = "cpu" if place == "host" else target.device
    old, new = (target.attention(q, k, v, make(values)) for values in (before, after))
    assert not torch.equal(old, new)
    for write in WRITES.values():
        with mode():
            tensor = torch.tensor(before, device=device)
            mask = make(tensor)
            both = (mask, mask.frozen())
            assert_identical([target.attention(q, k, v, each) for each in both], [old, old])
            write(tensor, torch.tensor(after, device=device))
            assert_identical([target.attention(q, k, v, each) for each in both], [new, old])


def test_a_tensor_may_change_its_length_and_dtype(target):
    offsets, inputs = target.tensor([0, 9, 20]), target.inputs(1, 20, 20)
    mask = masks.packed(offsets)
    target.attention(*inputs, mask)
    offsets.data = target.tensor([0, 2, 5, 20], torch.int32)
    assert torch.equal(target.attention(*inputs, mask), target.attention(*inputs, masks.packed([0, 2, 5, 20])))
    offsets.data = target.tensor([0.0, 2.5, 20.0])
    with pytest.raises(TypeError, match=r"^cu_seqlens_q is float32"):
        target.attention(*inputs, mask)


def chunked(target):
    return lambda q, k, v, mask: spanattn.chunked_attention(
        q, k.split(150, 1), v.split(150, 1), mask, backend=target.backend
    )


def compiled(function):
    torch.compiler.reset()
    # Unlike `aot_eager`, this chooses what to save for backward as the default back end does.
    return torch.compile(function, fullgraph=True, backend="aot_eager_decomp_partition")


def assert_backward_ignores_a_write(target, kind, attend, write):
    make, before, after = KINDS[kind]
    q, k, v = (tensor.requires_grad_() for tensor in target.inputs(1, 260, 260, heads=1, size=8))
    dout, tensor = torch.randn_like(q), target.tensor(before)
    expected = torch.autograd.grad(attend(q, k, v, make(tensor)), (q, k, v), dout)
    out = attend(q, k, v, make(tensor))
    write(tensor, target.tensor(after))
    assert_repeats(torch.autograd.grad(out, (q, k, v), dout), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("entry", [lambda target: target.attention, chunked], ids=["whole", "chunked"])
def test_backward_uses_the_mask_that_forward_saw(target, kind, entry):
    for write in WRITES.values():
        assert_backward_ignores_a_write(target, kind, entry(target), write)


@pytest.mark.parametrize("kind", ["packed", "dense"])
@pytest.mark.parametrize("freezes", [False, True])
def test_so_does_that_of_compiled_code(native, kind, freezes):
    layer = compiled(lambda q, k, v, mask: native.attention(q, k, v, mask.frozen() if freezes else mask))
    for write in ("in_place", "unseen"):
        assert_backward_ignores_a_write(native, kind, layer, WRITES[write])


def saved_bytes(function):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("entry", [lambda t: t.attention, chunked, lambda t: compiled(t.attention)])
def test_layers_share_a_frozen_dense_mask_and_none_fills_in_a_broadcast_one(native, entry):
    q, k, v = (tensor.requires_grad_() for tensor in native.inputs(1, 600, 600, heads=1, size=8))
    added, attend = native.randn(600, 600), entry(native)
    frozen, broadcast = masks.dense(added).frozen(), masks.dense(added[0].expand(600, 600))
    assert saved_bytes(lambda: [attend(q, k, v, frozen) for _ in range(3)]) < 1.5 * added.nbytes
    assert saved_bytes(lambda: [attend(q, k, v, broadcast) for _ in range(3)]) < 0.5 * added.nbytes


@pytest.mark.parametrize("entry", [lambda target: target.attention, chunked], ids=["whole", "chunked"])
def test_checkpointing_frees_the_copy_of_a_dense_mask(native, entry):
    q, k, v = (tensor.requires_grad_() for tensor in native.inputs(1, 261, 263))
    keep = native.randn(261, 263) > 0
    out = checkpoint(entry(native), q, k, v, masks.dense(keep), use_reentrant=False)
    gc.collect()
    alike = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == keep.shape and not t.is_meta]
    assert {tensor.data_ptr() for tensor in alike} == {keep.data_ptr()}
    dout = torch.randn_like(out)
    expected = torch.autograd.grad(entry(native)(q, k, v, masks.dense(keep)), (q, k, v), dout)
    assert_repeats(torch.autograd.grad(out, (q, k, v), dout), expected)


def test_only_a_mask_that_owns_its_tensors_is_planned_once(native):
    q, k, v = native.inputs(1, 300, 300)
    home, name = library, "spanattn_plan"
    if native.backend == "triton":
        home, name = import_module("spanattn.triton._passes"), "Planner"
    live = masks.packed(native.tensor([0, 100, 300]))
    cases = [(live, 3), (live.frozen(), 1), (live.frozen() & masks.causal(), 1), (masks.packed([0, 100, 300]), 1)]
    for mask, plans in [
        *cases,
        (live & masks.spans([[0, 9]], [[0, 9]]), 3),
        (pickle.loads(pickle.dumps(cases[1][0])), 1),
    ]:
        with mock.patch.object(home, name, wraps=getattr(home, name)) as plan:
            for _ in range(3):
                native.attention(q, k, v, mask)
        assert plan.call_count == plans


def test_a_frozen_mask_outlives_being_sent_to_another_process(cpu):
    q, k, v = cpu.inputs(1, 600, 600, heads=1, size=8)
    mask = masks.dense(cpu.randn(600, 600)).frozen()
    before = cpu.attention(q, k, v, mask)
    received = pickle.loads(ForkingPickler.dumps(mask))
    assert pytree.tree_leaves(mask)[0].is_shared()
    _in_its_old_memory = [torch.full((600, 600), torch.nan) for _ in range(4)]
    assert_identical([cpu.attention(q, k, v, each) for each in (mask, received)], [before] * 2)


def test_one_mask_serves_many_shapes(target):
    ranges = ([[0, 140], [60, 150]], [[0, 100], [170, 200]])
    mask = (masks.spans(*map(target.tensor, ranges)) & masks.causal()).frozen()
    shapes = [(1, 150, 200, 2, 32), (1, 150, 200, 2, 256), (3, 150, 200, 1, 32), (1, 300, 210, 2, 32)]
    for batch, q_len, k_len, heads, size in shapes * 2:
        visible = reference.spans(*ranges, None, q_len, k_len) & reference.causal(q_len, k_len)
        target.check(*target.inputs(batch, q_len, k_len, heads, size=size), mask, visible, gradients=False)


def test_a_mask_used_for_inference_can_then_train(target):
    q, k, v = target.inputs(1, 20, 20)
    with torch.inference_mode():
        live = masks.packed(target.tensor([0, 4, 20])) & masks.dense(target.tensor([True] * 20))
        each = (live, live.frozen(), masks.packed([0, 4, 20]))
        for mask in each:
            target.attention(q, k, v, mask)
    for mask in each:
        target.check(q, k, v, mask, reference.packed([0, 4, 20], [0, 4, 20], 20, 20))


@pytest.mark.parametrize("place", ["host", "device"])
@pytest.mark.parametrize("freezes", [False, True])
def test_a_learnt_mask_gets_its_gradient_at_every_step(target, place, freezes):
    added = target.randn(9).to("cpu" if place == "host" else target.device).expand(9, 9).requires_grad_()
    mask, (q, k, v) = masks.dense(added).frozen() if freezes else masks.dense(added), target.inputs(1, 9, 9)
    with torch.no_grad():
        target.attention(q, k, v, mask)
    (expected,) = torch.autograd.grad(target.attention(q, k, v, bias=added.to(q.device)).sum(), added)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(target.attention(q, k, v, mask).sum(), added)[0], expected)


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


@pytest.mark.gpu
def test_another_stream_waits_for_the_copies_and_plan_of_a_frozen_mask(gpu):
    q, k, v = gpu.inputs(1, 260, 260)
    offsets, streams = gpu.tensor([0, 100, 260]), [torch.cuda.Stream() for _ in range(2)]
    expected, outs = gpu.attention(q, k, v, masks.packed(offsets) & masks.causal()), []
    torch.cuda.synchronize()
    torch.cuda._sleep(400_000_000)
    mask = masks.packed(offsets).frozen() & masks.causal()
    for stream in streams:
        with torch.cuda.stream(stream):
            outs.append(gpu.attention(q, k, v, mask))
    torch.cuda.synchronize()
    assert_identical(outs, [expected] * 2)


@pytest.mark.gpu
def test_a_graph_outlives_a_frozen_mask_and_refills_one_that_it_froze(gpu):
    q, k, v = gpu.inputs(1, 260, 260)
    offsets, graph = gpu.tensor([0, 100, 260]), torch.cuda.CUDAGraph()
    outside = masks.packed(offsets).frozen()
    first = gpu.attention(q, k, v, outside)
    with torch.cuda.graph(graph):
        inside = masks.packed(offsets).frozen()
        outs = [gpu.attention(q, k, v, mask) for mask in (outside, inside)]
    del outside
    _in_its_memory = [gpu.tensor([0, 1, 2]) for _ in range(50)]
    for middle in (30, 200):
        offsets[1] = middle
        graph.replay()
        now = gpu.attention(q, k, v, masks.packed(offsets))
        assert_identical([*outs, gpu.attention(q, k, v, inside)], [first, now, now])
