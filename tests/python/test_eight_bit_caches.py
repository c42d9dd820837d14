"""K and V in e4m3 with scales, and FlashMLA's two layouts. The result is attention over the stored values."""

import math

import pytest
import torch

import reference
import spanattn
from checks import assert_l2_close, assert_lse_close
from paged_cache import Cache, assert_same_bits, cumulative, rotary_tables
from spanattn import masks
from stored_keys import E4M3, as_plain, flash_mla_cache, random_lists


def check(target, q, keys, values, plain, k, v, mask, **options):
    """`keys` and `values` are float64, and `plain` the reference's keywords."""
    out, lse = reference.attention(q.double(), keys, values, **plain)
    results = target.run(q, k, v, mask, **options)
    assert_l2_close(results.out, out, q.dtype)
    assert_lse_close(results.lse, lse)


def narrowed(cache, target):
    """The cache in e4m3, its scales, and the float64 keys and values that those stand for."""
    scales = (torch.rand(2, len(cache.lengths), cache.k.shape[2], device=target.device) + 0.5) / 32
    plain = [
        (t * 32).to(E4M3).double() * s[:, None, :, None]
        for t, s in zip((cache.keys, cache.values), scales, strict=True)
    ]
    return (cache.k * 32).to(E4M3), (cache.v * 32).to(E4M3), {"k_scale": scales[0], "v_scale": scales[1]}, *plain


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (256, 256), (192, 128), (40, 24), (576, 512)])
@pytest.mark.parametrize(("queries", "page_size"), [(1, 16), (3, None), (75, 64)])
def test_a_cache_among_nan(target, size, value_size, queries, page_size):
    cache = Cache(target, [77, 0, 600], page_size, 2, size, value_size, dtype=torch.bfloat16)
    k, v, scales, keys, values = narrowed(cache, target)
    q, mask = target.randn(3, queries, 6, size), masks.padded(k_lens=target.tensor(cache.lengths)) & masks.causal()
    plain = {"visible": cache.visible(queries, reference.causal)}
    check(target, q, keys, values, plain, k, v, mask, **scales, **cache.arguments)


@pytest.mark.parametrize("size", [128, 576])
@pytest.mark.parametrize("kind", ["lists", "pattern", "options"])
def test_other_masks_and_options(target, size, kind):
    cache = Cache(target, [300, 300], 16, 1, size, min(size, 512), dtype=torch.bfloat16)
    k, v, scales, keys, values = narrowed(cache, target)
    q, mask = target.randn(2, 9, 4, size, dtype=torch.bfloat16), masks.padded(k_lens=cache.lengths)
    options, plain = {}, {"visible": cache.visible(9)}
    if kind == "lists":
        lists = random_lists(2, 9, 1, 200, keys=cache.capacity, device=target.device)
        mask, plain = mask & masks.indices(lists), as_plain(lists, cache.capacity, 4, **plain)
    elif kind == "pattern":
        shown = (torch.rand(2, 1, 9, cache.capacity) < 0.5) & (torch.arange(cache.capacity) // 70 != 1)
        mask, plain = mask & masks.dense(shown), {"visible": plain["visible"] & shown}
    else:
        options = {"softcap": 2.0, "sinks": target.randn(4, dtype=torch.float32)}
    check(target, q, keys, values, plain | options, k, v, mask, **scales, **options, **cache.arguments)


def test_scales_follow_packed_sequences(target):
    cache, cu_q = Cache(target, [200, 50, 90], 16, dtype=torch.bfloat16), cumulative([1, 50, 2])
    k, v, scales, cache.keys, cache.values = narrowed(cache, target)
    (cu_k, keys, values), q = cache.packed(), target.randn(53, 4, 32)
    plain = {"visible": reference.packed(cu_q, cu_k, 53, cu_k[-1], reference.causal)}
    mask = masks.packed(cu_q, target.tensor(cu_k)) & masks.causal()
    check(target, q, keys, values, plain, k, v, mask, **scales, **cache.arguments)


@pytest.mark.parametrize("size", [256, 512])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_byte_is_widened_exactly(target, size, dtype):
    v = torch.arange(size, device=target.device).to(torch.uint8).view(E4M3).view(1, 1, -1)
    q = torch.zeros(1, 1, size, device=target.device, dtype=dtype)
    torch.testing.assert_close(target.attention(q, q.to(E4M3), v), v.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_byte_of_a_latent_cache_is_widened_exactly(target, dtype):
    numbers = (torch.arange(576, device=target.device) * 7).to(torch.uint8)
    k = numbers.masked_fill(numbers % 128 == 127, 0).view(E4M3).repeat(2, 1, 1, 1)
    k.view(torch.uint8)[1, ..., -1] = 127  # NaN, in a channel that only the score reads
    out = target.attention(torch.zeros_like(k, dtype=dtype), k, k[..., :512])
    assert torch.equal(out[0], k[0, ..., :512].to(dtype))
    assert out[1].isnan().all()


@pytest.mark.parametrize(("size", "value_size"), [(576, 512), (512, 512), (568, 504), (328, 264)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_latent", [True, False])
def test_wide_rows_end_before_nan(target, size, value_size, dtype, is_latent):
    q, k, v = target.inputs(2, 3, 333, 24, 1, size, value_size, dtype)

    def before_nan(tensor):
        rows = torch.full((*tensor.shape[:3], 592), math.nan, device=target.device).to(E4M3)
        return rows[..., : tensor.shape[3]].copy_(tensor)

    k = before_nan(k)
    v = k[..., :value_size] if is_latent else before_nan(v)
    check(target, q, k.double(), v.double(), {}, k, v, None)


@pytest.mark.parametrize("scale", [0.25, [0.25, 0.25], torch.tensor(0.25), torch.full((2, 1), 0.25).half()])
def test_scales_broadcast_and_autocast_leaves_the_cache(target, scale):
    q, k, v = target.inputs(2, 3, 40, dtype=torch.bfloat16)
    k, v = k.to(E4M3), v.to(E4M3)
    with torch.autocast(target.device, torch.bfloat16):
        out = target.attention(q.float(), k, v, k_scale=scale, v_scale=scale)
    assert_l2_close(out, reference.attention(q.double(), k.double() / 4, v.double() / 4)[0], torch.bfloat16)


def test_a_long_cache_is_cut(gpu):
    q, k, v = gpu.inputs(2, 1, 40000, 16, 2, 128, dtype=torch.bfloat16)
    k, v = k.to(E4M3), v.to(E4M3)
    check(gpu, q, k.double() * 2, v.double() * 3, {}, k, v, None, k_scale=2.0, v_scale=3.0)


@pytest.mark.parametrize(("token_bytes", "size"), [(656, 576), (584, 512)])
@pytest.mark.parametrize("is_listed", [False, True])
def test_flash_mla_layouts_are_read_in_place(target, token_bytes, size, is_listed):
    k, keys = flash_mla_cache(12, 22, token_bytes, target.device, padding=48)
    table, lengths = torch.randperm(12, device=target.device).view(2, 6), [132, 70]
    keys = keys[table].flatten(1, 2).double()
    k.view(torch.uint8)[table[1, 4:]] = 255
    q, mask = target.randn(2, 3, 20, size, dtype=torch.bfloat16), masks.padded(k_lens=lengths)
    plain = {"visible": reference.padded([3, 3], lengths, 3, 132)}
    if is_listed:
        lists = random_lists(2, 3, 1, 200, keys=132, device=target.device)
        mask, plain = mask & masks.indices(lists), as_plain(lists, 132, 20, **plain)
    check(target, q, keys, keys[..., :512], plain, k, k[..., :512], mask, page_table=table, cache_layout="flash_mla")


@pytest.mark.parametrize("token_bytes", [656, 584, None], ids=["656", "584", "e4m3"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_many_jobs_for_each_block_give_the_bits_of_a_widened_cache(gpu, token_bytes, is_listed):
    k, keys = flash_mla_cache(40, 64, token_bytes or 656, gpu.device)
    options = {"cache_layout": "flash_mla"}
    if token_bytes is None:
        k, keys, options = keys.to(E4M3), keys.to(E4M3).bfloat16(), {}
    q, table = gpu.randn(150, 2, 128, keys.shape[3], dtype=torch.bfloat16), torch.randint(40, (150, 6))
    mask = masks.padded(k_lens=torch.randint(385, (150,)))
    if is_listed:
        mask &= masks.indices(random_lists(150, 2, 1, 300, keys=384, device=gpu.device))
    out = gpu.attention(q, k, k[..., :512], mask, page_table=table, **options)
    assert torch.equal(out, gpu.attention(q, keys, keys[..., :512], mask, page_table=table))


@pytest.mark.parametrize("size", [32, 12])
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_append_divides_rounds_and_clamps(native, size, dtype):
    cache = Cache(native, [3, 20], 16, size=size, room=5, dtype=dtype)
    scales = torch.rand(2, 2, 2, device=native.device) / 100
    k, v = cache.next_batch(5)
    v[0, 0, 0, :3] = native.tensor([math.nan, math.inf, -0.0])
    caches = [tensor.to(E4M3) for tensor in (cache.k, cache.v)]
    spanattn.append(*caches, k, v, cache.lengths, k_scale=scales[0], v_scale=scales[1], **cache.arguments)
    for plain, scale in zip((cache.keys, cache.values), scales, strict=True):
        plain[0, 3] = (k if plain is cache.keys else v)[0, 0]
        for row, length in enumerate(cache.lengths):
            new = plain[row, length : length + 5]
            new.copy_((new.float() / scale[row, :, None]).clamp(-448, 448).to(E4M3))
    for got, wanted in zip(caches, cache.memory_after([5, 5]), strict=True):
        torch.testing.assert_close(got.float(), wanted[1:-1].to(E4M3).float(), rtol=0, atol=0, equal_nan=True)


def test_append_rounds_every_half_as_torch_does(native):
    values = torch.arange(-(2**15), 2**15, device=native.device).short().view(torch.float16)
    k = values[values.abs() <= 448].view(1, 1, 1, -1)
    cache = torch.zeros_like(k, dtype=E4M3)
    spanattn.append(cache, cache[..., :0], k, k[..., :0], 0)
    assert_same_bits([cache], [k.to(E4M3)])


def test_a_compiled_step_turns_appends_and_attends(native):
    cos, sin = rotary_tables(native, 8, 8)
    q, k, v = native.inputs(2, 4, 4)

    def step(k_cache, v_cache, **scales):
        lengths, turned = spanattn.append(k_cache, v_cache, k, v, 0, rotary_cos=cos, rotary_sin=sin, q=q, **scales)
        return native.attention(turned, k_cache, v_cache, masks.padded(k_lens=lengths), **scales)

    wide, narrow = (native.randn(2, 2, 8, 2, 32, dtype=dtype).unbind() for dtype in (None, E4M3))
    narrow = [tensor.clone() for tensor in narrow]
    expected = step(*wide)
    torch.compiler.reset()
    out = torch.compile(step, backend="aot_eager", fullgraph=True)(*narrow, k_scale=0.02, v_scale=0.03)
    assert 0 < (out - expected).norm() < 0.06 * expected.norm()


Q, K = torch.zeros(2, 3, 4, 8, dtype=torch.bfloat16), torch.zeros(2, 5, 2, 8).to(E4M3)
BYTES, WIDE = torch.zeros(2, 4, 1, 656).to(E4M3), torch.zeros(2, 3, 4, 576, dtype=torch.bfloat16)
MLA = {"cache_layout": "flash_mla"}


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ((Q, K, K.bfloat16()), {}, TypeError, "unless k and v are both float8_e4m3fn"),
        ((Q.to(E4M3), K, K), {}, TypeError, "q is float8_e4m3fn"),
        ((Q, Q, Q), {"k_scale": 2.0}, TypeError, "only float8_e4m3fn has scales"),
        ((Q, K, K), {"v_scale": torch.ones(4)}, ValueError, r"\[sequences, key heads\] = \[2, 2\]"),
        ((Q.clone().requires_grad_(), K, K), {}, ValueError, "forward only"),
        ((Q, K, K), {"cache_layout": "mla"}, ValueError, "this version has plain, split, flash_mla"),
        ((Q, K, K), MLA, ValueError, "one head of 656 bytes"),
        ((WIDE, BYTES, BYTES.clone()[..., :512]), MLA, ValueError, r"v must be k\[..., :n\]"),
        ((WIDE, BYTES, BYTES), MLA, ValueError, "up to 512"),
        ((WIDE.half(), BYTES, BYTES[..., :512]), MLA, TypeError, "must be bfloat16"),
        ((WIDE[..., :512], BYTES[..., :584], BYTES[..., :512]), MLA, ValueError, "each page must be contiguous"),
    ],
)
def test_what_is_refused(inputs, options, error, message):
    with pytest.raises(error, match=message):
        spanattn.attention(*inputs, **options)
