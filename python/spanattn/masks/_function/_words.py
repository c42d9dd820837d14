"""Squares of booleans as the records of a BITS term."""

import torch
from torch import Tensor

from spanattn.masks._bits import WORD
from spanattn.masks._terms import FULL, HIDDEN, SQUARE

RECORD = 2 * SQUARE * SQUARE // WORD
_ROW_WORDS = SQUARE // WORD
# A product with this gathers the lowest bits of eight bytes in the highest byte.
_GATHER = 0x0102040810204080
_UNPACKED = 4096  # squares at a time
_ODD = 0x5851F42D4C957F2D


def packed(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Each square's words, row by row, and FULL, HIDDEN or 0."""
    words = _words(cells)
    return words, torch.where(words.any((1, 2)), torch.where((words == -1).all((1, 2)), FULL, 0), HIDDEN)


def trim(words: Tensor, queries: Tensor, keys: Tensor) -> None:
    """Hides all but so many of each square's queries and keys."""
    token = torch.arange(SQUARE, device=words.device)
    words &= _words(token < keys[:, None, None]) * (token[:, None] < queries[:, None, None])


def distinct(words: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Each square's state if that is negative, or else its place among the different ones; and those."""
    wide = words.flatten(1).view(torch.int64)
    mixed = wide.add(torch.arange(wide.shape[1], device=words.device), alpha=_GATHER) * _ODD
    hashes, order = ((mixed ^ mixed >> 32) * mixed).sum(1).masked_fill_(states < 0, 0).sort()
    # A square is new unless it equals the one before it, so a collision costs only a record.
    ordered, is_kept = wide[order], states[order] == 0
    is_new = is_kept.clone()
    is_new[1:] &= (ordered[1:] != ordered[:-1]).any(1) | ~is_kept[:-1]
    places = torch.empty_like(hashes).scatter_(0, order, is_new.cumsum(0) - 1)
    return torch.where(states < 0, states, places), ordered[is_new].view(torch.int32).view(-1, SQUARE, _ROW_WORDS)


def with_transposes(words: Tensor) -> Tensor:
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=words.device)
    records = words.new_empty(len(words), 2, _ROW_WORDS, SQUARE)
    for first in range(0, len(words), _UNPACKED):
        own, record = words[first : first + _UNPACKED], records[first : first + _UNPACKED]
        cells = (own.view(torch.uint8)[..., None] & bits).bool().flatten(2)
        record[:, 0], record[:, 1] = own.mT, _words(cells.mT).mT
    return records.flatten(1)


def _words(cells: Tensor) -> Tensor:
    """The last axis, 32 booleans to a word."""
    return (cells.contiguous().view(torch.int64) * _GATHER).view(torch.uint8)[..., 7::8].contiguous().view(torch.int32)
