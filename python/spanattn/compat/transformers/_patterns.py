"""From the functions with which transformers describes a mask, to geometry."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn.compat._masks import band
from spanattn.compat.transformers._cached_keys import MOST_QUERIES, CachedKeys, cached_keys, carrying
from spanattn.compat.transformers._layer_mask import LayerMask, valid_keys


class _Pattern(NamedTuple):
    """How far a query sees either way, `None` being unbounded, and the packed sequence of each token."""

    left: int | None = None
    right: int | None = None
    sequence_ids: Tensor | None = None


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    *,
    mask_function: Callable[..., Any],
    attention_mask: LayerMask | Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    **kwargs: Any,
) -> LayerMask | Tensor | None:
    """Geometry for the patterns that we know, and for any other the dense mask that PyTorch's attention would get."""
    from transformers.masking_utils import sdpa_mask

    if isinstance(attention_mask, LayerMask):
        return attention_mask
    pattern, is_compiling = _recognize(mask_function), torch.compiler.is_compiling()
    # A model that forbids skipping may read the tensor itself, unless it only does so because of packing.
    may_skip = allow_is_causal_skip or allow_is_bidirectional_skip
    is_offset_known = not (is_compiling and isinstance(q_offset, Tensor))
    valid = None
    if attention_mask is not None:
        valid = attention_mask[:, kv_offset : kv_offset + kv_length]
        valid = pad(valid, (0, kv_length - valid.shape[1]))  # a static cache is longer than its mask
    is_step = not is_compiling and 0 < q_length <= MOST_QUERIES and kv_length > q_length

    if pattern is None or not is_offset_known or not (may_skip or pattern.sequence_ids is not None):
        kwargs.update(q_offset=q_offset, kv_offset=kv_offset, mask_function=mask_function, allow_is_causal_skip=False)
        dense = sdpa_mask(batch_size, q_length, kv_length, attention_mask=attention_mask, **kwargs)
        if pattern is None or dense is None or not is_step:
            return dense
        # Every step with a static cache comes here, whether or not its model reads the tensor.
        valid = dense.new_ones(batch_size, kv_length) if valid is None else valid
        cached = _as_cached_keys(pattern, valid, int(q_offset) - kv_offset + q_length)
        return dense if cached is None else carrying(dense, cached)

    cells = valid_keys(valid, q_length) if valid is not None and (is_compiling or not valid.all()) else None
    if cells is None and all(field is None for field in pattern):
        return None
    # Our diagonal ends at the last key, and a static cache's ends before.
    shift = (int(q_offset) if isinstance(q_offset, Tensor) else q_offset) - kv_offset - (kv_length - q_length)
    left, right, ids = pattern
    reach = band(None if left is None else left - shift, None if right is None else right + shift)
    cached = _as_cached_keys(pattern, valid, kv_length + shift) if is_step and valid is not None and cells else None
    return LayerMask(reach, cells, None if ids is None else pad(ids.diff() != 0, (1, 0), value=True), cached)


def _as_cached_keys(pattern: _Pattern, valid: Tensor, end: int) -> CachedKeys | None:
    """The last query is key `end - 1`."""
    reach = band(pattern.left, pattern.right)
    sees_no_further = end == valid.shape[1] or (pattern.right == 0 and 0 < end < valid.shape[1])
    if pattern.sequence_ids is not None or not (reach is None or sees_no_further):
        return None
    return cached_keys(valid, reach, end)


def _recognize(function: Callable[..., Any]) -> _Pattern | None:
    """Reads the closures that `transformers.masking_utils` composes. None if any of them is unknown."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if function is causal_mask_function:
        return _Pattern(right=0)
    if function is bidirectional_mask_function:
        return _Pattern()
    if torch.compiler.is_compiling() or getattr(function, "__module__", None) != causal_mask_function.__module__:
        return None
    match function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals:
        case "sliding_window_overlay", {"sliding_window": int(width)}:
            return _Pattern(left=width - 1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(width)}:
            return _Pattern(width, width)
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids}:
            return _Pattern(sequence_ids=ids)
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _recognize(inner)  # inside a packed sequence, positions are as far apart as indices
        case "and_masks", {"mask_functions": parts}:
            return _intersect([_recognize(part) for part in parts])
    return None


def _intersect(parts: list[_Pattern | None]) -> _Pattern | None:
    known = [part for part in parts if part is not None]
    lefts = [part.left for part in known if part.left is not None]
    rights = [part.right for part in known if part.right is not None]
    ids = [part.sequence_ids for part in known if part.sequence_ids is not None]
    if len(known) < len(parts) or len(ids) > 1:
        return None
    return _Pattern(min(lefts, default=None), min(rights, default=None), next(iter(ids), None))
