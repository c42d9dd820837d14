"""FlashMLA's dense prefill functions."""

from collections.abc import Sequence

from torch import Tensor

from spanattn._api.arguments import need_tensor, read_call
from spanattn._ops.attention import attend
from spanattn.compat._masks import NO_WINDOW, flash_packing
from spanattn.masks import Values


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Values,
    cu_seqlens_kv: Values,
    max_seqlen_qo: int | None,
    max_seqlen_kv: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    window_size: Sequence[int] = NO_WINDOW,
) -> tuple[Tensor, Tensor]:
    """`out [T, H, Dv]`, and `lse [T, H]` with strides `(1, T)`. The offsets alone say where the sequences lie."""
    mask = flash_packing(cu_seqlens_qo, cu_seqlens_kv, causal, window_size)
    keywords: dict[str, object] = {"scale": softmax_scale, "dropout_p": dropout_p, "deterministic": deterministic}
    out, lse = attend(read_call(q, k, v, mask, None, None, keywords), need_lse=True, lse_by_head=True)
    if lse.requires_grad:
        lse = lse.detach()
    return out, lse if lse.stride() == (1, len(lse)) else lse.mT.contiguous().mT


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Values,
    max_seqlen: int | None,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each head of `qkv` is its query, its key and its value."""
    need_tensor("qkv", qkv)
    q, kv = qkv.tensor_split([head_dim_qk], -1)
    return flash_attn_varlen_kvpacked_func(
        q, kv, cu_seqlens, cu_seqlens, None, None, head_dim_qk, dropout_p, softmax_scale, causal, deterministic
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Values,
    cu_seqlens_kv: Values,
    max_seqlen_qo: int | None,
    max_seqlen_kv: int | None,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    need_tensor("kv", kv)
    k, v = kv.tensor_split([head_dim_qk], -1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_qo, cu_seqlens_kv, None, None, dropout_p, softmax_scale, causal, deterministic
    )
