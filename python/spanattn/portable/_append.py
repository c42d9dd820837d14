"""Writes new tokens into a cache, without waiting for the device to say which of them have a place."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._options import lse_dtype
from spanattn._pages import NewTokens, Pages

# Past any slot or position, and safe to add to.
_FAR = 1 << 40


class _Tokens(NamedTuple):
    """Each is `[batch x tokens]`."""

    sequence: Tensor
    index: Tensor  # type: ignore[assignment]  # inside the sequence
    is_valid: Tensor


def append(new: NewTokens, new_lengths: Tensor, rotated_q: Tensor | None) -> None:
    if not len(new.lengths):
        if new.q is not None and rotated_q is not None:
            rotated_q.copy_(new.q)
        return
    if new.q is not None and rotated_q is not None:
        queries = _locate(new.q, new.cu_seqlens_q)
        if new.queries_share_position:
            queries = queries._replace(index=torch.zeros_like(queries.index))
        rotated_q.copy_(_rotate(new, new.q, queries)[0].view(new.q.shape))

    capacity, tokens = Pages(new.page_table, None).capacity(new.k_cache), new.k.shape[-3]
    lengths = _bounded(new.lengths)
    first = torch.zeros_like(lengths) if new.first_slots is None else _bounded(new.first_slots)
    counts = tokens if new.cu_seqlens is None else new.cu_seqlens.clamp(0, tokens).diff().clamp(min=0)
    new_lengths.copy_((lengths.clamp(min=0) + counts).minimum(capacity - first.clamp(0, capacity)))
    if not (capacity and tokens):
        return

    keys = _locate(new.k, new.cu_seqlens)
    k, is_valid = _rotate(new, new.k, keys)
    slot = (first + lengths)[keys.sequence] + keys.index
    is_valid = is_valid & ((first >= 0) & (lengths >= 0))[keys.sequence] & (slot < capacity)
    (count, size), slot = new.k_cache.shape[:2], slot.clamp(0, capacity - 1)
    page = keys.sequence if new.page_table is None else new.page_table[keys.sequence, slot // size]
    is_valid &= (page >= 0) & (page < count)
    # A token without a place repeats one that has one; if none has, each writes back what is there.
    source = torch.where(is_valid, torch.arange(len(slot), device=slot.device), is_valid.int().argmax())
    place = (page[source].clamp(0, count - 1), slot[source] % size)
    for cache, values in ((new.k_cache, k), (new.v_cache, new.v.flatten(0, -3))):
        cache[place] = torch.where(is_valid.any(), values[source], cache[place])


def _bounded(integers: Tensor) -> Tensor:
    return integers.long().clamp(-_FAR, _FAR)


def _locate(tensor: Tensor, offsets: Tensor | None) -> _Tokens:
    tokens = tensor.shape[-3]
    token = torch.arange(tensor.shape[:-2].numel(), device=tensor.device)
    if offsets is None:
        return _Tokens(token // max(tokens, 1), token % max(tokens, 1), token >= 0)
    offsets = offsets.long().clamp(0, tokens)
    sequence = torch.searchsorted(offsets[1:-1], token, right=True)
    index = token - offsets[sequence]
    return _Tokens(sequence, index, (index >= 0) & (token < offsets[sequence + 1]))


def _rotate(new: NewTokens, tensor: Tensor, tokens: _Tokens) -> tuple[Tensor, Tensor]:
    """As `[batch x tokens, heads, size]`, and which tokens have a position. The others stay as they are."""
    tensor = tensor.flatten(0, -3)
    if new.rotary_cos is None or new.rotary_sin is None:
        return tensor, tokens.is_valid
    rows, pairs = new.rotary_cos.shape
    first = _bounded(new.lengths if new.positions is None else new.positions)[tokens.sequence]
    is_valid = tokens.is_valid & (first >= 0) & (first + tokens.index < rows)
    if not rows:
        return tensor, is_valid
    position, dtype = (first + tokens.index).clamp(0, rows - 1), lse_dtype(tensor.dtype)
    cos, sin = (table[position, None].to(dtype) for table in (new.rotary_cos, new.rotary_sin))
    turned = tensor.to(dtype, copy=True)
    ends = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if new.interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    x, y = (turned[..., end] for end in ends)
    turned[..., ends[0]], turned[..., ends[1]] = x * cos - y * sin, x * sin + y * cos
    return torch.where(is_valid[:, None, None], turned.to(tensor.dtype), tensor), is_valid
