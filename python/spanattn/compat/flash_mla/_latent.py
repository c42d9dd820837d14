"""FlashMLA's functions on latent keys, whose first channels are the values. They have no gradients."""

import torch
from torch import Tensor

from spanattn import attention, masks, merge
from spanattn._api.arguments import need_tensor, need_tensors, on_device_of, read_inputs
from spanattn._ops.max_scores import attend_with_max_scores
from spanattn._runtime.integers import read_integers
from spanattn._runtime.options import CacheLayout
from spanattn.compat._kvcache import need_one_each
from spanattn.masks import Values, _lenient
from spanattn.masks._terms import SKIPS_EXCESS


class FlashMLASchedMeta:
    """It holds no plan, so it can be reused with any lengths."""


def get_mla_metadata(*arguments: object, **keywords: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


@torch.no_grad()
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Values | None,
    cache_seqlens: Values | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Values | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Values | None = None,
    topk_length: Values | None = None,
    extra_topk_length: Values | None = None,
) -> tuple[Tensor, Tensor]:
    """`out [B, Sq, H, head_dim_v]` and `lse [B, H, Sq]`, which is plus infinity for a row without keys."""
    need_tensor("q", q)
    if q.dim() != 4:
        raise ValueError(f"q has shape {list(q.shape)}; it must be [B, Sq, H, D]")
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None) or (
        extra_k_cache is None and extra_topk_length is not None
    ):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache go together, and extra_topk_length needs both")
    layout: CacheLayout = "flash_mla" if is_fp8_kvcache else "plain"
    k, v = _keys_and_values("k_cache", k_cache, head_dim_v, is_fp8_kvcache)
    if indices is None:
        if block_table is None or cache_seqlens is None or topk_length is not None or extra_k_cache is not None:
            raise ValueError("without indices, give block_table and cache_seqlens, and no topk_length or extra cache")
        mask = _lenient.padded(k_lens=cache_seqlens)
        mask = mask & masks.causal() if causal else mask
        out, lse = attention(
            q, k, v, mask, page_table=block_table, scale=softmax_scale, cache_layout=layout, return_lse=True
        )
    elif causal:
        raise ValueError("causal is True, but indices are places in the cache; leave later keys out of the lists")
    else:
        lists = _leading(q, read_integers("indices", indices, 3, "[B, Sq, n]"), "topk_length", topk_length)
        if extra_k_cache is None or extra_indices_in_kvcache is None:
            out, lse = _attend_slots(q, k, v, lists, softmax_scale, layout, None)
        else:
            extra = _keys_and_values("extra_k_cache", extra_k_cache, head_dim_v, is_fp8_kvcache)
            extra_lists = read_integers("extra_indices_in_kvcache", extra_indices_in_kvcache, 3, "[B, Sq, n]")
            extra_lists = _leading(q, extra_lists, "extra_topk_length", extra_topk_length)
            first = _attend_slots(q, k, v, lists, softmax_scale, layout, torch.float32)
            second = _attend_slots(q, *extra, extra_lists, softmax_scale, layout, torch.float32)
            out, lse = merge([first[0], second[0]], [first[1], second[1]])
    lse = _as_upstream(lse)
    return _with_sink(out, lse, attn_sink).to(q.dtype), lse.mT.contiguous()


@torch.no_grad()
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Values,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Values | None = None,
    indexer_topk: int = 0,
) -> tuple[Tensor, ...]:
    """`out [Sq, H, d_v]`, `max_logits [Sq, H]` and `lse [Sq, H]`; with `indexer_topk`, also the lse of so many entries.

    An index past the last key is unused.
    """
    need_tensors(q=q, kv=kv)
    q, kv, _ = read_inputs(q, kv, kv, None)
    k, v = _keys_and_values("kv", kv, d_v, is_bytes=False)
    lists = _leading(q, read_integers("indices", indices, 3, "[Sq, Hk, n]"), "topk_length", topk_length)
    out, lse, highest = attend_with_max_scores(q, k, v, masks._indices(lists, SKIPS_EXCESS), float(sm_scale))
    lse = _as_upstream(lse)
    results = (_with_sink(out, lse, attn_sink), highest, lse)
    if indexer_topk <= 0:
        return results
    leading = masks._indices(lists[..., :indexer_topk], SKIPS_EXCESS)
    return *results, _as_upstream(attention(q, k, v, leading, scale=sm_scale, return_lse=True)[1])


def _keys_and_values(name: str, cache: Tensor, value_size: int, is_bytes: bool) -> tuple[Tensor, Tensor]:
    need_tensor(name, cache)
    if is_bytes != (cache.element_size() == 1):
        raise TypeError(f"{name} is {cache.dtype}; a cache has one-byte elements if and only if is_fp8_kvcache is set")
    if not 0 <= value_size <= cache.shape[-1]:
        raise ValueError(f"the values have {value_size} channels, but {name} has only {cache.shape[-1]}")
    keys = cache.view(torch.float8_e4m3fn) if is_bytes else cache
    return keys, keys[..., :value_size]


def _leading(q: Tensor, lists: Tensor, name: str, lengths: Values | None) -> Tensor:
    """`lengths` has a number for each of the lists' first axis."""
    if lengths is None:
        return lists
    counts = need_one_each(name, read_integers(name, lengths, 1, "[lists]"), lists.shape[0])
    is_unused = torch.arange(lists.shape[2], device=q.device) >= on_device_of(q, counts)[:, None, None]
    return on_device_of(q, lists).masked_fill(is_unused, -1)


def _attend_slots(
    q: Tensor, k: Tensor, v: Tensor, lists: Tensor, scale: float | None, layout: CacheLayout, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """The lists count through the whole cache, so that is one sequence, with the queries of all batch rows."""
    if lists.shape[:2] != q.shape[:2] or k.dim() != 4:
        raise ValueError(
            f"q has shape {list(q.shape)}, the indices {list(lists.shape)} and their cache {list(k.shape)}; "
            "they must be [B, Sq, H, D], [B, Sq, n] and [pages, page size, Hk, D]"
        )
    table = None
    if k.is_contiguous() and k.shape[3] != 584:  # that layout keeps scales at the end of each page
        k, v = k.flatten(0, 1), k.flatten(0, 1)[..., : v.shape[3]]
    else:
        table = torch.arange(k.shape[0], dtype=torch.int32, device=q.device)[None]
    mask = masks.indices(lists.flatten(0, 1)[:, None])
    out, lse = attention(
        q.flatten(0, 1),
        k,
        v,
        mask,
        page_table=table,
        scale=scale,
        cache_layout=layout,
        out_dtype=dtype,
        return_lse=True,
    )
    return torch.unflatten(out, 0, q.shape[:2]), torch.unflatten(lse, 0, q.shape[:2])


def _as_upstream(lse: Tensor) -> Tensor:
    return lse.nan_to_num(torch.nan, torch.inf, torch.inf)


def _with_sink(out: Tensor, lse: Tensor, sink: Tensor | None) -> Tensor:
    """Upstream's sink stays out of `lse`. A row without keys is zero, whatever its share."""
    if sink is None:
        return out
    need_tensor("attn_sink", sink)
    if sink.shape != lse.shape[-1:]:
        raise ValueError(f"attn_sink has shape {list(sink.shape)}; it must be [{lse.shape[-1]}], one for each head")
    return out.mul_((lse - on_device_of(out, sink)).masked_fill_(lse == torch.inf, 0).sigmoid_()[..., None])
