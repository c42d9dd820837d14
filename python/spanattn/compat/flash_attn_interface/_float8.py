"""Inputs in float8. A cache is read in place. Others are widened to bfloat16, which holds them exactly."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._api.arguments import need_tensor, on_device_of
from spanattn.compat._masks import integers_beside
from spanattn.masks import Values


class Descales(NamedTuple):
    """Each is `[sequences, Hk]`. As upstream, one counts only if its tensor is float8."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def is_float8(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def for_cache(q: Tensor, k_cache: Tensor, descales: Descales, has_qv: bool) -> tuple[Tensor, dict[str, object]]:
    """q in 16 bits, and the keywords that give a cache its scales. That of q joins that of the keys."""
    if not is_float8(k_cache):
        if is_float8(q):
            raise TypeError(f"q is {q.dtype} but the cache is {k_cache.dtype}; a float8 q needs a float8 cache")
        return q, {}
    if has_qv:
        raise NotImplementedError("qv cannot be combined with float8 inputs")
    k_scale = descales.k
    if is_float8(q) and descales.q is not None:
        k_scale = descales.q if k_scale is None else on_device_of(q, descales.q) * on_device_of(q, k_scale)
    return q.bfloat16() if is_float8(q) else q, {"k_scale": k_scale, "v_scale": descales.v}


def widened(
    q: Tensor, k: Tensor, v: Tensor, descales: Descales, cu_seqlens_q: Values | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """q with the descales of q and k, the plain k and v, and what to multiply `out` by."""
    q_factor, k_factor, v_factor = (
        _by_query(f"{name}_descale", descale, q, k.shape[-2], cu_seqlens_q)
        if descale is not None and is_float8(tensor)
        else None
        for name, tensor, descale in zip("qkv", (q, k, v), descales, strict=True)
    )
    dtype = next((tensor.dtype for tensor in (q, k, v) if not is_float8(tensor)), torch.bfloat16)
    for factor in (q_factor, k_factor):
        if factor is not None:
            q = q.float() * factor
    return q.to(dtype), k.to(dtype), v.to(dtype), v_factor


def _by_query(name: str, descale: Tensor, q: Tensor, key_heads: int, cu_seqlens_q: Values | None) -> Tensor:
    """It broadcasts to q."""
    need_tensor(name, descale)
    offsets = None if cu_seqlens_q is None else integers_beside(q, "cu_seqlens_q", cu_seqlens_q).long()
    shape = (len(offsets) - 1 if offsets is not None else q.shape[0] if q.dim() == 4 else 1, key_heads)
    if descale.shape != shape and descale.numel() != 1:
        raise ValueError(f"{name} has shape {list(descale.shape)}; it must be {list(shape)}, by sequence and key head")
    rows = on_device_of(q, descale).float().expand(shape).repeat_interleave(q.shape[-2] // key_heads, 1)[..., None]
    if offsets is None:
        return rows[:, None] if q.dim() == 4 else rows
    sequence = torch.searchsorted(offsets[1:-1].contiguous(), torch.arange(q.shape[-3], device=q.device), right=True)
    return rows[sequence]
