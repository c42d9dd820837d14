"""`flash_attn_with_kvcache` of both versions, and `block_table`, against float64."""

import inspect
import math

import pytest
import torch

import reference
from checks import Expected, Results
from paged_cache import Cache, assert_same_bits, cumulative, rotary_tables, rotated
from spanattn.compat import flash_attn, flash_attn_interface
from spanattn.compat.flash_attn.flash_attn_interface import _flash_attn_varlen_forward
from surfaces import CPU, everywhere, from_flash_lse

LENGTHS, LEFTPAD = [150, 0, 37], [9, 0, 20]
each_layout = pytest.mark.parametrize("layout", ["rows", "batch_idx", "pages", "pages+batch_idx"])
each_version = pytest.mark.parametrize("version", [2, 3])


def cache_of(place, layout, first=None, room=0, **sizes):
    """The cache, and upstream's arguments that say where its keys lie."""
    cache = Cache(place, LENGTHS, 16 if "pages" in layout else None, first=first, room=room, **sizes)
    arguments = {"cache_seqlens": place.integers(LENGTHS) + place.integers(first or 0)}
    if first:
        arguments["cache_leftpad"] = place.integers(first)
    if layout == "pages+batch_idx":
        cache.table = cache.table.roll(1, 0)
    if layout == "batch_idx":
        cache.move_rows([1, 2, 0])
    if "batch_idx" in layout:
        arguments["cache_batch_idx"] = place.integers([1, 2, 0])
    return cache, arguments


def call(version, q, cache, *new, **arguments):
    if version == 2:
        out, lse = flash_attn.flash_attn_with_kvcache(
            q, cache.k, cache.v, *new, block_table=cache.table, return_softmax_lse=True, **arguments
        )
        return Results(out, from_flash_lse(lse))
    out, lse = flash_attn_interface.flash_attn_with_kvcache(
        q, cache.k, cache.v, *new, page_table=cache.table, return_softmax_lse=True, **arguments
    )
    return Results(out, lse.mT)


@everywhere
@each_version
@each_layout
@pytest.mark.parametrize("first", [None, LEFTPAD], ids=["", "leftpad"])
def test_appending(place, version, layout, first):
    (cache, arguments), q = cache_of(place, layout, first, room=3), place.randn(3, 3, 4, 32)
    new, memory, before = cache.next_batch(3), cache.memory_after([3] * 3), arguments["cache_seqlens"].clone()
    results = call(
        version, q, cache, *new, **arguments, causal=True, window_size=(100, -1), softcap=2.0, softmax_scale=0.3
    )
    assert_same_bits([*cache.memory, arguments["cache_seqlens"]], [*memory, before])
    cache.lengths = [length + 3 for length in LENGTHS]
    visible = cache.visible(3, reference.window(100, 0))
    Expected(q, cache.keys, cache.values, visible, softcap=2.0, scale=0.3).assert_matches(results)


@everywhere
@each_layout
def test_reading_with_alibi(place, layout):
    (cache, arguments), q = cache_of(place, layout, LEFTPAD), place.randn(3, 2, 4, 32)
    slopes = torch.rand(3, 4, device=place.device) / 8
    distance = cache.visible(2, lambda *lengths: reference.offset(*lengths).abs()).to(place.device)
    expected = Expected(
        q, cache.keys, cache.values, cache.visible(2), bias=-slopes[..., None, None].double() * distance
    )
    expected.assert_matches(call(2, q, cache, **arguments, alibi_slopes=slopes))


@everywhere
@each_version
@pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "halves"])
@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
def test_rotary_embedding(place, version, interleaved, causal):
    (cache, arguments), q = cache_of(place, "pages", LEFTPAD, room=4), place.randn(3, 4, 4, 32)
    (k, v), (cos, sin) = cache.next_batch(4), rotary_tables(place, 170, 8)
    position = arguments["cache_seqlens"][:, None].long() + torch.arange(4, device=place.device)
    q_position = position if causal else position[:, :1]
    turned_q = rotated(q, cos[q_position], sin[q_position], interleaved).to(q.dtype)
    for row, length, turned in zip(
        cache.keys, LENGTHS, rotated(k, cos[position], sin[position], interleaved), strict=True
    ):
        row[length : length + 4] = turned
    results = call(
        version,
        q,
        cache,
        k,
        v,
        rotary_cos=cos,
        rotary_sin=sin,
        rotary_interleaved=interleaved,
        causal=causal,
        **arguments,
    )
    cache.lengths = [length + 4 for length in LENGTHS]
    visible = cache.visible(4, reference.causal if causal else reference.everything)
    Expected(turned_q, cache.keys, cache.values, visible).assert_matches(results)


@everywhere
@pytest.mark.parametrize("lengths", [None, 20, [20, 20]], ids=str)
def test_lengths_as_a_number_or_none_in_a_cache_with_spare_rows(place, lengths):
    q, (_, k, v) = place.randn(2, 1, 4, 64).requires_grad_(), place.inputs(3, 0, 50)
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
    assert not out.requires_grad
    keys = 50 if lengths is None else 20
    expected = Expected(q.detach(), k[:2, :keys], v[:2, :keys])
    expected.assert_matches(Results(out, expected.exact.lse))


@everywhere
@pytest.mark.parametrize("layout", ["rows", "pages"])
def test_version_3_packs_queries_and_new_keys_apart(place, layout):
    (cache, arguments), q_lens, counts = cache_of(place, layout, room=40), [1, 45, 4], [2, 40, 0]
    q, (k, v), (cos, sin) = place.randn(50, 4, 32), cache.next_tokens(counts), rotary_tables(place, 60, 16)

    def turned(tensor, lengths):
        position = torch.cat([torch.arange(n) + first for n, first in zip(lengths, [5, 11, 0], strict=True)])
        return rotated(tensor, cos[position], sin[position], True).to(q.dtype)

    for row, length, own in zip(cache.keys, LENGTHS, turned(k, counts).split(counts), strict=True):
        row[length : length + len(own)] = own
    offsets = {"cu_seqlens_q": place.integers(cumulative(q_lens)), "cu_seqlens_k_new": cumulative(counts)}
    rotary = {"rotary_cos": cos, "rotary_sin": sin, "rotary_seqlens": place.integers([5, 11, 0])}
    results = call(3, q, cache, k, v, **offsets, **rotary, **arguments, causal=True)
    cache.lengths = [length + count for length, count in zip(LENGTHS, counts, strict=True)]
    cu_k, keys, values = cache.packed()
    visible = reference.packed(cumulative(q_lens), cu_k, 50, len(keys), reference.causal)
    Expected(turned(q, q_lens), keys, values, visible).assert_matches(results)


@pytest.mark.parametrize("appends", [False, True], ids=["reading", "appending"])
def test_version_3_ignores_what_describes_absent_tensors(appends):
    (cache, arguments), q = cache_of(CPU, "rows", room=2), CPU.randn(3, 2, 4, 32)
    new = cache.next_batch(2) if appends else ()
    unused = {"rotary_seqlens": CPU.integers([5, 11, 0]), "cu_seqlens_k_new": None if appends else [0, 0, 0, 0]}
    results = call(3, q, cache, *new, **arguments, **unused)
    cache.lengths = [length + 2 * appends for length in LENGTHS]
    Expected(q, cache.keys, cache.values, cache.visible(2)).assert_matches(results)


@each_version
def test_as_many_queries_as_slots_are_aligned_to_the_used_keys(version):
    q, k, v = CPU.inputs(1, 16, 16)
    function = (flash_attn if version == 2 else flash_attn_interface).flash_attn_with_kvcache
    expected = Expected(q, k, v, reference.padded([16], [10], 16, 16, reference.causal))
    expected.assert_matches(Results(function(q, k, v, cache_seqlens=10, causal=True), expected.exact.lse))


@everywhere
@pytest.mark.parametrize("layout", ["rows", "pages"])
def test_version_3_has_chunks_and_qv(place, layout):
    def chunked(q_len, k_len):
        return torch.arange(k_len) // 20 == (torch.arange(q_len)[:, None] + k_len - q_len) // 20

    cache, arguments = cache_of(place, layout, LEFTPAD, room=5, value_size=16)
    q, qv = place.randn(3, 5, 4, 32), place.randn(3, 5, 4, 16)
    results = call(3, q, cache, *cache.next_batch(5), qv, **arguments, attention_chunk=20)
    cache.lengths = [length + 5 for length in LENGTHS]
    wide = torch.cat([q, qv], 3), torch.cat([cache.keys, cache.values], 3)
    Expected(*wide, cache.values, cache.visible(5, chunked)).assert_matches(results)


@everywhere
@pytest.mark.parametrize("is_private", [False, True], ids=["public", "private"])
def test_a_block_table_is_read_in_place(place, is_private, monkeypatch):
    cache, q = Cache(place, LENGTHS, 16, first=LEFTPAD if is_private else None), place.randn(50, 4, 32)
    cu_q, (cu_k, keys, values) = [0, 40, 41, 50], cache.packed()
    monkeypatch.setattr(torch.Tensor, "index_select", lambda *_: pytest.fail("pages were copied"))
    if is_private:
        used = {"leftpad_k": place.integers(LEFTPAD), "seqused_k": torch.tensor(LENGTHS) + torch.tensor(LEFTPAD)}
        out, lse, *_ = _flash_attn_varlen_forward(
            q, cache.k, cache.v, cu_q, [0] * 4, 40, 159, 0.0, None, True, block_table=cache.table, **used
        )
    else:
        out, lse, _ = flash_attn.flash_attn_varlen_func(
            q, cache.k, cache.v, cu_q, cu_k, 40, 150, causal=True, return_attn_probs=True, block_table=cache.table
        )
    expected = Expected(q, keys, values, reference.packed(cu_q, cu_k, 50, len(keys), reference.causal))
    expected.assert_matches(Results(out, from_flash_lse(lse)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 8}, r"k_lens\[0\] is 9"),
        ({"cache_seqlens": [3, -1]}, "is -1"),
        ({"cache_seqlens": [3, -1], "cache_leftpad": [1, 1], "k": None, "v": None}, "is -1"),
        ({"cache_seqlens": None}, "cache_seqlens must all be given"),
        ({"cache_seqlens": [1]}, r"cache_seqlens has shape \[1\]"),
        ({"cache_leftpad": [[1, 1]]}, r"cache_leftpad has shape \[1, 2\]"),
        ({"cache_batch_idx": [0, 2]}, r"page_table\[1, 0\] is 2"),
        ({"cache_batch_idx": [0, -2], "block_table": [[0], [1]]}, r"page_table\[1, 0\] is -1"),
        ({"block_table": [0, 1]}, "block_table has shape"),
        ({"v": None}, "must all be given"),
        ({"k": None, "v": None, "rotary_cos": torch.ones(8, 4)}, "rotary_cos is given, but there are no new"),
        ({"rotary_cos": torch.ones(3, 4), "rotary_sin": torch.ones(3, 4)}, "has 3 positions"),
        ({"q": torch.ones(2, 1, 3, 64)}, "q has 3 heads"),
        ({"q": torch.ones(2, 4, 64)}, "q has shape"),
        ({"alibi_slopes": [1.0]}, "alibi_slopes has shape"),
        ({"softcap": -1}, "softcap is -1"),
    ],
)
def test_bad_input_writes_nothing(changes, message):
    (q, k, v), caches = CPU.inputs(2, 1, 1), torch.full((2, 2, 8, 2, 64), math.nan)
    with pytest.raises(ValueError, match=message):
        flash_attn.flash_attn_with_kvcache(
            **{"q": q, "k_cache": caches[0], "v_cache": caches[1], "k": k, "v": v, "cache_seqlens": 3, **changes}
        )
    assert caches.isnan().all()


def test_the_order_of_the_arguments():
    assert " ".join(inspect.signature(flash_attn.flash_attn_with_kvcache).parameters) == (
        "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
        "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse"
    )
