"""`masks.top_blocks`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import spanattn
from checks import assert_l2_close
from spanattn import masks

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
in_each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)


def chosen(q, k, keep=0.2, block_size=128):
    return masks.top_blocks(q, k, keep, block_size)._terms[0].tensors[0].cpu()


def assert_best(keep, scores, share):
    assert keep.shape == scores.shape
    assert (keep.sum(-1) == max(1, int(share * scores.shape[-1]))).all()
    worst_kept, best_hidden = scores.masked_fill(~keep, math.inf).amin(-1), scores.masked_fill(keep, -math.inf).amax(-1)
    assert (worst_kept >= best_hidden - 1e-5 * scores.abs().amax(-1)).all()


@on_each_device
@in_each_dtype
@settings(max_examples=25)
@given(
    batch=st.sampled_from([(), (1,), (3,)]),
    tokens=st.tuples(st.integers(1, 700), st.integers(1, 700)),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    size=st.sampled_from([1, 7, 24, 64, 128, 150]),
    block_size=st.tuples(st.sampled_from([5, 64, 128, 1000]), st.sampled_from([1, 2, 19, 128])),
    share=st.sampled_from([1e-9, 0.2, 0.5, 0.99, 1]),
)
def test_the_best_blocks_are_kept(device, dtype, batch, tokens, heads, size, block_size, share):
    q, k = (torch.randn(*batch, n, h, size).to(device, dtype) for n, h in zip(tokens, heads, strict=True))
    assert_best(chosen(q, k, share, block_size), reference.block_scores(q, k, *block_size), share)


@on_each_device
@pytest.mark.parametrize(
    ("shape", "block"), [((1, 4500, 2, 8), 1), ((1, 300, 1, 2056), 16)], ids=["groups", "channels"]
)
def test_more_work_than_there_are_threads(device, shape, block):
    q, k = torch.randn(2, *shape).to(device, torch.bfloat16)
    assert_best(chosen(q, k, 0.3, (block, 100)), reference.block_scores(q, k, block, 100), 0.3)


@on_each_device
def test_views_give_what_their_copies_give(device):
    wide = torch.randint(-4, 5, (2, 2, 600, 129), device=device).float()  # whose sums are exact in any order
    negated = torch.complex(wide, wide).conj().imag
    for view in (wide[..., :64], wide[..., 1:65], wide[..., :128:2], wide[:1].expand_as(wide), negated):
        q, k = view.transpose(1, 2)[:, :512], wide.transpose(1, 2)[:, 88:, :, : view.shape[-1]]
        assert torch.equal(chosen(q, k, 0.3, 4), chosen(q.resolve_neg().contiguous(), k.contiguous(), 0.3, 4))


@on_each_device
@in_each_dtype
def test_equal_scores_go_to_the_earlier_blocks_and_nan_comes_first(device, dtype):
    q, k = torch.ones(1, 1, 1, dtype=dtype, device=device), torch.zeros(100, 1, 1, dtype=dtype, device=device)
    k[:20], k[20:30], k[90], k[95] = -1, -0.0, 1, math.nan
    assert chosen(q, k, 0.5, 1)[0, 0].nonzero().flatten().tolist() == [*range(20, 68), 90, 95]
    assert chosen(q, k, 0.01, 1)[0, 0].nonzero().flatten().tolist() == [95]


@on_each_device
@in_each_dtype
def test_nothing_to_choose(device, dtype):
    q = torch.randn(2, 130, 2, 8).to(device, dtype)
    for pair, shape in (((q[:, :0], q), (2, 2, 0, 2)), ((q, q[:, :0]), (2, 2, 2, 0)), ((q[:0], q[:0]), (0, 2, 2, 2))):
        assert chosen(*pair).shape == shape


def test_attention_and_its_gradient_under_them_and_always(target):
    q, k, v = torch.randn(3, 1, 700, 2, 64).to(target.device, target.dtype).unbind()
    mask = masks.top_blocks(q.requires_grad_(), k, 0.34, (128, 64), always=masks.window(9, 9))
    visible = reference.blocks(chosen(q, k, 0.34, (128, 64)), 128, 64, 700, 700) | reference.window(9, 9)(700, 700)
    out = spanattn.attention(q, k, v, mask, backend=target.backend)
    exact = reference.attention(wide := q.double(), k.double(), v.double(), visible)[0]
    assert_l2_close(out, exact, q.dtype)
    (dq,), (exact_dq,) = torch.autograd.grad(out.sum(), q), torch.autograd.grad(exact.sum(), wide)
    assert (dq - exact_dq).norm() < 5e-3 * exact_dq.norm()


def attend(q, k):
    return spanattn.attention(q, k, k, masks.top_blocks(q, k, 0.3, 64))


@on_each_device
def test_compiled_code_chooses_at_every_call(device):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (500, 700):
        q, k = torch.randn(2, tokens, 2, 64).to(device, torch.bfloat16).unbind()
        assert torch.equal(compiled(q.clone(), k.clone()), attend(q, k))


@pytest.mark.gpu
def test_a_graph_chooses_at_every_replay():
    q, k = torch.randn(2, 900, 2, 64, device="cuda", dtype=torch.bfloat16)
    attend(q, k)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(q, k)
    k.normal_()
    graph.replay()
    assert torch.equal(out, attend(q, k))


def test_the_dtypes_may_differ_as_under_autocast():
    q, k = torch.randn(2, 600, 2, 16).bfloat16()
    with torch.autocast("cpu"):
        assert torch.equal(chosen(q.float(), k, 0.3, 16), chosen(q, k, 0.3, 16))


Q = torch.zeros(8, 4, 8)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((Q, Q, 0), ValueError, "keep is 0"),
        ((Q, Q, 51), ValueError, "keep is 51"),
        ((Q, Q, math.nan), ValueError, "keep is nan"),
        ((Q, Q, 0.2, 0), ValueError, r"block_size is \(0, 0\)"),
        ((Q, Q, 0.2, (1, 2, 3)), ValueError, "block_size"),
        ((Q, Q[:, :3]), ValueError, "k's heads must divide q's"),
        ((Q, Q[None]), ValueError, "same batch"),
        ((Q[0], Q[0]), ValueError, "q has 2 dimensions"),
        ((Q.int(), Q.int()), TypeError, "q is int32"),
        ((Q, [1]), TypeError, "k is a list"),
        ((Q, Q, 0.2, 128, Q), TypeError, "always is a Tensor"),
        ((*[Q[:1].expand(1 << 20, 4, 8)] * 2, 0.2, 1), ValueError, "over 16 GiB"),
    ],
)
def test_bad_input(arguments, kind, message):
    with pytest.raises(kind, match=message):
        masks.top_blocks(*arguments)
