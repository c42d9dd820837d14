"""Tensors of more than 2^31 elements, checked at their far end. A test takes up to 22 GB."""

import pytest
import torch

import reference
import spanattn
from checks import Expected, Results, assert_l2_close, differentiate
from spanattn import masks

pytestmark = [pytest.mark.stress, pytest.mark.alone]

ELEMENTS = 2**31
# The tokens that are checked; the last 150 lie past so many elements.
TAIL = 300


@pytest.fixture(autouse=True)
def _with_an_empty_cache():
    yield
    torch.cuda.empty_cache()


def ending_in(tail, tokens):
    """`[tokens, H, D]` that is zero before `tail`."""
    whole = tail.new_zeros(tokens, *tail.shape[1:])
    whole[-len(tail) :] = tail
    return whole


def tokens_past(elements_a_token):
    return ELEMENTS // elements_a_token + TAIL // 2


def both_passes(target, q, k, v, mask, dout, **options):
    return differentiate(lambda *qkv: target.attention(*qkv, mask, return_lse=True, **options), q, k, v, dout)


def is_zero(tensor):
    return not any(part.any() for part in tensor.split(1 << 14))


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}], ids=["lean", "general"])
def test_queries(native, options):
    q, k, v = native.inputs(None, TAIL, 40, 16, size=128, dtype=torch.bfloat16)
    tokens = tokens_past(16 * 128)
    # One row serves all the queries before the tail, and the tensor also serves as dout.
    long_q = ending_in(q, tokens) if native.device == "cuda" else q[:1].expand(tokens, -1, -1)
    mask = masks.packed([0, tokens - TAIL, tokens], [0, 0, 40])
    out, lse, dq, dk, dv = both_passes(native, long_q, k, v, mask, long_q, **options)
    expected = Expected(long_q[-TAIL:], k, v, None, long_q[-TAIL:], **options)
    expected.assert_matches(Results(out[-TAIL:], lse[-TAIL:], dq[-TAIL:], dk, dv), unit_normal=False)
    assert is_zero(out[:-TAIL])
    assert is_zero(dq[:-TAIL])


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}], ids=["lean", "general"])
def test_keys(native, options):
    q, k, _ = native.inputs(None, 200, TAIL, 16, size=128, dtype=torch.bfloat16)
    dout, tokens = torch.randn_like(q), tokens_past(16 * 128)
    long_k, mask = ending_in(k, tokens), masks.spans([[0, 200]], [[tokens - TAIL, tokens]])
    out, lse, dq, dk, dv = both_passes(native, q, long_k, long_k, mask, dout, deterministic=True, **options)
    Expected(q, k, k, None, dout, **options).assert_matches(Results(out, lse, dq, dk[-TAIL:], dv[-TAIL:]))
    assert is_zero(dk[:-TAIL])
    assert is_zero(dv[:-TAIL])


def test_portable(portable):
    q, k, _ = portable.inputs(None, 100, TAIL, 16, size=128, dtype=torch.bfloat16)
    long_k = ending_in(k, tokens_past(16 * 128))
    results = portable.run(q, long_k[:-1], long_k[1:], masks.window(150, 0))
    Expected(q, k[:-1], k[1:], reference.window(150, 0)(100, TAIL - 1)).assert_matches(results)


@pytest.mark.parametrize("kind", ["dense_mask", "bias"])
def test_cells(native, kind):
    keys = 1 << 15
    queries, seen = tokens_past(keys), 500
    q, k, v = native.inputs(None, queries, keys, 1, size=64, dtype=torch.bfloat16)
    dout, corner = torch.randn_like(q), native.randn(TAIL, seen, dtype=q.dtype)
    if kind == "bias":
        bias = q.new_zeros(queries, keys)
        bias[-TAIL:, -seen:] = corner
        mask, options = masks.spans([[queries - TAIL, queries]], [[keys - seen, keys]]), {"bias": bias}
        plain = {"bias": corner}
    else:
        visible = q.new_zeros(queries, keys, dtype=torch.bool)
        visible[-TAIL:, -seen:] = corner > 0
        mask, options, plain = masks.dense(visible), {}, {"visible": corner > 0}
    out, lse, dq, dk, dv = both_passes(native, q, k, v, mask, dout, **options)
    expected = Expected(q[-TAIL:], k[-seen:], v[-seen:], dout=dout[-TAIL:], **plain)
    expected.assert_matches(Results(out[-TAIL:], lse[-TAIL:], dq[-TAIL:], dk[-seen:], dv[-seen:]))
    assert is_zero(out[:-TAIL])


def test_merge(portable):
    target, tokens = portable, tokens_past(16 * 128)
    tails, lses = target.randn(2, TAIL, 16, 128, dtype=torch.bfloat16), target.randn(2, tokens, 16, dtype=torch.float32)
    out, lse = spanattn.merge([ending_in(tail, tokens) for tail in tails], lses)
    weights = lses[:, -TAIL:].double().softmax(0)
    assert_l2_close(out[-TAIL:], (weights[..., None] * tails).sum(0), torch.bfloat16)
    torch.testing.assert_close(lse[-TAIL:], lses[:, -TAIL:].logsumexp(0))
    assert is_zero(out[:-TAIL])
