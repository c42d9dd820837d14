"""`merge`, against attention to all the keys at once."""

import math

import pytest
import torch

import reference
import spanattn
from checks import Expected, assert_identical, assert_l2_close, differentiate, dirty_allocator
from spanattn._runtime.merge import merge_into

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def partial_results(count, shape=(2, 37, 3, 64), dtype=torch.float32, device="cpu"):
    """A third of the rows of each are keyless, and hold NaN."""
    lses = torch.randn(count, *shape[:-1], device=device, dtype=torch.promote_types(dtype, torch.float32)) * 3
    lses[torch.rand_like(lses) < 1 / 3] = -math.inf
    outs = torch.randn(count, *shape, device=device).to(dtype)
    return outs.masked_fill((lses == -math.inf)[..., None], math.nan), lses


def plain_merge(outs, lses):
    weights = lses.double().softmax(0).nan_to_num(0)
    return (weights[..., None] * outs.double().nan_to_num(0)).sum(0), lses.double().logsumexp(0)


def assert_merges(outs, lses):
    dirty_allocator(outs[0], lses[0])
    results = spanattn.merge(list(outs), list(lses))
    assert (results[0].dtype, results[1].dtype) == (outs.dtype, lses.dtype)
    for got, exact in zip(results, plain_merge(outs, lses), strict=True):
        slack = 16 * torch.finfo(lses.dtype).eps
        torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2 + slack, atol=slack)


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [1, 2, 40, 41])
def test_it_rounds_once(device, dtype, count):
    assert_merges(*partial_results(count, dtype=dtype, device=device))


@on_each_device
@pytest.mark.parametrize(
    "shape", [(5, 3, 1), (5, 3, 24), (1, 700, 5, 77), (3, 2, 520), (0, 3, 8), (2, 4, 3, 0)], ids=str
)
def test_shapes(device, shape):
    assert_merges(*partial_results(3, shape, torch.bfloat16, device))


@on_each_device
def test_strides(device):
    outs, lses = partial_results(3, (2, 9, 4, 65), torch.float16, device)
    assert_merges(outs[..., 1:], lses)
    assert_merges(outs[..., :64].transpose(2, 3).contiguous().transpose(2, 3), lses.mT.contiguous().mT)
    assert_merges(outs.mT.contiguous().mT, lses)
    assert_merges(outs[:, :1].expand_as(outs), lses[:, :1].expand_as(lses))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrowing_rounds_as_torch_does(device, dtype):
    halves = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).float()
    values = torch.cat([halves, (halves + halves.roll(1)) / 2, halves * 1.0003, torch.randn(1 << 16) * 4e4])
    values[values.abs() < torch.finfo(torch.float32).tiny] = 0  # the CPU flushes them
    values = values.to(device).view(-1, 1, 64)
    out, lse = torch.empty_like(values, dtype=dtype), torch.empty_like(values[..., 0])
    merge_into([values], [torch.zeros_like(lse)], out, lse)
    torch.testing.assert_close(out, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@on_each_device
def test_empty_huge_and_nan_rows(device):
    lses = torch.tensor([[-math.inf, 3e37, -3e37, math.nan], [-math.inf, 3e37, -3e37, -math.inf]], device=device)
    outs = torch.tensor([2.0, 4.0], device=device).half().view(2, 1, 1, 1).expand(2, 1, 4, 64)
    out, lse = spanattn.merge(outs, lses[:, None])
    torch.testing.assert_close(out[0, :, 0].tolist(), [0.0, 3.0, 3.0, math.nan], equal_nan=True)
    torch.testing.assert_close(lse[0], lses[0], equal_nan=True)


def test_attention_to_disjoint_keys_and_its_gradients(target):
    def in_three(q, k, v):
        chunks = ((0, 50), (50, 80), (80, 100))
        results = [
            target.attention(
                q, k[:, a:b], v[:, a:b], spanattn.masks.window(None, 100 - b), return_lse=True, out_dtype=torch.float32
            )
            for a, b in chunks
        ]
        return spanattn.merge(*zip(*results, strict=True))

    q, k, v = target.inputs(2, 130, 100, size=64)
    dout, dlse = torch.randn_like(q), target.randn(2, 130, 2, dtype=torch.float32)
    Expected(q, k, v, reference.causal(130, 100), dout, dlse).assert_matches(
        differentiate(in_three, q, k, v, dout, dlse)
    )


def merged_with_gradients(merge, outs, lses):
    leaves = [tensor.clone().requires_grad_() for tensor in (outs, lses)]
    out, lse = merge(*leaves)
    torch.manual_seed(1)
    return out, lse, *torch.autograd.grad((out, lse), leaves, (torch.randn_like(out), torch.randn_like(lse)))


def test_keyless_rows_have_zero_gradients():
    outs, lses = partial_results(2)
    *_, douts, dlses = merged_with_gradients(spanattn.merge, outs, lses)
    keyless = lses == -math.inf
    assert not douts[keyless].any()
    assert not dlses[keyless].any()
    assert douts[~keyless].all()
    assert dlses.isfinite().all()


def test_gradients_against_differences():
    outs, lses = (torch.randn(3, 2, 2, *tail, dtype=torch.float64, requires_grad=True) for tail in ((3,), ()))
    assert torch.autograd.gradcheck(spanattn.merge, (outs, lses))


@on_each_device
def test_it_compiles(device):
    outs, lses = partial_results(3, device=device)
    compiled = torch.compile(lambda *stacks: spanattn.merge(*stacks), fullgraph=True, backend="aot_eager")
    assert_identical(merged_with_gradients(compiled, outs, lses), merged_with_gradients(spanattn.merge, outs, lses))


@pytest.mark.gpu
def test_it_is_captured_on_the_current_stream():
    outs, lses = partial_results(3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = spanattn.merge(outs, lses)
    outs.mul_(2)
    graph.replay()
    assert_l2_close(out, plain_merge(outs, lses)[0], torch.float32)


OUT, LSE = torch.zeros(4, 2, 8), torch.zeros(4, 2)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs is empty"),
        (3, [LSE], TypeError, "outs is a int"),
        ([OUT], [None], TypeError, r"lses\[0\] is a NoneType"),
        ([OUT, OUT], [LSE], ValueError, "2 outs and 1 lses"),
        ([OUT, OUT[:3]], [LSE, LSE], ValueError, r"outs\[1\] has shape \[3, 2, 8\]"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, r"outs\[1\] is float16; it must be float32"),
        ([OUT], [LSE.T], ValueError, r"lses\[0\] has shape \[2, 4\]"),
        ([OUT], [LSE.half()], TypeError, r"lses\[0\] is float16"),
        ([OUT.byte()], [LSE], TypeError, r"outs\[0\] is torch.uint8"),
        ([LSE], [LSE[:, 0]], ValueError, r"outs\[0\] has 2 dimensions"),
    ],
)
def test_bad_input(outs, lses, error, message):
    with pytest.raises(error, match=message):
        spanattn.merge(outs, lses)
