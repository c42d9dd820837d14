"""`chunked_attention`, against attention to all the keys at once."""

import pytest
import torch

import reference
import spanattn
from checks import Expected, assert_identical, assert_l2_close, assert_repeats, differentiate, dirty_allocator
from spanattn import masks
from spanattn._runtime import native_calls
from test_parts import HEADS, KEYS, MASKS, QUERIES

SIZES = [1, 149, 0, 128, KEYS - 278]


def chunked(sizes, mask=None, move=lambda chunk: chunk, **options):
    def call(q, k, v):
        dirty_allocator(q.float())
        ks, vs = ([move(chunk) for chunk in tensor.split(sizes, -3)] for tensor in (k, v))
        return spanattn.chunked_attention(q, ks, vs, mask, return_lse=True, **options)

    return call


@pytest.mark.parametrize("name", MASKS)
def test_masks(target, name):
    batch, mask, visible = MASKS[name]
    q, k, v = target.inputs(batch, QUERIES, KEYS, HEADS, 2, 64, 32)
    dout, dlse = target.randn(*q.shape[:-1], 32), target.randn(*q.shape[:-1], dtype=torch.float32)
    results = differentiate(chunked(SIZES, mask, backend=target.backend), q, k, v, dout, dlse)
    assert results.out.dtype == q.dtype
    Expected(q, k, v, visible, dout, dlse).assert_matches(results)


@pytest.mark.parametrize("is_bfloat16", [False, True])
def test_the_error_does_not_grow_from_1_to_32_chunks(target, is_bfloat16):
    q, k, v = target.inputs(1, 256, 2048, size=64, dtype=torch.bfloat16 if is_bfloat16 else None)
    dout = torch.randn_like(q)
    expected = Expected(q, k, v, None, dout)
    errors = []
    for count in (1, 2, 8, 32):
        results = differentiate(chunked(2048 // count, backend=target.backend), q, k, v, dout)
        expected.assert_matches(results)
        pairs = (pair for n, pair in enumerate(zip(results, expected.exact, strict=True)) if n != 1)
        errors.append(torch.stack([(got - exact).norm() / exact.norm() for got, exact in pairs]))
    # In float32 each merge's own rounding shows, within a few epsilons.
    assert (torch.stack(errors) <= 1.05 * errors[0] + 8 * torch.finfo(torch.float32).eps).all(), errors


@pytest.mark.parametrize("bias_shape", [(HEADS, QUERIES, KEYS), (QUERIES, 1), (KEYS,)], ids=str)
def test_every_option_at_once(target, bias_shape):
    """The first rows see no key, so the sinks must stay out of them."""
    q, k, v = target.inputs(2, QUERIES, KEYS, HEADS, 2, 64)
    extras = [target.randn(*shape, dtype=torch.float32) for shape in (bias_shape, (2, HEADS), (2, 1, 1, KEYS))]
    dout, dlse = torch.randn_like(q), target.randn(*q.shape[:-1], dtype=torch.float32)

    def run(attend, inputs, backend):
        q, k, v, bias, sinks, added = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        torch.manual_seed(5)
        options = {"softcap": 6.0, "alibi_slopes": [0.01] * HEADS, "dropout_p": 0.2, "scale": 0.1, "backend": backend}
        mask = masks.window(None, -60) & masks.dense(added)
        out, lse = attend(q, k, v, mask, bias=bias, sinks=sinks + 4, return_lse=True, **options)
        gradients = torch.autograd.grad((out, lse), leaves, (dout.to(out.dtype), dlse.to(lse.dtype)))
        return out, lse.nan_to_num(torch.nan, neginf=-9), *gradients

    def in_chunks(q, k, v, *arguments, **options):
        return spanattn.chunked_attention(q, k.split(SIZES, 1), v.split(SIZES, 1), *arguments, **options)

    exact = run(spanattn.attention, [tensor.double() for tensor in (q, k, v, *extras)], "portable")
    for got, expected in zip(run(in_chunks, (q, k, v, *extras), target.backend), exact, strict=True):
        assert_l2_close(got, expected, q.dtype, "a result")


def test_a_wide_out_and_a_gradient_of_lse_alone(target):
    q, k, v = target.inputs(None, 70, KEYS, size=64, dtype=torch.bfloat16)
    leaves, exact = ([t.detach().to(dtype).requires_grad_() for t in (q, k, v)] for dtype in (q.dtype, torch.float64))
    out, lse = chunked(SIZES, out_dtype=torch.float32, backend=target.backend)(*leaves)
    assert out.dtype == torch.float32
    assert not torch.equal(out, out.bfloat16().float())
    lse.sum().backward()
    reference.attention(*exact)[1].sum().backward()
    assert_l2_close(leaves[1].grad, exact[1].grad, q.dtype, "dk")


def test_one_call_a_chunk_and_one_plan_for_all_layers(native, monkeypatch):
    q, k, v = native.inputs(None, 64, 400)
    call, made = chunked(100, masks.packed([0, 30, 64], [0, 150, 400])), []
    for name in ("run", "make_plan"):
        function = getattr(native_calls, name)
        monkeypatch.setattr(native_calls, name, lambda *args, name=name, f=function: (made.append(name), f(*args))[1])
    assert_identical(call(q, k, v), call(q, k, v))
    assert (made.count("run"), made.count("make_plan")) == (8, 4)


def test_autocast_and_stacked_chunks():
    q, ks, vs = torch.randn(9, 2, 8), torch.randn(3, 5, 2, 8), torch.randn(3, 5, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = spanattn.chunked_attention(q, ks, vs)
    assert_identical([out], [spanattn.chunked_attention(q.bfloat16(), list(ks.bfloat16()), list(vs.bfloat16()))])


def test_it_compiles(target):
    q, k, v = target.inputs(1, 70, KEYS, size=64)
    dout, mask = torch.randn_like(q), masks.causal()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def call(q, k, v):
        return spanattn.chunked_attention(q, k.split(SIZES, 1), v.split(SIZES, 1), mask, return_lse=True)

    Expected(q, k, v, reference.causal(70, KEYS), dout).assert_matches(differentiate(call, q, k, v, dout))


@pytest.mark.gpu
@pytest.mark.parametrize("is_pinned", [True, False])
def test_chunks_on_the_host(is_pinned):
    q, k, v, dout = torch.randn(4, 2, 4096, 8, 128, device="cuda", dtype=torch.bfloat16)
    on_host = [tensor.cpu().pin_memory() if is_pinned else tensor.cpu() for tensor in (k, v)]
    results = differentiate(chunked(600, masks.causal()), q, *on_host, dout)
    assert results.dk.is_cpu
    assert_repeats([tensor.cuda() for tensor in results], differentiate(chunked(600, masks.causal()), q, k, v, dout))


@pytest.mark.gpu
def test_streaming_holds_two_chunks_and_never_waits():
    q = torch.randn(64, 8, 128, device="cuda", dtype=torch.bfloat16)
    chunks = torch.randn(16, 4096, 8, 128, dtype=torch.bfloat16).pin_memory()
    expected = spanattn.chunked_attention(q, chunks.cuda(), chunks.cuda())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = spanattn.chunked_attention(q, chunks, chunks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 4.5 * chunks[0].nbytes
    assert_identical([out], [expected])


Q = torch.zeros(4, 2, 8)


@pytest.mark.parametrize(
    ("ks", "vs", "options", "error", "message"),
    [
        ([], [], {}, ValueError, "ks is empty"),
        ([Q, Q], [Q], {}, ValueError, "ks has 2 chunks and vs has 1"),
        ([Q, Q[:, :1]], [Q, Q], {}, ValueError, r"ks\[1\] has shape \[4, 1, 8\]; it must be \[4, 2, 8\]"),
        ([Q, Q], [Q, Q[:3]], {}, ValueError, r"vs\[1\] has shape \[3, 2, 8\]"),
        ([Q, Q.half()], [Q, Q], {}, TypeError, r"ks\[1\] is torch.float16"),
        ([Q, Q.to("meta")], [Q, Q], {}, ValueError, r"ks\[1\] is on meta"),
        ([Q[..., :4]], [Q], {}, ValueError, "k has head size 4"),
        ([Q, Q], [Q, Q], {"bias": torch.zeros(4, 9)}, ValueError, r"bias has shape \[4, 9\]"),
        ([Q, Q], [Q, Q], {"mask": masks.padded(k_lens=[9])}, ValueError, r"k_lens\[0\] is 9"),
        ([Q], [Q], {"causal": True}, TypeError, "causal"),
    ],
)
def test_bad_input(ks, vs, options, error, message):
    with pytest.raises(error, match=message):
        spanattn.chunked_attention(Q, ks, vs, **options)
