"""FlashMLA's decoding and sparse functions."""

import math

import pytest
import torch

import reference
from checks import assert_l2_close, assert_lse_close
from paged_cache import Cache
from spanattn.compat import flash_mla
from stored_keys import as_plain, flash_mla_cache, random_lists

SINKS = [math.inf, -math.inf, 0.0, 6.0] * 4


def assert_as_upstream(out, lse, q, keys, sink=None, **plain):
    """Its sink stays out of lse, which is plus infinity without keys."""
    exact, total = reference.attention(q.double(), keys.double(), keys[..., :512].double(), **plain)
    if sink is not None:
        exact = exact * (total - sink).sigmoid().nan_to_num(0)[..., None]
    assert out.dtype == q.dtype
    assert_l2_close(out, exact, q.dtype)
    assert_lse_close(lse, total.masked_fill(total == -math.inf, math.inf))


@pytest.mark.parametrize("causal", [False, True])
def test_dense_decoding_reuses_its_metadata(native, causal):
    metadata, splits = flash_mla.get_mla_metadata(torch.tensor([1]), 32, 1)
    for lengths in ([130, 0, 1], [5, 64, 200]):
        cache, q = Cache(native, lengths, 64, 1, 576), native.randn(3, 2, 16, 576)
        arguments = (cache.table, native.tensor(lengths, torch.int32), 512, metadata, splits)
        out, lse = flash_mla.flash_mla_with_kvcache(q.requires_grad_(), cache.k, *arguments, causal=causal)
        assert lse.is_contiguous()
        visible = cache.visible(2, reference.causal if causal else reference.everything)
        assert_as_upstream(out, lse.mT, q.detach(), cache.keys, visible=visible)


@pytest.mark.parametrize(("token_bytes", "size", "padding"), [(656, 576, 0), (656, 576, 656), (584, 512, 32)])
@pytest.mark.parametrize("has_extra", [False, True])
def test_sparse_decoding(native, token_bytes, size, padding, has_extra):
    (cache, keys), (extra, extra_keys) = (flash_mla_cache(5, n, token_bytes, native.device, padding) for n in (64, 2))
    q, sink = native.randn(3, 2, 16, size, dtype=torch.bfloat16), native.tensor(SINKS)
    lists, lengths = random_lists(6, 1, 128, keys=320).view(3, 2, 128), torch.tensor([128, 70, 0])
    used, keys, more = lists.masked_fill(torch.arange(128) >= lengths[:, None, None], -1), keys.flatten(0, 1), {}
    lists[1, :, 70:] = 10**6
    if has_extra:
        listed = torch.randint(10, (3, 2, 8), dtype=torch.int32)
        more = {"extra_k_cache": extra, "extra_indices_in_kvcache": listed, "extra_topk_length": [5] * 3}
        used, keys = torch.cat([used, listed[..., :5] + 320], 2), torch.cat([keys, extra_keys.flatten(0, 1)])
    out, lse = flash_mla.flash_mla_with_kvcache(
        *(q, cache.view(torch.uint8), None, None, 512, *flash_mla.get_mla_metadata(), 0.05),
        **{"is_fp8_kvcache": True, "indices": lists.to(q.device), "attn_sink": sink, "topk_length": lengths, **more},
    )
    plain = as_plain(used[:, :, None], len(keys), 16)
    assert_as_upstream(out, lse.mT, q, keys.expand(3, -1, -1, -1), sink, scale=0.05, **plain)


@pytest.mark.parametrize("size", [576, 512])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_sparse_prefill(native, size, is_compiled):
    q, kv, _ = native.inputs(None, 5, 200, 16, 1, size, dtype=torch.bfloat16)
    lists, sink = random_lists(5, 1, 256, keys=230, device=native.device), native.tensor(SINKS)
    lengths = native.tensor([256, 256, 1, 100, 256], torch.int32)
    function = flash_mla.flash_mla_sparse_fwd
    if is_compiled:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    out, highest, lse, leading = function(q, kv, lists, 0.07, attn_sink=sink, topk_length=lengths, indexer_topk=30)
    lists = lists.masked_fill(torch.arange(256, device=q.device) >= lengths[:, None, None], -1)
    plain = as_plain(lists, 200, 16)
    assert_as_upstream(out, lse, q, kv, sink, scale=0.07, **plain)
    scores = torch.einsum("ihd,jd->hij", q.double(), kv[:, 0].double()) * 0.07
    assert_lse_close(highest, scores.masked_fill(~plain["visible"][0].to(q.device), -math.inf).amax(2).T)
    assert_lse_close(leading, function(q, kv, lists[..., :30], 0.07)[2].double())


def test_the_packed_forms_of_dense_prefill():
    qkv, offsets = torch.randn(50, 2, 56), [0, 20, 50]
    q, k, v = qkv.split([24, 24, 8], -1)
    expected = reference.attention(q.double(), k.double(), v.double(), reference.packed(offsets, offsets, 50, 50))[0]
    assert_l2_close(flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets, 30, 24)[0], expected, q.dtype)
    out, _ = flash_mla.flash_attn_varlen_kvpacked_func(q, qkv[..., 24:], offsets, offsets, 30, 30, 24)
    assert_l2_close(out, expected, q.dtype)


LISTS = torch.zeros(1, 1, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({}, ValueError, "give block_table and cache_seqlens"),
        ({"indices": LISTS, "causal": True}, ValueError, "causal is True"),
        ({"indices": LISTS, "is_fp8_kvcache": True}, TypeError, "is_fp8_kvcache"),
        ({"indices": LISTS, "extra_indices_in_kvcache": LISTS}, ValueError, "go together"),
        ({"indices": LISTS + 8}, ValueError, "there are 8 keys"),
        ({"indices": LISTS, "attn_sink": torch.zeros(1)}, ValueError, "one for each head"),
    ],
)
def test_what_is_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        flash_mla.flash_mla_with_kvcache(
            torch.zeros(1, 1, 2, 576), torch.zeros(2, 4, 1, 576), None, None, 512, None, **keywords
        )
