"""FlashAttention 2's functions. Each spells out its options, because callers inspect the signatures.

They return `out`, or with `return_attn_probs` also `lse` and an empty `S_dmask`. No maximum length is read.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn._api.arguments import PerHead, read_call, read_options, read_table
from spanattn._ops.attention import attend
from spanattn._runtime.modes import is_recorded
from spanattn.compat._kvcache import Cache, Step, attend_cache
from spanattn.compat._masks import NO_WINDOW, both, flash_band
from spanattn.compat.flash_attn._layouts import flash_lse, gathered_keys, paged_keys, unpack
from spanattn.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    flash_keywords,
)
from spanattn.masks import Mask, Values, _lenient

_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward

Results = Tensor | tuple[Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """q, k and v are `[B, S, H, D]`; `lse` is `[B, H, S]`."""
    mask = flash_band(causal, window_size)
    return _attend(q, k, v, mask, dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """`qkv` is `[B, S, 3, H, D]`."""
    q, k, v = unpack("qkv", qkv, 3)
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """`kv` is `[B, Sk, 2, Hk, D]`."""
    k, v = unpack("kv", kv, 2)
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Values | None = None,
) -> Results:
    """q, k and v are `[T, H, D]`; `lse` is `[H, T]`. With `block_table`, k and v are `[pages, page size, Hk, D]`."""
    table = None
    if block_table is None:
        packing = _lenient.packed(cu_seqlens_q, cu_seqlens_k)
    elif is_recorded(q, k, v):
        k, v, packing, alibi_slopes = gathered_keys(q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes, block_table)
    else:
        packing, (table, _) = paged_keys(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table)
    mask = both(packing, flash_band(causal, window_size))
    return _attend(
        q, k, v, mask, dropout_p, softmax_scale, softcap, alibi_slopes, deterministic, return_attn_probs, table
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Values,
    max_seqlen: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """`qkv` is `[T, 3, H, D]`."""
    q, k, v = unpack("qkv", qkv, 3)
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Results:
    """`kv` is `[Tk, 2, Hk, D]`."""
    k, v = unpack("kv", kv, 2)
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Values | int | None = None,
    cache_batch_idx: Values | None = None,
    cache_leftpad: Values | None = None,
    block_table: Values | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: PerHead | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to the caches. It has no gradients.

    The caches are `[B, slots, Hk, D]`, or with `block_table` `[pages, page size, Hk, D]`. `lse` is `[B, H, S]`.
    """
    cache = Cache(
        k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, read_table("block_table", block_table)
    )
    step = Step(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    with torch.no_grad():
        options = read_options(q, {"scale": softmax_scale, "softcap": softcap, "alibi_slopes": alibi_slopes})
        out, lse = attend_cache(q, cache, step, flash_band(causal, window_size), options, return_softmax_lse)
    return (out, flash_lse(lse)) if return_softmax_lse else out


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    dropout_p: float,
    scale: float | None,
    softcap: float,
    alibi_slopes: PerHead | None,
    deterministic: bool,
    return_lse: bool,
    page_table: Tensor | None = None,
) -> Results:
    keywords = flash_keywords(scale, softcap, alibi_slopes, dropout_p, deterministic)
    out, lse = attend(read_call(q, k, v, mask, page_table, None, keywords), return_lse)
    return (out, flash_lse(lse), out.new_empty(0)) if return_lse else out
