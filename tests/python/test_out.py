"""`out=` receives the very result that the call would have returned."""

import math

import pytest
import torch

import spanattn
from paged_cache import GUARD, Cache
from spanattn import masks
from spanattn._runtime import passes
from spanattn._runtime.results import Results

LAYOUTS = {
    "contiguous": lambda memory: memory[64:-64].view(2, 70, 2, 32),
    "misaligned": lambda memory: memory[65:-63].view(2, 70, 2, 32),
    "heads first": lambda memory: memory[64:-64].view(2, 2, 70, 32).transpose(1, 2),
    "negated": lambda memory: memory[64:-64].view(2, 70, 2, 32)._neg_view(),
}
MASK = masks.padded([70, 20]) & masks.causal()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_is_filled_and_nothing_round_it(target, layout, dtype):
    q, k, v = target.inputs(2, 70, 70, dtype=torch.bfloat16)
    expected = target.attention(q, k, v, MASK, return_lse=True, out_dtype=dtype)
    memory = torch.full((q.numel() + 128,), GUARD, dtype=dtype, device=q.device)
    out = LAYOUTS[layout](memory).fill_(math.nan)
    got, lse = target.attention(q, k, v, MASK, return_lse=True, out=out)
    assert got is out
    assert torch.equal(out, expected[0])
    assert torch.equal(lse, expected[1])
    assert (torch.cat([memory[:64], memory[-63:]]) == GUARD).all()


def test_the_kernel_writes_to_it_from_pages(target, monkeypatch):
    cache, q = Cache(target, [40, 0, 17], 16), target.randn(3, 1, 4, 32)
    arguments = (q, cache.k, cache.v, masks.padded(k_lens=cache.lengths))
    expected, out, given = target.attention(*arguments, **cache.arguments), torch.empty_like(q), []
    forward = passes.forward
    monkeypatch.setattr(passes, "forward", lambda call, results: given.append(results) or forward(call, results))
    target.attention(*arguments, **cache.arguments, out=out)
    assert torch.equal(out, expected)
    assert isinstance(given[0], Results)
    assert given[0].out is out


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "mask"])
def test_it_may_be_an_input(target, name):
    tensors = {name: target.randn(1, 160, 1, 160) for name in ("q", "k", "v", "bias", "mask")}
    q, k, v, bias, added = tensors.values()
    options = {"mask": masks.dense(added.view(160, 160)), "bias": bias.view(160, 160)}
    expected = target.attention(q, k, v, **options)
    assert torch.equal(target.attention(q, k, v, **options, out=tensors[name]), expected)


def test_autograd_notices_the_write():
    q, out = torch.randn(8, 2, 8), torch.randn(8, 2, 8)
    product = (torch.ones((), requires_grad=True) * out).sum()
    spanattn.attention(q, q, q, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_dropout_and_compiled_code():
    q, k, v = torch.randn(3, 16, 2, 8)
    for function in (spanattn.attention, torch.compile(spanattn.attention, fullgraph=True, backend="aot_eager")):
        out = torch.empty_like(q)
        torch.manual_seed(0)
        function(q, k, v, dropout_p=0.5, out=out)
        torch.manual_seed(0)
        assert torch.equal(out, spanattn.attention(q, k, v, dropout_p=0.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": [0.0]}, "out is a list"),
        ({"out": torch.zeros(3, 8, 2, 4)}, r"it must be \[8, 2, 4\]"),
        ({"out": torch.zeros(8, 2, 4, dtype=torch.float16)}, "out is torch.float16"),
        ({"out": torch.zeros(8, 2, 4, device="meta")}, "out is on meta"),
        ({"out": torch.zeros(8, 2, 4), "out_dtype": torch.bfloat16}, "give only one"),
        ({"out": torch.zeros(8, 2, 4, requires_grad=True)}, "out requires a gradient"),
        ({"out": torch.zeros(8, 2, 4), "sinks": torch.zeros(2, requires_grad=True)}, "sinks requires a gradient"),
    ],
)
def test_a_refused_call_writes_nothing(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        spanattn.attention(*torch.randn(3, 8, 2, 4), **options)
    out = torch.as_tensor(options["out"])
    assert out.is_meta or not out.any()
