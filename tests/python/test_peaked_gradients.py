"""Gradients where one key has most of a row's weight, as in trained models. Noise hides the errors that these show."""

import math
from functools import partial

import pytest
import torch

import reference
from activations import gpt2_activations
from checks import Expected, assert_identical, differentiate
from spanattn import masks
from spanattn.cli.bench import scores
from spanattn.distributed._layout import Layout
from spanattn.distributed._rehearsal import Rehearsal
from spanattn.distributed._work import Work

LAYERS = (0, 1, 2, 4, 11)
BOUNDS = {torch.bfloat16: 5e-3, torch.float16: 1e-3}
KINDS = {
    "unit-normal": lambda q, k: None,
    **{f"x{gain}": partial(scores.spread, gain) for gain in (4, 16, 32)},
    **{f"sink+{height}": partial(scores.one_key_higher, 0, height) for height in (8, 12)},
    "own-key+12": partial(scores.own_key_higher, 12),
    "v+10": lambda q, k: None,
}


def peaked(target, kind, tokens, heads=2, size=128, value_size=None, dtype=torch.bfloat16):
    """q, k, v and dout."""
    q, k, v = target.inputs(1, tokens, tokens, heads, heads, size, value_size, dtype)
    KINDS[kind](q, k)
    return q, k, v + (10 if kind == "v+10" else 0), torch.randn_like(v)


def errors_of(got, q, k, v, dout, **options):
    exact = Expected(q, k, v, reference.causal(q.shape[1], k.shape[1]), dout, **options).exact
    return {
        name: ((own.double() - true).norm() / true.norm()).item()
        for name, own, true in zip(("dq", "dk", "dv"), got[-3:], exact[2:], strict=True)
    }


def assert_accurate(got, q, *others, **options):
    errors = errors_of(got, q, *others, **options)
    assert all(error <= BOUNDS[q.dtype] for error in errors.values()), errors


def check(target, q, k, v, dout, out_dtype=None, **options):
    results = target.run(q, k, v, masks.causal(), dout=dout, out_dtype=out_dtype, **options)
    assert_accurate(results, q, k, v, dout, **options)
    if target.backend != "portable":  # whose inference may run PyTorch's kernel
        assert_identical([results.out], [target.attention(q, k, v, masks.causal(), out_dtype=out_dtype, **options)])


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_peak(target, kind):
    check(target, *peaked(target, kind, *((2048, 8) if target.device == "cuda" else (400, 2))))


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(20, 20), (64, 64), (72, 72), (192, 128), (256, 256)])
def test_every_head_size(native, dtype, size, value_size):
    check(native, *peaked(native, "sink+8", 200, 4, size, value_size, dtype))


@pytest.mark.parametrize(("queries", "keys"), [(4, 3000), (130, 3000), (30, 30)])
def test_few_queries_whose_keys_may_be_cut(native, queries, keys):
    q, k, v, dout = peaked(native, "v+10", keys, heads=4)
    check(native, q[:, -queries:] * 4, k, v, dout[:, -queries:])


@pytest.mark.parametrize("options", [{"softcap": 50.0}, {"out_dtype": torch.float32}], ids=["softcap", "float32"])
def test_options(native, options):
    check(native, *peaked(native, "sink+12", 300), **options)


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("tokens", [16, 128, 500, 1024])
@pytest.mark.parametrize("layer", LAYERS)
def test_gpt2(native, layer, tokens):
    check(native, *(tensor[:, :tokens].to(native.device) for tensor in gpt2_activations()[layer]))


@pytest.mark.each_cpu_level
@pytest.mark.parametrize(("tokens", "size"), [(90, 64), (600, 64), (600, 128)])
def test_a_sink_whose_terms_cancel(native, tokens, size):
    q, k, v, dout = peaked(native, "sink+8", tokens, 4, size)
    # Where the sink has about half the weight, and no value, its dS follows dout . out.
    q, k, v = q / 8 + 1, k / 8, v / 8 + 1
    k[:, 0], v[:, 0] = math.log(tokens / 2) / size**0.5, 0
    dout = dout / 64 + native.tensor([1, -1], dout.dtype).repeat(tokens // 2)[:, None, None]
    got = native.run(q, k, v, masks.causal(), dout=dout).dk
    exact = Expected(q, k, v, reference.causal(tokens, tokens), dout).exact.dk
    assert (got - exact)[:, 0].norm() <= BOUNDS[q.dtype] * exact[:, 0].norm()


@pytest.mark.each_cpu_level
def test_the_first_keys_dv_is_off_only_by_its_own_rounding(cpu):
    q, k, v = (tensor / 10 for tensor in cpu.inputs(4, 64, 64, 8, 1, dtype=torch.bfloat16))
    dout = torch.randn_like(q)
    got = cpu.run(q, k, v, masks.causal(), dout=dout).dv[:, :8]
    exact = Expected(q, k, v, reference.causal(64, 64), dout).exact.dv[:, :8]
    assert (got - exact).norm() <= 1.02 * (exact.bfloat16() - exact).norm()


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("kind", ["sink+12", "v+10"])
def test_chunks(target, kind, has_sinks):
    q, k, v, dout = peaked(target, kind, 300)
    options = {"sinks": target.tensor([-1.0, 0.5])} if has_sinks else {}
    chunked = target.in_chunks([100, 3, 197], masks.causal(), **options)
    results = differentiate(chunked, q, k, v, dout)
    assert_accurate(results, q, k, v, dout, **options)
    assert_identical(results[:2], differentiate(chunked, q, k, v)[:2])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_ring(device):
    """Each rank's own dq. Its dk and dv come from the same dS, and from other ranks."""
    torch.manual_seed(1)
    q, k, v, dout = torch.randn(4, 1, 512, 2, 128, device=device).bfloat16()
    KINDS["sink+12"](q, k)
    exact = Expected(q, k, v, reference.causal(512, 512), dout).exact.dq.transpose(0, 1)
    layout, errors = Layout(Work(512, masks.causal()), 4, 4), []
    for rank in (Rehearsal(layout, rank, q, k, v) for rank in range(4)):
        own = [token for tokens in rank.schedule.tokens for token in tokens]
        errors.append(rank.backward(dout.transpose(0, 1)[own], rank.forward(for_gradients=True))[0] - exact[own])
    assert torch.cat(errors).norm() <= BOUNDS[q.dtype] * exact.norm()


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.float32).min])
def test_chunks_count_their_keys_under_a_huge_bias(target, lowest, has_sinks):
    """The bias absorbs the scores, so each key has the same weight, and an lse in one float cannot count them."""
    q, k, v = target.inputs(1, 20, 200, size=64)
    dout, bias = torch.randn_like(q), target.tensor([[lowest] * 200], torch.float32)
    sinks = target.tensor([lowest] * 2, torch.float32) if has_sinks else None
    chunked = target.in_chunks([150, 3, 47], bias=bias, sinks=sinks)
    results, count = differentiate(chunked, q, k, v, dout), 200 + has_sinks
    for got, terms in ((results.out, v), (results.dv, dout)):
        mean = (terms.float().sum(1, keepdim=True) / count).expand_as(got)
        torch.testing.assert_close(got.float(), mean, rtol=2e-3, atol=1e-4)


def test_compiled_and_exported_calls_are_as_accurate(native):
    class Causal(torch.nn.Module):
        def forward(self, q, k, v):
            return native.attention(q, k, v, masks.causal(), return_lse=True)

    q, k, v, dout = peaked(native, "sink+12", 200)
    compiled = torch.compile(Causal(), backend="aot_eager", fullgraph=True)
    for module in (compiled, torch.export.export(Causal(), (q, k, v)).module()):
        assert_accurate(differentiate(module, q, k, v, dout), q, k, v, dout)
