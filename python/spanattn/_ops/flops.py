"""What `FlopCounterMode` counts for the operators.

As for PyTorch's attention, that is the products of every query with every key of its sequence, whatever is masked.
A query that lists its keys counts the length of its list.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from spanattn._runtime.key_sources import CONTIGUOUS, KeySource, Pages
from spanattn.masks._geometry import Geometry
from spanattn.masks._terms import LAYOUTS, decode, lists_of, map_tensors


def _cells(q: Tensor, k: Tensor, source: KeySource, code: Sequence[int], tensors: Sequence[Tensor]) -> int:
    """Of all heads. Where the offsets have no values, as in a compiler, the whole axes count."""
    terms = decode(code, tensors)
    if (lists := lists_of(terms)) is not None:
        return q.shape[:-1].numel() * lists.shape[-1]
    layouts = [term for term in terms if term.kind in LAYOUTS]
    batch, queries, keys, heads = source.extent(q, k, layouts)
    given = [tensor for term in layouts for tensor in term.tensors if tensor is not None]
    if all(type(tensor) is Tensor and not tensor.is_meta for tensor in given):
        q_offsets, k_offsets, _, k_lengths = Geometry.of(map_tensors(layouts, lambda _, t: t.cpu().long()))[:4]
        if q_offsets is not None and k_offsets is not None:
            return heads * int((q_offsets.diff() * k_offsets.diff()).sum())
        if k_lengths is not None and isinstance(source, Pages):  # a cache's spare room is no part of the input
            return heads * queries * int(k_lengths.sum())
    return heads * batch * queries * keys


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: object) -> int:
    return 2 * _cells(q, k, CONTIGUOUS, *rest[:2]) * (q.shape[-1] + v.shape[-1])


def _paged(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: object) -> int:
    return 2 * _cells(q, k, Pages(*rest[:2]), *rest[2:4]) * (q.shape[-1] + v.shape[-1])


def _backward(*arguments: Any, **_: object) -> int:
    """The scores again, dq and dk have q's head size, and dP and dv have v's."""
    q, k, v, code, tensors = arguments[6:11]
    flops: int = 2 * _cells(q, k, CONTIGUOUS, code, tensors) * (3 * q.shape[-1] + 2 * v.shape[-1])
    return flops


def register_flop_formulas() -> None:
    operators = torch.ops.spanattn
    register_flop_formula([operators.attention, operators.recorded_attention], get_raw=True)(_forward)
    register_flop_formula(operators.paged_attention, get_raw=True)(_paged)
    register_flop_formula(operators.attention_backward, get_raw=True)(_backward)
