"""Cuts a call into tiles of bounded size, and chooses their dtype."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._runtime.options import Options
from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._raster import Raster, Strip
from spanattn.masks._terms import lists_of
from spanattn.portable._listed_tile import ListedTile
from spanattn.portable._reach import key_runs
from spanattn.portable._tile import Tile


class _Limits(NamedTuple):
    queries: int
    elements: int


# On the host a tile should stay in cache; elsewhere it must outlast the launches of its operations.
_HOST_LIMITS = _Limits(queries=128, elements=1 << 21)
_DEVICE_LIMITS = _Limits(queries=512, elements=1 << 25)
# Below this, reading the keys takes longer than the products.
_FEWEST_QUERIES = 64


class Tiling:
    """Iterates over tiles that hold every visible cell once, and each query at most once."""

    def __init__(self, q: Tensor, v: Tensor, geometry: Geometry, options: Options, keys: int | None = None) -> None:
        """`keys` is the length of the key axis, where that is not `v`'s."""
        batch, queries, heads, head_size = q.shape
        key_heads, value_size = v.shape[2:]
        keys = v.shape[1] if keys is None else keys
        self.raster = Raster(geometry, Extent(batch, queries, keys, heads), q.device)
        self.dtype = _working_dtype(q, order_varies=options.deterministic and self.raster.has_layout and not q.is_cpu)
        self._deterministic = options.deterministic
        self._group = heads // max(key_heads, 1)
        self._token_elements = head_size + value_size
        self._limits = _HOST_LIMITS if q.is_cpu else _DEVICE_LIMITS

    def __iter__(self) -> Iterator[Tile]:
        heads, step = range(self.raster.extent.heads), self._limits.queries
        lists = lists_of(self.raster.geometry.program)
        for batch, queries in self._independent_parts():
            if lists is not None:
                yield from self._listed_tiles(Strip(batch, heads, queries), lists)
            elif batch and heads:
                for start in range(0, len(queries), step):
                    yield from self._tiles(Strip(batch, heads, queries[start : start + step]))

    def _independent_parts(self) -> list[tuple[range, range]]:
        """Batch rows and queries. A sequence that is tiled alone gets the same sums wherever it stands."""
        raster = self.raster
        batch, queries = range(raster.extent.batch), range(raster.extent.queries)
        if not self._deterministic:
            return [(batch, queries)]
        if raster.device.type == "cpu" and raster.q_offsets is not None:
            offsets = (raster.q_offsets - raster.part.queries.start).clamp(0, len(queries))
            return [(batch, range(begin, end)) for begin, end in pairwise(offsets.tolist())]
        if raster.device.type == "cpu" and raster.geometry.q_lengths is not None:
            lengths = (raster.geometry.q_lengths - raster.part.queries.start).clamp(min=0)
            return [(batch[b : b + 1], queries[:length]) for b, length in enumerate(lengths.tolist())]
        return [(batch[b : b + 1], queries) for b in batch]

    def _listed_tiles(self, whole: Strip, lists: Tensor) -> Iterator[Tile]:
        if not (whole.heads and whole.queries and lists.shape[-1] and self.raster.extent.keys):
            return
        key_heads = range(len(whole.heads) // self._group)
        of_query = lists.shape[-1] * (len(whole.heads) + len(key_heads) * self._token_elements)
        queries = max(self._limits.elements // (of_query + len(whole.heads) * self._token_elements), 1)
        rows = max(queries // len(whole.queries), 1)
        for row, query in product(range(0, len(whole.batch), rows), range(0, len(whole.queries), queries)):
            strip = Strip(whole.batch[row : row + rows], whole.heads, whole.queries[query : query + queries])
            yield ListedTile(self.raster, strip, key_heads, lists, self.dtype)

    def _tiles(self, strip: Strip) -> Iterator[Tile]:
        runs = key_runs(self.raster, strip)
        if not runs:
            return
        key_heads = range(strip.heads[0] // self._group, strip.heads[-1] // self._group + 1)
        halves = self._halves(strip, len(key_heads), sum(map(len, runs)))
        if not halves:
            yield Tile(self.raster, strip, key_heads, runs, self.dtype)
        for half in halves:
            yield from self._tiles(half)

    def _halves(self, strip: Strip, key_heads: int, keys: int) -> list[Strip]:
        """Nothing if the strip is small enough, or would gain nothing from a cut."""
        batch, heads, queries = strip
        rows = len(heads) * len(queries)
        if len(batch) * (rows * keys + (rows + key_heads * keys) * self._token_elements) <= self._limits.elements:
            return []
        if len(batch) > 1:
            return [strip._replace(batch=half) for half in _cut(batch, len(batch) // 2)]
        if key_heads > 1:
            return [strip._replace(heads=half) for half in _cut(heads, key_heads // 2 * self._group)]
        if rows * keys <= self._limits.elements:
            return []
        if len(heads) > 1 and rows >= 2 * _FEWEST_QUERIES:
            return [strip._replace(heads=half) for half in _cut(heads, len(heads) // 2)]
        if len(queries) >= 2 * _FEWEST_QUERIES:
            return [strip._replace(queries=half) for half in _cut(queries, len(queries) // 2)]
        return []


def _working_dtype(q: Tensor, order_varies: bool) -> torch.dtype:
    """float32, unless only float64 gives the promised result.

    Where sums must not depend on their order, float64 moves the difference far below the results' last bit. It also
    escapes TF32, whose switches are global and so cannot be turned off for one call.
    """
    if q.device.type == "mps":  # has neither float64 nor TF32
        return torch.float32
    return torch.float64 if q.dtype == torch.float64 or order_varies or _products_are_rounded() else torch.float32


def _products_are_rounded() -> bool:
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # how torch answers once `fp32_precision` has lowered it for some back end
        return True


def _cut(indices: range, at: int) -> tuple[range, range]:
    return indices[:at], indices[at:]
