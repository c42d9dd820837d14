"""What the library's planner says of a mask's work."""

import hashlib
from collections.abc import Sequence
from ctypes import c_double, c_int32, c_uint8, string_at
from itertools import groupby
from typing import NamedTuple

import torch

from spanattn._runtime import abi
from spanattn._runtime.library import check, library
from spanattn.masks import Mask
from spanattn.masks._geometry import Part
from spanattn.masks._native_mask import native_mask, native_part
from spanattn.masks._terms import DENSE

# Cuts are best at multiples of a tile, and next best at multiples of a block of dropout.
_UNITS = (128, 16)
# With fewer units a rank, one unit more or less would be over 4% of its work.
_FEWEST_UNITS = 24


class Seen(NamedTuple):
    """The visible cells of a rectangle, with the queries and keys that have any. All err upwards."""

    cells: float
    queries: Sequence[range]
    keys: Sequence[range]


_NOTHING = Seen(0, (), ())


class Work:
    """A mask over `tokens` queries and keys. It keeps its own copy, which later writes to the caller's do not reach."""

    def __init__(self, tokens: int, mask: Mask | None) -> None:
        mask = Mask(()) if mask is None else mask
        if any(term.kind == DENSE for term in mask._terms):
            raise ValueError("mask holds masks.dense, which grows with the square of the tokens; use spans or blocks")
        self.tokens, self._extent = tokens, mask._extent(tokens, tokens)
        placement = mask._placement_at(self._extent, torch.device("cpu"))
        self._geometry, self.mask = placement.without_call(), Mask(placement.terms)
        self._cells_by_unit: dict[int, list[float]] = {}  # of the whole mask, which each ring size deals anew

    def unit_for(self, shards: int) -> int:
        return next((unit for unit in _UNITS if self.tokens >= _FEWEST_UNITS * unit * shards), 1)

    def seen(self, queries: range, keys: range, unit: int) -> Seen:
        cells, seen_keys = self._count(queries, keys, unit)
        if not (total := sum(cells)):
            return _NOTHING
        seeing = [queries] if all(cells) else _runs(bytes(map(bool, cells)), queries, unit)
        return Seen(total, seeing, _runs(seen_keys, keys, unit))

    def deal(self, shards: int) -> list[list[range]]:
        """Each shard's tokens."""
        everything, unit = range(self.tokens), self.unit_for(shards)
        if (cells := self._cells_by_unit.get(unit)) is None:
            cells = self._cells_by_unit[unit] = self._count(everything, everything, unit)[0]
        owners = (c_int32 * len(cells))()
        check(library.spanattn_deal((c_double * len(cells))(*cells), len(cells), shards, owners))
        stretches: list[list[range]] = [[] for _ in range(shards)]
        start = 0
        for owner, units in groupby(owners[:]):
            stop = start + len(list(units)) * unit
            stretches[owner].append(everything[start:stop])
            start = stop
        return stretches

    def fingerprint(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        for term in self.mask._terms:
            digest.update(
                repr((term.kind, term.numbers, [None if t is None else t.shape for t in term.tensors])).encode()
            )
            for tensor in term.tensors:
                if tensor is not None:
                    values = (tensor if tensor.dtype == torch.bool else tensor.long()).contiguous()
                    digest.update(string_at(values.data_ptr(), values.nbytes))
        return digest.hexdigest()

    def _count(self, queries: range, keys: range, unit: int) -> tuple[list[float], bytes]:
        cells, seen_keys = (c_double * len(queries[::unit]))(), (c_uint8 * len(keys[::unit]))()
        if queries and keys:
            part = native_part(Part(self._extent, queries, keys, range(self._extent.heads)))
            extent = abi.Extent(self._extent.batch, len(queries), len(keys), self._extent.heads)
            native = native_mask(self._geometry)
            check(library.spanattn_count_cells(native, extent, part, unit, cells, seen_keys))
        return cells[:], bytes(seen_keys)


def _runs(flags: bytes, tokens: range, unit: int) -> list[range]:
    """The tokens whose unit has the flag 1, and not 0."""
    runs, stop, flags = [], 0, flags + b"\0"
    while (start := flags.find(1, stop)) >= 0:
        stop = flags.find(0, start)
        runs.append(tokens[start * unit : stop * unit])
    return runs
