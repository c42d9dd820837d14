"""Several ways of cutting a batch into sequences, as one. PyTorch operations, so that nothing waits for a device.

`tokens` are the lengths of the axes, given where the values have not been validated. A bad value then stays in the
result, for the library to report.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

Pair = Sequence[Tensor]  # for the queries, and for the keys


def shortest(lengths: Sequence[Tensor], tokens: int | None) -> Tensor | None:
    if len(lengths) < 2:
        return lengths[0] if lengths else None
    result = reduce(torch.minimum, lengths)
    for operand in () if tokens is None else lengths:
        result = torch.where(operand > tokens, operand, result)  # type: ignore[operator]
    return result


def common_offsets(
    packings: Sequence[Pair], lengths: Sequence[Tensor | None], from_zero: Sequence[bool], tokens: Sequence[int] | None
) -> list[Tensor]:
    """The sequences that all packings share, cut off at the batch row's lengths."""
    packings = [[offsets.long().contiguous() for offsets in packing] for packing in packings]
    result = list(packings[0]) if len(packings) == 1 else _common_sequences(packings, any(from_zero))
    for side, length in enumerate(lengths):
        if length is not None:
            offsets = result[side] = result[side].minimum(length)
            if tokens is not None:
                offsets[-1:] = torch.where(length > tokens[side], length, offsets[-1:])
    if tokens is None:
        return result
    places = torch.arange(len(result[0]), device=result[0].device)
    for packing, is_strict in zip(packings, from_zero, strict=True):
        is_bad = _is_bad(packing[0], tokens[0], is_strict) | _is_bad(packing[1], tokens[1], is_strict)
        own = places.clamp(max=len(packing[0]) - 1)
        result = [torch.where(is_bad, offsets[own], common) for offsets, common in zip(packing, result, strict=True)]
    return result


def _is_bad(offsets: Tensor, tokens: int, from_zero: bool) -> Tensor:
    return (offsets[0] != 0 if from_zero else offsets[0] < 0) | (offsets[-1] > tokens) | (offsets.diff() < 0).any()


def _common_sequences(packings: Sequence[Pair], from_zero: bool) -> list[Tensor]:
    """Twice as many offsets as the packings have together."""
    first, last = (torch.stack([q[end] for q, _ in packings]) for end in (0, -1))
    cuts = torch.cat([q for q, _ in packings]).clamp(first.max(), last.min()).sort().values

    def keys_of(packing: Pair) -> Pair:
        q, k = packing
        sequence = torch.searchsorted(q[1:], cuts[:-1], right=True)
        return k[sequence], k[(sequence + 1).clamp(max=len(k) - 1)]

    k_begin, k_end = reduce(lambda a, b: (a[0].maximum(b[0]), a[1].minimum(b[1])), map(keys_of, packings))
    # Only the last of several equal cuts has queries; the others must not take its keys.
    k_end = torch.where(cuts[1:] > cuts[:-1], k_end.maximum(k_begin), k_begin)
    # Keys that no query shares fall into the sequences without queries that this puts between the others.
    q, k = (torch.stack(pair, 1).flatten() for pair in ((cuts[:-1], cuts[1:]), (k_begin, k_end)))
    if not from_zero:
        return [q, k]
    # The keys before the first sequence get one without queries, and the queries one without keys.
    return [torch.cat([q.new_zeros(2), q]), torch.cat([k.new_zeros(1), k[:1], k])]
