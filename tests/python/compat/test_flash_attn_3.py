import pytest
import torch

import reference
from checks import Expected, Results, Target, assert_l2_close, assert_lse_close
from paged_cache import Cache
from spanattn.compat._qv import joined
from spanattn.compat.flash_attn_interface import (
    _flash_attn_backward,
    _flash_attn_forward,
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from surfaces import CPU, CU_K, CU_Q, Place, check, everywhere, on_each_device, packed_cells, used_cells


def native(results):
    out, lse = results
    assert lse.is_contiguous()
    return out, lse.mT


def chunks(size):
    def rule(q_len, k_len):
        return torch.arange(k_len) // size == (torch.arange(q_len)[:, None] + k_len - q_len) // size

    return rule


@everywhere
def test_options_in_their_positions(place):
    def call(*qkv):
        return native(flash_attn_func(*qkv, 0.2, True, *[None] * 4, (40, -1), 0, 5.0, 2, True, True, 8, True))

    check(call, *place.inputs(2, 150, 90, value_size=32), reference.window(40, 0)(150, 90), scale=0.2, softcap=5.0)


@everywhere
def test_packed_sequences(place):
    lengths = (place.integers(CU_Q), torch.tensor(CU_K), 1, 1)
    q, k, v = place.inputs(None, CU_Q[-1], CU_K[-1])
    check(lambda *qkv: flash_attn_varlen_func(*qkv, *lengths, causal=True), q, k, v, packed_cells(reference.causal))


@everywhere
@pytest.mark.parametrize("chunk", [0, 48])
def test_used_lengths_set_the_diagonal_and_hide_the_rest(place, chunk):
    ranges = ([[0, 50], [70, 200], [200, 280]], [[0, 120], [150, 150], [280, 330]], CU_Q[-1], CU_K[-1])
    visible = used_cells(*ranges, reference.causal) & used_cells(*ranges, chunks(chunk or 1000))
    lengths = (place.integers(CU_Q), place.integers(CU_K), 130, 150, place.integers([50, 0, 130, 80]), [120, 0, 0, 50])

    def call(*qkv):
        return native(
            flash_attn_varlen_func(*qkv, *lengths, causal=True, attention_chunk=chunk, return_attn_probs=True)
        )

    check(call, *place.inputs(None, CU_Q[-1], CU_K[-1]), visible, inside=used_cells(*ranges))


@everywhere
@pytest.mark.parametrize(("q_len", "k_len", "size"), [(90, 150, 32), (150, 90, 45), (90, 90, 1000)])
def test_chunks(place, q_len, k_len, size):
    visible = chunks(size)(q_len, k_len)
    check(lambda *qkv: flash_attn_func(*qkv, attention_chunk=size), *place.inputs(2, q_len, k_len), visible)


def test_qv_adds_to_the_scores_and_to_the_default_scale():
    q, k, v = CPU.inputs(2, 20, 30, key_heads=4, size=16, value_size=48)
    qv = CPU.randn(2, 20, 4, 48)
    bias = torch.einsum("bihd,bjhd->bhij", qv.double(), v.double()) / 8
    expected, _ = reference.attention(q.double(), k.double(), v.double(), scale=1 / 8, bias=bias)
    torch.testing.assert_close(flash_attn_func(q, k, v, qv=qv), expected.float())


@pytest.mark.parametrize("value_first", [True, False])
def test_qv_reads_a_latent_cache_where_it_lies(value_first):
    latent, q, qv = CPU.randn(2, 30, 1, 64), CPU.randn(2, 3, 4, 16), CPU.randn(2, 3, 4, 48)
    v, k = latent.split([48, 16], -1) if value_first else latent.split([16, 48], -1)[::-1]
    assert joined(q, k, v, is_cache=True).k.data_ptr() == latent.data_ptr()
    got, copied = (flash_attn_with_kvcache(q, *cache, qv=qv) for cache in ((k, v), (k.clone(), v.clone())))
    torch.testing.assert_close(got, copied)


@everywhere
def test_packed_qkv_with_equal_or_fewer_key_heads(place):
    visible = reference.causal(40, 40)
    equal, fewer = place.inputs(2, 40, 40, key_heads=4), place.inputs(2, 40, 40)
    check(lambda *qkv: flash_attn_qkvpacked_func(torch.stack(qkv, 2), 0.2, True), *equal, visible, scale=0.2)
    check(lambda *qkv: flash_attn_qkvpacked_func(torch.cat(qkv, 2), causal=True, num_heads_q=4), *fewer, visible)


@on_each_device
@pytest.mark.parametrize("is_packed", [False, True])
def test_float8_inputs_are_multiplied_by_their_descales(device, is_packed):
    place, cu = Place(device, torch.float32), [0, 50, 100, 150]
    stored = [(tensor * 20).to(torch.float8_e4m3fn) for tensor in place.inputs(3, 50, 50)]
    descales = {f"{name}_descale": torch.rand(3, 2, device=device) * 0.05 + 0.025 for name in "qkv"}
    meant = [
        tensor.double() * descale.repeat_interleave(tensor.shape[2] // 2, 1)[:, None, :, None]
        for tensor, descale in zip(stored, descales.values(), strict=True)
    ]
    if is_packed:
        out = flash_attn_varlen_func(*(t.flatten(0, 1) for t in stored), cu, cu, 50, 50, **descales).view(3, 50, 4, 64)
    else:
        out = flash_attn_func(*stored, **descales)
    assert out.dtype == torch.bfloat16
    assert_l2_close(out, reference.attention(*meant)[0], torch.bfloat16)


def test_descales_beside_16_bit_inputs_are_not_read_as_upstream():
    q, k, v = Place("cpu", torch.bfloat16).inputs(1, 8, 8)
    descales = dict.fromkeys(["q_descale", "k_descale", "v_descale"], torch.full((1, 2), 3.0))
    for function in (flash_attn_func, flash_attn_with_kvcache):
        assert torch.equal(function(q, k, v, **descales), function(q, k, v))


@everywhere
@pytest.mark.parametrize("by_keyword", [False, True], ids=["as diffusers", "as yunchang"])
def test_private_passes_make_a_ring(place, by_keyword):
    """Only the second half of the keys is under the window."""
    q, k, v = place.inputs(2, 60, 120)
    dout, halves = place.randn(*q.shape), list(zip(k.chunk(2, 1), v.chunk(2, 1), (False, True), (-1, 20), strict=True))
    visible = torch.cat([reference.everything(60, 60), reference.window(20, 0)(60, 60)], -1)

    def forward(k, v, causal, left):
        if by_keyword:
            return _flash_attn_forward(
                q=q, k=k, v=v, out=None, softmax_scale=0.2, causal=causal, window_size=(left, -1)
            )
        return _flash_attn_forward(q, k, v, *[None] * 20, 0.2, causal, left, -1)

    def backward(k, v, causal, left):
        into = [torch.empty_like(tensor) for tensor in (q, k, v)]
        front = (dout, q, k, v, out, lse.mT, *[None] * 6, *into, 0.2)
        if by_keyword:
            _flash_attn_backward(*front, causal=causal, window_size=(left, -1))
        else:
            _flash_attn_backward(*front, causal, left, -1, 0.0, False, 0)
        return into

    outs, lses, *_ = zip(*(forward(*half) for half in halves), strict=True)
    out, lse = flash_attn_combine(torch.stack(outs).float(), torch.stack(lses).mT, out_dtype=q.dtype)
    assert lse.mT.is_contiguous()
    dq, dk, dv = zip(*(backward(*half) for half in halves), strict=True)
    results = Results(out, lse, sum(dq), torch.cat(dk, 1), torch.cat(dv, 1))
    Expected(q, k, v, visible, dout, scale=0.2).assert_matches(results)


def test_private_forward_takes_used_lengths_and_has_gradients():
    used = {"seqused_q": [9, 30], "seqused_k": [40, 12]}
    visible = reference.padded(*used.values(), 30, 40, reference.causal)
    check(lambda *qkv: native(_flash_attn_forward(*qkv, **used, causal=True)[:2]), *CPU.inputs(2, 30, 40), visible)


def test_private_forward_appends_to_pages_and_fills_out():
    cache = Cache(Target("cpu", "cpu"), [20, 5], 16, room=2)
    q, out, lengths = CPU.randn(2, 2, 4, 32), torch.empty(2, 2, 4, 32), CPU.integers(cache.lengths)
    schedule = get_scheduler_metadata(2, 2, 22, 4, 2, 32, lengths, page_size=16)
    options = {"seqused_k": lengths, "page_table": cache.table, "causal": True, "scheduler_metadata": schedule}
    got, lse, *_ = _flash_attn_forward(q, cache.k, cache.v, *cache.next_batch(2), None, out, **options)
    visible = reference.padded([2, 2], [22, 7], 2, cache.capacity, reference.causal)
    expected = reference.attention(q.double(), cache.keys.double(), cache.values.double(), visible)
    assert got is out
    assert_l2_close(out, expected[0], out.dtype)
    assert_lse_close(lse.mT, expected[1])


@everywhere
@pytest.mark.parametrize("has_narrow_queries", [True, False])
def test_a_float8_cache_with_descales(place, has_narrow_queries):
    q, k, v = (tensor.to(torch.float8_e4m3fn) for tensor in place.inputs(2, 3, 150))
    scales = [torch.rand(2, 2, device=place.device) + 0.5 for _ in range(3)]
    scales[0] = scales[0] if has_narrow_queries else torch.ones_like(scales[0])
    plain = [
        t.double() * s.repeat_interleave(t.shape[2] // 2, 1)[:, None, :, None]
        for t, s in zip((q, k, v), scales, strict=True)
    ]
    out = flash_attn_with_kvcache(
        q if has_narrow_queries else q.bfloat16(),
        k,
        v,
        cache_seqlens=place.integers([150, 70]),
        causal=True,
        **dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True)),
    )
    visible = reference.padded([3, 3], [150, 70], 3, 150, reference.causal)
    assert out.dtype == torch.bfloat16
    assert_l2_close(out, reference.attention(*plain, visible)[0], out.dtype)


@everywhere
def test_qv_reads_the_two_caches_where_they_lie(place):
    q, k, v = place.inputs(2, 1, 3000)
    qv = place.randn(*q.shape)
    with torch.profiler.profile(profile_memory=True) as profile:
        out = flash_attn_with_kvcache(q, k, v, qv=qv)
    made = [max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events() if "cat" in event.name]
    assert 0 < max(made) < k.nbytes / 10
    exact = reference.attention(torch.cat([q, qv], -1).double(), torch.cat([k, v], -1).double(), v.double())
    assert_l2_close(out, exact[0], out.dtype)


def test_bad_input():
    q, k, v = CPU.inputs(1, 8, 8)
    eight = [tensor.to(torch.float8_e4m3fn) for tensor in (q, k, v)]
    with pytest.raises(ValueError, match=r"k_descale has shape \[2\]; it must be \[1, 2\]"):
        flash_attn_func(*eight, k_descale=torch.ones(2))
    with pytest.raises(ValueError, match="num_heads_q is None"):
        flash_attn_qkvpacked_func(q)
    with pytest.raises(TypeError, match="window is given twice"):
        _flash_attn_forward(q, k, v, window_size=(1, 1), window_size_left=2)
    with pytest.raises(ValueError, match=r"out is torch.float32 \[2, 8, 4, 64\]"):
        _flash_attn_forward(q, k, v, out=torch.cat([q, q]))
    with pytest.raises(ValueError, match="attention_chunk is -1"):
        flash_attn_func(q, k, v, attention_chunk=-1)
    with pytest.raises(ValueError, match="qv has shape"):
        flash_attn_func(q, k, v, qv=v)
    with pytest.raises(ValueError, match="2 sequences but the keys have 1"):
        flash_attn_varlen_func(q[0], k[0], v[0], [0, 4, 8], [0, 8], 8, 8, seqused_k=[3])
