from itertools import permutations

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch

import reference
from spanattn.compat.diffusers import attention_backend
from spanattn.compat.sdpa import scaled_dot_product_attention as ours
from surfaces import CPU, CU_K, CU_Q, check, everywhere, heads_first, packed_cells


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


@everywhere
@pytest.mark.parametrize("is_additive", [False, True], ids=["boolean", "additive"])
def test_a_mask_and_is_causal_both_apply(place, is_additive):
    valid = torch.rand(2, 1, 1, 150) < 0.7
    bias = place.randn(2, 1, 1, 150) if is_additive else None
    mask = valid.to(place.device)
    mask = bias.masked_fill(~mask, -torch.inf) if is_additive else mask
    visible = valid & reference.causal_top_left(90, 150)
    check(grouped(attn_mask=mask, is_causal=True), *place.inputs(2, 90, 150), visible, bias=bias)


@pytest.mark.parametrize("leading", [(), (4,), (2, 4), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("value_size", [8, 4])
def test_the_result_has_the_memory_order_of_the_query(leading, value_size):
    k, v = torch.randn(*leading, 7, 8), torch.randn(*leading, 7, value_size)
    for order in permutations(range(len(leading) + 1)):
        fused = torch.empty_permuted((*leading, 5, 24), (*order, len(order))).normal_()
        for q in (fused[..., :8], fused[..., :8].clone()):
            out = ours(q, k, v)
            assert out.permute(*order, -1).is_contiguous()
            torch.testing.assert_close(out, pytorch(q, k, v))


def test_a_contiguous_query_gives_a_result_to_view_also_when_broadcast_or_compiled():
    q = torch.randn(2, 4, 24, 64)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for function, query in ((ours, q), (ours, q[:1]), (ours, q[:1].expand_as(q)), (compiled, q)):
        torch.testing.assert_close(function(query, q, q).view(8, 24, 64), pytorch(query, q, q).flatten(0, 1))


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("form", ["direct", "compiled", "patched in", "diffusers"])
def test_torch_s_context_parallel_is_refused(mesh, monkeypatch, form):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", ours if form == "patched in" else pytorch)
    call = {
        "direct": ours,
        "compiled": torch.compile(ours, backend="eager"),
        "patched in": lambda *qkv: functional.scaled_dot_product_attention(*qkv),
        "diffusers": attention_backend,
    }[form]
    q = torch.randn(1, 2, 8, 4)
    before = call(q, q, q)
    with context_parallel(mesh, buffers=[q], buffer_seq_dims=[2]):  # noqa: SIM117, as it must end without an error
        with pytest.raises(NotImplementedError, match="only one rank's shard"):
            call(q, q, q)
    assert torch.equal(call(q, q, q), before)


def test_a_dtensor_may_be_sharded_by_heads_but_not_by_tokens(mesh):
    q = torch.randn(1, 2, 8, 4)
    out = ours(*[DTensor.from_local(q, mesh, [Shard(1)])] * 3, is_causal=True)
    assert out.placements == (Shard(1),)
    torch.testing.assert_close(out.to_local(), pytorch(q, q, q, is_causal=True))
    with pytest.raises(NotImplementedError, match="sharded by tokens"):
        ours(*[DTensor.from_local(q, mesh, [Shard(2)])] * 3)


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)


@everywhere
@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(place, is_causal):
    cu_q, cu_k = place.integers(CU_Q).long(), place.integers(CU_K).long()

    def call(q, k, v):
        query = jagged(q, cu_q)
        out = ours(query, jagged(k, cu_k), jagged(v, cu_k), is_causal=is_causal, enable_gqa=True)
        assert out.shape == query.shape
        return out.transpose(1, 2).values()

    visible = packed_cells(reference.causal_top_left if is_causal else reference.everything)
    check(call, *place.inputs(None, CU_Q[-1], CU_K[-1]), visible)


def test_jagged_tensors_compile_and_are_refused_in_other_forms():
    q = jagged(torch.randn(12, 2, 8), torch.tensor([0, 5, 12]))
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(q, q, q).values(), pytorch(q, q, q).values())
    with pytest.raises(ValueError, match="key is not a nested tensor"):
        ours(q, *torch.randn(2, 2, 2, 7, 8))
    with pytest.raises(ValueError, match="attn_mask is given with nested"):
        ours(q, q, q, torch.ones(7, 7))
    holes = torch.nested.narrow(torch.randn(2, 9, 2, 8), 1, 0, torch.tensor([5, 7]), layout=torch.jagged)
    with pytest.raises(NotImplementedError, match="has holes"):
        ours(*[holes.transpose(1, 2)] * 3)
    assert ours(*[holes.contiguous().transpose(1, 2)] * 3).values().shape == (2, 12, 8)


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
    with pytest.raises(ValueError, match=r"must end in \[tokens, head size\]"):
        ours(q[0, 0, 0], k, v)
