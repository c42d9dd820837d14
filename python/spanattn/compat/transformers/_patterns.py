"""From the functions with which transformers describes a mask, to geometry."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn import masks
from spanattn.compat.transformers._cached_keys import MOST_QUERIES, CachedKeys, cached_keys
from spanattn.compat.transformers._layer_mask import LayerMask
from spanattn.compat.transformers._sight import Sight, can_read
from spanattn.masks import Mask

# These extend their mask only if `isinstance(mask, Tensor)`, which a stand-in cannot notice.
_NEED_A_TENSOR = frozenset({"deepseek_v4"})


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
    local_size: int | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: object = None,
    cache_position: Tensor | None = None,
    **kwargs: Any,
) -> LayerMask | Tensor | None:
    """Eager attention's mask: as geometry for the patterns that we know, and cell by cell for any other."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    if isinstance(attention_mask, LayerMask):
        return attention_mask
    if getattr(config, "model_type", None) in _NEED_A_TENSOR:
        cells = (batch_size, q_length, kv_length, cast(int, q_offset), kv_offset, mask_function, attention_mask)
        return eager_mask(*cells, dtype=dtype, use_vmap=use_vmap, device=device)
    pattern, may_skip = _recognize(mask_function), allow_is_causal_skip or allow_is_bidirectional_skip
    may_be_none = allow_is_bidirectional_skip and pattern is not None and all(field is None for field in pattern)
    if may_be_none and attention_mask is None:
        return None
    if isinstance(q_offset, Tensor) and can_read(q_offset.device):
        q_offset = int(q_offset)
    valid = None
    if attention_mask is not None and attention_mask.ndim != 2:
        pattern = None
    elif attention_mask is not None:
        valid = attention_mask[:batch_size, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        valid = pad(valid, (0, kv_length - valid.shape[1]))  # a static cache is longer than its mask
    device = torch.device(device)
    is_step = 0 < q_length <= MOST_QUERIES and kv_length > q_length and can_read(device)
    # Otherwise the first layer looks, in the same wait as for the positions.
    has_looked = valid is not None and may_skip and (is_step or (may_be_none and can_read(device)))
    if has_looked and valid is not None and valid.all():
        if may_be_none:
            return None
        valid = None
    draw = partial(
        sdpa_mask,
        batch_size,
        q_length=q_length,
        kv_length=kv_length,
        cache_position=cache_position,  # which 4.57 reads in place of `q_length` and `q_offset`
        q_offset=q_offset,  # type: ignore[arg-type]  # its own static caches give it a tensor
        kv_offset=kv_offset,
        mask_function=mask_function,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    layer_mask = partial(LayerMask, torch.Size((batch_size, 1, q_length, kv_length)), dtype, device)
    # More keys than queries and no causal rule: those may be another sequence's keys.
    is_first = q_offset == 0 if q_length == kv_length or allow_is_causal_skip else False
    if not isinstance(is_first, Tensor):
        is_first = True if is_first else False  # noqa: SIM210 (the compiler would keep a symbol through `bool`)

    def cell_by_cell(
        is_first: bool | Tensor, band: Mask | None = None, chunk: int = 0, cached: CachedKeys | None = None
    ) -> LayerMask:
        dense = draw(attention_mask=attention_mask)
        return layer_mask(Sight(band, valid, dense=dense, chunk=chunk, is_first=is_first), None, cached)

    is_chunked = allow_is_causal_skip and local_size and local_size == getattr(config, "attention_chunk_size", None)
    if isinstance(q_offset, Tensor):
        return cell_by_cell(False if is_chunked else is_first)
    # Our diagonal ends at the last key, and a static cache's ends before.
    shift = q_offset - kv_offset - (kv_length - q_length)
    if pattern is None and is_chunked:
        return cell_by_cell(is_first, masks.window(None, 0, shift=shift), local_size or 0)
    if pattern is None:
        return cell_by_cell(is_first)

    cached = None
    if is_step and not is_first and not may_skip:  # a static cache's, which a compiled model must find alike each time
        slots = torch.ones(batch_size, kv_length, dtype=torch.bool, device=device) if valid is None else valid
        return cell_by_cell(False, cached=_as_cached_keys(pattern, slots, kv_length + shift))
    if is_step and not is_first and valid is not None:
        cached = _as_cached_keys(pattern, valid, kv_length + shift)
    starts = None if pattern.sequence_ids is None else pad(pattern.sequence_ids.diff() != 0, (1, 0), value=True)
    is_last = shift == 0 and (pattern.right == 0 or q_length == kv_length)
    sight = Sight(_reach(pattern, shift), valid, starts, is_first=is_first, is_last=is_last, has_pads=has_looked)
    return layer_mask(sight, draw, cached)


def _reach(pattern: _Pattern, shift: int) -> Mask | None:
    left, right, _ = pattern
    if left is not None and left < 0:  # Qwen2-MoE builds a window of no keys, which `window` alone refuses
        return masks.window(0, None, shift=shift - left) & masks.window(None, right, shift=shift)
    return None if left is None and right is None else masks.window(left, right, shift=shift)


def _as_cached_keys(pattern: _Pattern, valid: Tensor, end: int) -> CachedKeys | None:
    """The last query is key `end - 1`."""
    reach = _reach(pattern, 0)
    sees_no_further = end == valid.shape[1] or (pattern.right == 0 and 0 < end < valid.shape[1])
    if pattern.sequence_ids is not None or not (reach is None or sees_no_further):
        return None
    return cached_keys(valid, reach, end)


def _recognize(function: Callable[..., Any]) -> _Pattern | None:
    """Reads the closures that `transformers.masking_utils` composes. None if any of them is unknown."""
    from transformers.masking_utils import causal_mask_function

    if function is causal_mask_function:
        return _Pattern(right=0)
    if getattr(function, "__module__", None) != causal_mask_function.__module__:
        return None
    if function.__name__ == "bidirectional_mask_function":  # 4.57 has none to import
        return _Pattern()
    if torch.compiler.is_compiling():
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
