import math
from itertools import accumulate, pairwise, product

import pytest
import torch

import reference
from checks import assert_identical, differentiate
from spanattn.compat.flash_mla import flash_attn_varlen_func
from surfaces import CU_K, CU_Q, check, defaults, everywhere, on_each_device, packed_cells

# Upstream's bounds: absolute, relative, and on the cosine difference.
BOUNDS = dict.fromkeys(("out", "dq", "dk", "dv"), (1e-3, 8.01 / 128, 7e-6)) | {"lse": (1e-6, 2.01 / 65536, 1e-7)}
SCORES_A_CHUNK = 1 << 26


@everywhere
@pytest.mark.parametrize(
    ("flags", "rule"),
    [({"causal": True}, reference.causal), ({"window_size": (40, 10)}, reference.window(40, 10))],
    ids=["causal", "window"],
)
def test_peaked_scores_grouped_heads_and_more_queries_than_keys(place, flags, rule):
    def call(*qkv):
        lengths = (place.integers(CU_Q), place.integers(CU_K), 1, 1)
        out, lse = flash_attn_varlen_func(*qkv, *lengths, softmax_scale=0.2, **flags)
        assert lse.stride() == (1, CU_Q[-1])
        assert not lse.requires_grad
        return out, lse

    check(call, *place.inputs(None, CU_Q[-1], CU_K[-1], size=192, value_size=128), packed_cells(rule), scale=0.2)


@everywhere
def test_deterministic_gradients_with_dropout(place):
    q, k, v = place.inputs(None, 600, 600)
    dout, cu = place.randn(*q.shape), place.integers([0, 300, 600])

    def run(dropout_p):
        torch.manual_seed(1)
        arguments = (cu, cu, 300, 300, dropout_p, None, True, True, False)
        return differentiate(lambda *qkv: flash_attn_varlen_func(*qkv, *arguments), q, k, v, dout)

    assert_identical(run(0.2), run(0.2))
    assert not torch.equal(run(0.2).out, run(0.0).out)


@on_each_device
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("size", [128, 192])
def test_upstream_grid(device, size, causal):
    """The CPU takes a 64th of the tokens and a quarter of the heads. A loop, so that few large cases run at once."""
    fewer_tokens, fewer_heads = (1, 1) if device == "cuda" else (64, 4)
    equal, varied = ((4096, 4096), (4096, 4096)), ((3345, 5611), (5210, 6950))
    for factor, lengths, heads in product((1, 2), (equal, varied), ((128, 128), (32, 4))):
        cu_q, cu_k = (list(accumulate((n * factor // fewer_tokens for n in side), initial=0)) for side in lengths)
        with defaults(torch.bfloat16, device):
            check_by_upstream_rules(cu_q, cu_k, *(n // fewer_heads for n in heads), size, causal, lengths is varied)
        torch.cuda.empty_cache()


def check_by_upstream_rules(cu_q, cu_k, heads, key_heads, size, causal, is_varlen):
    shapes = ((cu_q[-1], heads, size), (cu_k[-1], key_heads, size), (cu_k[-1], key_heads, 128))
    q, k, v = leaves = [torch.randn(shape).div_(10).requires_grad_() for shape in shapes]
    dout, scale = torch.randn(cu_q[-1], heads, 128).div_(10), (size + 100) ** -0.5
    lengths = (*(torch.tensor(cu, dtype=torch.int32) for cu in (cu_q, cu_k)), cu_q[-1], cu_k[-1])

    def forward():
        return flash_attn_varlen_func(q, k, v, *lengths, softmax_scale=scale, causal=causal, is_varlen=is_varlen)

    out, lse = forward()
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    dq, dk, dv = torch.autograd.grad(out, leaves, dout, retain_graph=True)
    for _ in range(2):
        assert_identical((out, lse), forward())
        assert_identical((dk, dv), torch.autograd.grad(out, leaves, dout, retain_graph=True)[1:])

    got = {"out": out.detach(), "lse": lse, "dq": dq, "dk": dk, "dv": dv}
    tallies = {name: torch.zeros(3, dtype=torch.float64) for name in BOUNDS}
    group, step = heads // key_heads, max(1, 8 * key_heads // heads)
    sequences = zip(pairwise(cu_q), pairwise(cu_k), strict=True)
    for (q_range, k_range), first in product(sequences, range(0, key_heads, step)):
        rows = (slice(*q_range), slice(first * group, (first + step) * group))
        columns = (slice(*k_range), slice(first, first + step))
        plain = plain_attention(q[rows], k[columns], v[columns], dout[rows], scale, causal)
        for name, expected in plain.items():
            tallies[name] += tally(got[name][columns if name in ("dk", "dv") else rows], expected, *BOUNDS[name][:2])
    for name, (misses, products, squares) in tallies.items():
        case = f"{name} of {heads}/{key_heads} heads, offsets {cu_q} and {cu_k}"
        assert misses == 0, case
        assert abs(1 - 2 * products / squares) <= BOUNDS[name][2], case


def tally(got, expected, absolute, relative):
    got, expected = got.double(), expected.double()
    error = (got - expected).abs()
    is_close = (error < absolute) | (error / (expected.abs() + 1e-6) < relative)
    return torch.stack([(~is_close).sum().double(), (got * expected).sum(), (got.square() + expected.square()).sum()])


@torch.no_grad()
def plain_attention(q, k, v, dout, scale, causal):
    """One sequence in float32, as upstream's reference is, a strip of queries at a time. Every query sees a key."""
    group = q.shape[1] // k.shape[1]
    q, k, v, dout = (t.float().transpose(0, 1).contiguous() for t in (q, k, v, dout))
    k, v = k.repeat_interleave(group, 0), v.repeat_interleave(group, 0)
    (heads, queries, _), keys = q.shape, k.shape[1]
    out, lse, dq, dk, dv = (torch.zeros_like(t) for t in (dout, q[..., 0], q, k, v))
    strip = min(SCORES_A_CHUNK // (heads * keys), queries // 2)
    for begin in range(0, queries, strip):
        end = min(begin + strip, queries)
        rows, seen = slice(begin, end), slice(0, end + keys - queries if causal else keys)
        scores = (q[:, rows] * scale) @ k[:, seen].mT
        if causal:
            scores[..., begin - end :].masked_fill_(~reference.causal(end - begin, end - begin), -math.inf)
        weights = scores.softmax(2)
        lse[:, rows] = scores[..., 0] - weights[..., 0].log()
        out[:, rows] = weights @ v[:, seen]
        dv[:, seen] += weights.mT @ dout[:, rows]
        dscores = (dout[:, rows] @ v[:, seen].mT).sub_((dout[:, rows] * out[:, rows]).sum(2, True)).mul_(weights)
        dq[:, rows] = dscores @ k[:, seen] * scale
        dk[:, seen] += dscores.mT @ q[:, rows] * scale
    dk, dv = (t.unflatten(0, (-1, group)).sum(1) for t in (dk, dv))
    return {name: t.transpose(0, 1) for name, t in {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}.items()}
