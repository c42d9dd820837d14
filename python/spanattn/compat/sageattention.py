"""SageAttention 2's functions. All of them are `spanattn.attention(precision="8bit")`."""

from typing import Any, Literal

import torch
from torch import Tensor

from spanattn import attention
from spanattn.compat._masks import both, flagged, flash_packing
from spanattn.compat.sdpa import in_order_of, refuse_shards, sdpa_mask
from spanattn.masks import Values, _integers

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

Layout = Literal["HND", "NHD"]
Result = Tensor | tuple[Tensor, Tensor]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: Layout = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    """`"HND"` is `[B, H, S, D]` and `"NHD"` is `[B, S, H, D]`. `lse` is `[B, H, S]` in both."""
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f'tensor_layout is {tensor_layout!r}; it must be "HND" or "NHD"')
    refuse_shards(q, k, v)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have a batch axis and {tensor_layout}")
    given_q = q
    if tensor_layout == "HND":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if is_causal and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"is_causal is set with {q.shape[1]} queries and {k.shape[1]} keys, which SageAttention does not define; "
            'call spanattn.attention with masks.causal() or masks.causal("top_left")'
        )
    mask, scale = sdpa_mask(kwargs.get("attn_mask"), is_causal), _scale(sm_scale, kwargs)
    out, lse = attention(q, k, v, mask, scale=scale, return_lse=True, precision="8bit")
    if tensor_layout == "HND":
        out = in_order_of(given_q, out.transpose(1, 2))
    return (out, lse.mT.contiguous()) if return_lse else out


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """Tensors are `[T, H, D]`."""
    if is_causal and cu_seqlens_q is not cu_seqlens_k:
        cu_seqlens_q, cu_seqlens_k = _integers("cu_seqlens_q", cu_seqlens_q), _integers("cu_seqlens_k", cu_seqlens_k)
        if cu_seqlens_q.shape == cu_seqlens_k.shape:  # or the mask will complain
            differs = cu_seqlens_q.to(cu_seqlens_k.device).diff() != cu_seqlens_k.diff()
            complaint = "is_causal is set, but the queries and keys are not equally many"
            cu_seqlens_k = torch.cat([cu_seqlens_k[:1], flagged(cu_seqlens_k[1:], differs, complaint)])
    mask = both(flash_packing(cu_seqlens_q, cu_seqlens_k, False), sdpa_mask(kwargs.get("attn_mask"), is_causal))
    return attention(q, k, v, mask, scale=_scale(sm_scale, kwargs), precision="8bit")


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: Layout = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: Layout = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


sageattn_qk_int8_pv_fp16_cuda = sageattn_qk_int8_pv_fp8_cuda


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: Layout = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **kwargs)


def _scale(sm_scale: float | None, keywords: dict[str, Any]) -> float | None:
    """Programs put `sageattn` in the place of PyTorch's function, whose keywords upstream drops."""
    if keywords.get("dropout_p"):
        raise NotImplementedError("dropout_p is given, which SageAttention would ignore; call spanattn.attention")
    return keywords.get("scale") if sm_scale is None else sm_scale
