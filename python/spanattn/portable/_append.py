"""Writes new tokens into a cache, without waiting for the device to say which of them have a place."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._runtime.key_sources import Pages
from spanattn._runtime.new_tokens import NewTokens
from spanattn._runtime.options import lse_dtype
from spanattn.portable._findings import Finding, of_offsets, of_pages, of_slots, outside
from spanattn.portable._stored import scales_at

# Past any slot or position, and safe to add to.
_FAR = 1 << 40
_INT32 = torch.iinfo(torch.int32)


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
        rotated_q.copy_(_rotate(new, new.q, queries).view(new.q.shape))

    capacity, tokens = Pages(new.page_table, None).capacity(new.k_cache), new.k.shape[-3]
    lengths = _bounded(new.lengths)
    first = torch.zeros_like(lengths) if new.first_slots is None else _bounded(new.first_slots)
    # As the library gives them: attention to a token that found no place is then at fault too.
    grown = torch.where(lengths < 0, lengths, lengths + _counts(new, new.k, new.cu_seqlens))
    for finding in _of_offsets(new):
        grown.masked_fill_(finding.is_bad.any(), -1)
    new_lengths.copy_(grown.clamp(_INT32.min, _INT32.max))
    if not (capacity and tokens):
        return

    keys = _locate(new.k, new.cu_seqlens)
    k = _rotate(new, new.k, keys)
    slot = (first + lengths)[keys.sequence] + keys.index
    is_valid = keys.is_valid & ((first >= 0) & (lengths >= 0))[keys.sequence] & (slot < capacity)
    (count, size), slot = new.k_cache.shape[:2], slot.clamp(0, capacity - 1)
    page = keys.sequence if new.page_table is None else new.page_table[keys.sequence, slot // size]
    is_valid &= (page >= 0) & (page < count)
    # A token without a place repeats one that has one; if none has, each writes back what is there.
    source = torch.where(is_valid, torch.arange(len(slot), device=slot.device), is_valid.int().argmax())
    place = (page[source].clamp(0, count - 1), slot[source] % size)
    for cache, values, scale in ((new.k_cache, k, new.k_scale), (new.v_cache, new.v.flatten(0, -3), new.v_scale)):
        if cache.dtype == torch.float8_e4m3fn:
            cache, values = cache.view(torch.uint8), _narrowed(values, scale, keys.sequence)
        cache[place] = torch.where(is_valid.any(), values[source], cache[place])


def _narrowed(values: Tensor, scale: Tensor | None, sequence: Tensor) -> Tensor:
    """The bytes of e4m3. Values that are all zero may have a scale of 0."""
    values = values.float()
    if scale is not None:
        factors = scales_at(scale, sequence[:, None], torch.arange(values.shape[1], device=values.device))
        values = torch.where(values == 0, values, values / factors[..., None].float())
    largest = torch.finfo(torch.float8_e4m3fn).max
    return values.clamp(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8)


def findings_of(new: NewTokens) -> list[Finding]:
    capacity = Pages(new.page_table, None).capacity(new.k_cache)
    lengths, counts = _bounded(new.lengths), _counts(new, new.k, new.cu_seqlens)
    of_room, first = of_slots("k_cache", new.first_slots, lengths + counts, capacity)
    findings = [*_of_offsets(new), outside("lengths", new.lengths, capacity), *of_room]
    if new.page_table is not None and capacity:
        findings.append(of_pages("k_cache", new.k_cache, new.page_table, first + lengths, first + lengths + counts))
    if new.rotary_cos is not None:
        if new.q is not None:
            queries = _counts(new, new.q, new.cu_seqlens_q)
            counts = counts.maximum(queries.clamp(max=1) if new.queries_share_position else queries)
        name, positions = ("lengths", new.lengths) if new.positions is None else ("positions", new.positions)
        is_bad = (counts > 0) & ((positions < 0) | (positions > len(new.rotary_cos) - counts))
        findings.append(Finding("no position", name, is_bad, len(new.rotary_cos), positions, counts))
    return findings


def _of_offsets(new: NewTokens) -> list[Finding]:
    findings = [] if new.cu_seqlens is None else of_offsets("cu_seqlens", new.cu_seqlens, new.k.shape[-3])
    if new.q is not None and new.cu_seqlens_q is not None:
        findings += of_offsets("cu_seqlens_q", new.cu_seqlens_q, new.q.shape[-3])
    return findings


def _counts(new: NewTokens, tensor: Tensor, offsets: Tensor | None) -> Tensor:
    """Each sequence's tokens."""
    if offsets is None:
        return torch.full_like(new.lengths, tensor.shape[-3], dtype=torch.int64)
    return offsets.long().clamp(0, tensor.shape[-3]).diff().clamp(min=0)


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


def _rotate(new: NewTokens, tensor: Tensor, tokens: _Tokens) -> Tensor:
    """As `[batch x tokens, heads, size]`. A token whose position the tables lack turns into NaN."""
    tensor = tensor.flatten(0, -3)
    if new.rotary_cos is None or new.rotary_sin is None:
        return tensor
    rows, pairs = new.rotary_cos.shape
    first = _bounded(new.lengths if new.positions is None else new.positions)[tokens.sequence]
    has_position = ((first >= 0) & (first + tokens.index < rows))[:, None, None]
    position, dtype = (first + tokens.index).clamp(0, max(rows - 1, 0)), lse_dtype(tensor.dtype)
    tables = (new.rotary_cos, new.rotary_sin) if rows else [tensor.new_zeros(1, pairs)] * 2
    cos, sin = (torch.where(has_position, table[position, None].to(dtype), torch.nan) for table in tables)
    turned = tensor.to(dtype, copy=True)
    ends = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if new.interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    x, y = (turned[..., end] for end in ends)
    turned[..., ends[0]], turned[..., ends[1]] = x * cos - y * sin, x * sin + y * cos
    return torch.where(tokens.is_valid[:, None, None], turned.to(tensor.dtype), tensor)
