"""FlashAttention 3's functions. They return `out`, or with `return_attn_probs` `(out, lse)`, heads before tokens.

`num_splits`, `pack_gqa`, `sm_margin` and the maximum lengths only tune upstream's kernels, and are not read.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn import attention, masks
from spanattn.compat._masks import NO_WINDOW, Slots, both, flash_band, flash_packing, gapped
from spanattn.masks import Mask, Values

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]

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
        queries, keys = (Slots.of(q, "tokens", [0, tensor.shape[-3]]) for tensor in (q, k))
        mask = both(mask, _chunks(queries, keys, k.shape[-3], attention_chunk))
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
        queries = Slots.of(q, "cu_seqlens_q", cu_seqlens_q).ending_at("seqused_q", seqused_q)
        keys = Slots.of(q, "cu_seqlens_k", cu_seqlens_k).ending_at("seqused_k", seqused_k)
        mask = both(gapped(queries, keys), flash_band(causal, window_size))
        if attention_chunk:
            mask = both(mask, _chunks(queries, keys, k.shape[-3], attention_chunk))
    return _attend(q, k, v, qv, mask, softmax_scale, softcap, deterministic, return_attn_probs)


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
        if qv.shape != (*q.shape[:-1], v.shape[-1]):
            raise ValueError(f"qv has shape {list(qv.shape)}; it must be q's with v's head size")
        # q.k + qv.v is one product of longer heads, whose size also gives upstream's default scale.
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    if not return_lse:
        return attention(q, k, v, mask, scale=scale, softcap=softcap, deterministic=deterministic)
    out, lse = attention(q, k, v, mask, scale=scale, softcap=softcap, deterministic=deterministic, return_lse=True)
    return out, lse.detach().mT.contiguous()


def _chunks(queries: Slots, keys: Slots, key_tokens: int, size: int) -> Mask:
    """A span for each `size` keys of each sequence. Their number is bounded by the shapes; the spare ones are empty."""
    if size < 0:
        raise ValueError(f"attention_chunk is {size}; it must be positive, or 0 for none")
    counts = (keys.end - keys.begin + size - 1) // size
    totals = counts.cumsum(0)
    chunk = torch.arange(min(key_tokens, key_tokens // size + len(counts)) if len(counts) else 0, device=counts.device)
    sequence = torch.searchsorted(totals, chunk, right=True).clamp(max=len(counts) - 1)
    index = chunk - (totals - counts)[sequence]
    q_begin, q_end, k_begin, k_end = (bound[sequence, None] for bound in (*queries[1:], *keys[1:]))
    k_ranges = (k_begin + torch.stack([index, index + 1], 1) * size).minimum(k_end)
    return masks.spans((k_ranges - k_end + q_end).maximum(q_begin), k_ranges)


def _refuse_float8(q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None) -> None:
    if q_descale is not None or k_descale is not None or v_descale is not None:
        raise NotImplementedError(
            "q_descale, k_descale and v_descale are for float8, which spanattn does not compute in; "
            "multiply q, k and v by them and pass bfloat16"
        )
