"""FlashAttention 3's public functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn import merge
from spanattn._api.arguments import need_tensor, need_tensors, read_call, read_options, read_per_head, read_table
from spanattn._ops.attention import attend
from spanattn._runtime.records import replaced
from spanattn.compat._kvcache import Cache, Step, attend_cache
from spanattn.compat._masks import NO_WINDOW, flash_band
from spanattn.compat._qv import check_qv, joined
from spanattn.compat.flash_attn._layouts import unpack
from spanattn.compat.flash_attn._passes import flash_keywords
from spanattn.compat.flash_attn_interface._float8 import Descales, for_cache, is_float8, widened
from spanattn.compat.flash_attn_interface._sequences import Sequences
from spanattn.masks import Mask, Values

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
    mask = Sequences().mask(q, k, causal, window_size, attention_chunk)
    keywords = flash_keywords(softmax_scale, softcap, None, 0.0, deterministic)
    descales = Descales(q_descale, k_descale, v_descale)
    return attend_as_upstream(q, k, v, qv, mask, descales, None, keywords, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Results:
    """qkv is `[B, S, 3, H, D]`, or `[B, S, H + 2 * Hk, D]` with `num_heads_q`."""
    need_tensor("qkv", qkv)
    if qkv.dim() != 4:
        q, k, v = unpack("qkv", qkv, 3)
    elif num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(
            f"qkv has shape {list(qkv.shape)} and num_heads_q is {num_heads_q}; "
            "with four axes, its heads must be num_heads_q of q and then equally many of k and v"
        )
    else:
        q, k, v = qkv.tensor_split([num_heads_q, (qkv.shape[2] + num_heads_q) // 2], 2)
    return flash_attn_func(
        *(q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap),
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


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
    mask = Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k).mask(q, k, causal, window_size, attention_chunk)
    keywords = flash_keywords(softmax_scale, softcap, None, 0.0, deterministic)
    descales = Descales(q_descale, k_descale, v_descale)
    return attend_as_upstream(q, k, v, qv, mask, descales, cu_seqlens_q, keywords, return_attn_probs)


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
    need_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    q, scales = for_cache(q, k_cache, Descales(q_descale, k_descale, v_descale), qv is not None)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, read_table("page_table", page_table))
    step = Step(k, v, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, cu_seqlens_q, cu_seqlens_k_new)
    if k is not None and v is not None and is_float8(k) and is_float8(k_cache):  # they are stored as they are
        step = replaced(step, k=k.to(q.dtype), v=v.to(q.dtype))
    elif scales:
        step = replaced(
            step, k_scale=read_per_head("k_descale", k_descale, q), v_scale=read_per_head("v_descale", v_descale, q)
        )
    with torch.no_grad():
        options = read_options(q, {"scale": softmax_scale, "softcap": softcap, **scales})
        band = flash_band(causal, window_size)
        out, lse = attend_cache(q, cache, step, band, options, return_softmax_lse, attention_chunk, qv)
    return (out, lse.mT.contiguous()) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges `[splits, B, S, H, D]` and `[splits, B, S, H]` along their first axis. `lse` is a view of `[B, H, S]`."""
    merged, lse = merge(out_partial, lse_partial)
    dtype = out_dtype or (merged if out is None else out).dtype
    return copied_to(out, merged.to(dtype)), lse.mT.contiguous().mT


def get_scheduler_metadata(*arguments: object, **keywords: object) -> Tensor:
    """An empty placeholder. Each call finds its own schedule, so none can be stale."""
    devices = [value.device for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
    return torch.empty(0, dtype=torch.int32, device=devices[0] if devices else "cpu")


def attend_as_upstream(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    mask: Mask | None,
    descales: Descales,
    cu_seqlens_q: Values | None,
    keywords: dict[str, object],
    return_lse: bool,
) -> Results:
    out_factor = None
    if is_float8(q) or is_float8(k) or is_float8(v):
        if qv is not None:
            raise NotImplementedError("qv cannot be combined with float8 inputs")
        q, k, v, out_factor = widened(q, k, v, descales, cu_seqlens_q)
    if qv is not None:
        check_qv(qv, q, v)
        keys = joined(q, k, v, is_cache=False)
        q, k = keys.queries(q, qv), keys.k
    if out_factor is not None:  # so that the result is rounded once
        keywords = {**keywords, "out_dtype": torch.float32}
    out, lse = attend(read_call(q, k, v, mask, None, None, keywords), return_lse)
    if out_factor is not None:
        out = (out * out_factor).to(q.dtype)
    return (out, lse.detach().mT.contiguous()) if return_lse else out


def copied_to(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    need_tensor("out", out)
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"out is {out.dtype} {list(out.shape)} on {out.device}; "
            f"it must be {result.dtype} {list(result.shape)} on {result.device}"
        )
    return out.copy_(result.detach())
