"""FlashAttention 2's functions. Each spells out its options, because callers inspect the signatures.

They return `out`, or with `return_attn_probs` also `lse` and an empty `S_dmask`. No maximum length is read.
"""

from collections.abc import Sequence

from torch import Tensor

from spanattn import attention
from spanattn._arguments import PerHead
from spanattn.compat._masks import NO_WINDOW, flash_band
from spanattn.compat.flash_attn._layouts import flash_lse, unpack, varlen_keys
from spanattn.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)
from spanattn.masks import Mask, Values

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
    k, v, mask, slopes = varlen_keys(
        q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window_size, alibi_slopes, block_table
    )
    return _attend(q, k, v, mask, dropout_p, softmax_scale, softcap, slopes, deterministic, return_attn_probs)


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
) -> Results:
    options = {"scale": scale, "softcap": softcap, "alibi_slopes": alibi_slopes, "dropout_p": dropout_p}
    if not return_lse:
        return attention(q, k, v, mask, return_lse=False, deterministic=deterministic, **options)
    out, lse = attention(q, k, v, mask, return_lse=True, deterministic=deterministic, **options)
    return out, flash_lse(lse), out.new_empty(0)
