"""Nested tensors `[B, H, j, D]` in the jagged layout, as packed sequences."""

from typing import Any

import torch
from torch import Tensor

from spanattn import attention
from spanattn._runtime.options import Precision
from spanattn.compat._masks import both
from spanattn.masks import Mask, _lenient


def attend_jagged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    band: Mask | None,
    dropout_p: float,
    scale: float | None,
    enable_gqa: bool,
    precision: Precision,
) -> Tensor:
    q, k, v = _tokens_first("query", query), _tokens_first("key", key), _tokens_first("value", value)
    if k.shape[1] != v.shape[1]:
        raise ValueError("key and value are jagged in different ways; build both from the same offsets")
    if not enable_gqa and k.shape[2] not in (1, q.shape[2]):
        raise ValueError(f"query has {q.shape[2]} heads and key {k.shape[2]}; fewer key heads need enable_gqa=True")
    mask = both(_lenient.packed(q.offsets(), k.offsets()), band)
    out = attention(q.values(), k.values(), v.values(), mask, scale=scale, dropout_p=dropout_p, precision=precision)
    # With the query's own offsets, the result is jagged in the same way, and can be added to it.
    lengths = {"min_seqlen": q._maybe_min_seqlen, "max_seqlen": q._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(out, q.offsets(), **lengths).transpose(1, 2)


def _tokens_first(name: str, tensor: Any) -> Any:
    if tensor.layout != torch.jagged or tensor.dim() != 4 or tensor._ragged_idx != 2:
        raise ValueError(
            f"{name} is not a nested tensor [batch, heads, j, head size] with layout=torch.jagged; "
            "if one of query, key and value is nested, all three must be that"
        )
    if tensor.lengths() is not None:
        raise NotImplementedError(f"{name} has holes between its sequences; call contiguous() on it as [B, j, H, D]")
    return tensor.transpose(1, 2)
