"""FlashAttention 3's functions. They return `out`, or with `return_attn_probs` `(out, lse)`, heads before tokens.

`num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and the maximum lengths only tune upstream's kernels, and
are not read.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from spanattn import attention
from spanattn._api.arguments import read_options, read_table
from spanattn.compat._kvcache import Cache, Step, attend_cache
from spanattn.compat._masks import NO_WINDOW, Segments, both, chunks, flash_band, flash_packing, gapped
from spanattn.masks import Mask, Values

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

Results = Tensor | tuple[Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Results:
    """q, k and v are `[B, S, H, D]`."""
    _refuse_float8(q_descale, k_descale, v_descale)
    mask = flash_band(causal, window_size)
    if attention_chunk:
        queries, keys = (Segments.of(q, "tokens", [0, tensor.shape[-3]]) for tensor in (q, k))
        mask = both(mask, chunks(queries, keys, k.shape[-3], attention_chunk))
    return _attend(q, k, v, qv, mask, softmax_scale, softcap, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Values | None = None,
    seqused_k: Values | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Results:
    """q, k and v are `[T, H, D]`. `seqused_q` and `seqused_k` shorten each sequence."""
    _refuse_float8(q_descale, k_descale, v_descale)
    mask: Mask | None
    if seqused_q is None and seqused_k is None and not attention_chunk:
        mask = flash_packing(cu_seqlens_q, cu_seqlens_k, causal, window_size)
    else:
        queries = Segments.of(q, "cu_seqlens_q", cu_seqlens_q).ending_at("seqused_q", seqused_q)
        keys = Segments.of(q, "cu_seqlens_k", cu_seqlens_k).ending_at("seqused_k", seqused_k)
        mask = both(gapped(queries, keys), flash_band(causal, window_size))
        if attention_chunk:
            mask = both(mask, chunks(queries, keys, k.shape[-3], attention_chunk))
    return _attend(q, k, v, qv, mask, softmax_scale, softcap, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Values | int | None = None,
    cache_batch_idx: Values | None = None,
    cache_leftpad: Values | None = None,
    page_table: Values | None = None,
    cu_seqlens_q: Values | None = None,
    cu_seqlens_k_new: Values | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Values | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Results:
    """Writes `k` and `v` into the caches at `cache_seqlens`, and attends to the caches. It has no gradients.

    q is `[B, S, H, D]`, or with `cu_seqlens_q` `[T, H, D]`; so are `k` and `v`, with `cu_seqlens_k_new`.
    """
    _refuse_float8(q_descale, k_descale, v_descale)
    if qv is not None:
        _check_qv(qv, q, v_cache)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, read_table("page_table", page_table))
    step = Step(k, v, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, cu_seqlens_q, cu_seqlens_k_new)
    band, widen = flash_band(causal, window_size), None if qv is None else partial(_with_qv, qv)
    with torch.no_grad():
        options = read_options(q, {"scale": softmax_scale, "softcap": softcap})
        out, lse = attend_cache(q, cache, step, band, options, return_softmax_lse, attention_chunk, widen)
    return (out, lse.mT.contiguous()) if return_softmax_lse else out


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    mask: Mask | None,
    scale: float | None,
    softcap: float,
    deterministic: bool,
    return_lse: bool,
) -> Results:
    if qv is not None:
        _check_qv(qv, q, v)
        q, k = _with_qv(qv, q, k, v)
    if not return_lse:
        return attention(q, k, v, mask, scale=scale, softcap=softcap, deterministic=deterministic)
    out, lse = attention(q, k, v, mask, scale=scale, softcap=softcap, deterministic=deterministic, return_lse=True)
    return out, lse.detach().mT.contiguous()


def _check_qv(qv: Tensor, q: Tensor, v: Tensor) -> None:
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(f"qv has shape {list(qv.shape)}; it must be q's with v's head size")


def _with_qv(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """q.k + qv.v is one product of longer heads, whose size also gives upstream's default scale."""
    return torch.cat([q, qv.reshape(*q.shape[:-1], v.shape[-1])], -1), torch.cat([k, v], -1)


def _refuse_float8(q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None) -> None:
    if q_descale is not None or k_descale is not None or v_descale is not None:
        raise NotImplementedError(
            "q_descale, k_descale and v_descale are for float8, which spanattn does not compute in; "
            "multiply q, k and v by them and pass bfloat16"
        )
