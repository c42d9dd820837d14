"""A tile, and how tensors move into and out of it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._runtime.results import Results
from spanattn.masks._raster import Raster, Strip, crop


class KeyPlaces(NamedTuple):
    """Of a tile's keys. They broadcast to the shape of its loaded keys, without the last axis."""

    batch: Tensor
    head: Tensor
    key: Tensor  # on the token axis
    sequence: Tensor
    origin: Tensor  # the sequence's first key


class Tile:
    """A strip and the runs of keys that it may see, laid side by side.

    Its values have one dtype and are contiguous: `[batch, heads, queries, size]` for queries, `[batch, key heads, keys,
    size]` for keys and `[batch, heads, queries, keys]` for cells.
    """

    def __init__(self, raster: Raster, strip: Strip, key_heads: range, runs: list[range], dtype: torch.dtype) -> None:
        self.raster, self.strip, self.key_heads, self.runs, self.dtype = raster, strip, key_heads, runs, dtype
        self.rows = raster.rows(strip)
        self.keys = sum(map(len, runs))
        self.hidden: Tensor | None = None
        if raster.has_layout or raster.geometry.program:
            self.hidden = ~_side_by_side([raster.visible_in(strip, self.rows, run) for run in runs])

    def key_indices(self) -> Tensor:
        return _side_by_side([self.raster.arange(run) for run in self.runs])

    def key_places(self) -> KeyPlaces:
        raster, key = self.raster, self.key_indices().view(1, 1, -1)
        batch, head = raster.arange(self.strip.batch).view(-1, 1, 1), raster.arange(self.key_heads).view(1, -1, 1)
        if raster.k_offsets is None:
            return KeyPlaces(batch, head, key, batch, torch.zeros_like(batch))
        sequence = torch.searchsorted(raster.k_offsets[1:-1], key + raster.part.keys.start, right=True)
        return KeyPlaces(batch, head, key, sequence, raster.k_offsets[sequence])

    def without_unseen(self, of_keys: Tensor) -> Tensor:
        """With a layout, sums keep NaN in hidden cells out anyway."""
        if self.hidden is None or self.raster.has_layout:
            return of_keys
        return of_keys.masked_fill(self.hidden.flatten(1, 2).all(1)[:, None, :, None], 0)

    def queries_of(self, tensor: Tensor) -> Tensor:
        """A view of the tile's part of `[B, Sq, H, size]`."""
        return crop(tensor.transpose(1, 2), *self.strip)

    def results_of(self, results: Results) -> Results:
        """Views of the tile's part of each, in which a row's single numbers are a last axis of one."""
        return results.map(lambda tensor: self.queries_of(tensor if tensor.dim() == 4 else tensor.unsqueeze(3)))

    def load_queries(self, tensor: Tensor) -> Tensor:
        return self.queries_of(tensor).to(self.dtype, memory_format=torch.contiguous_format, copy=True)

    def load_keys(self, tensor: Tensor) -> Tensor:
        shape = (len(self.strip.batch), len(self.key_heads), self.keys, tensor.shape[3])
        loaded = tensor.new_empty(shape, dtype=self.dtype)
        for whole, part in self._key_pairs(tensor, loaded):
            part.copy_(whole)
        return loaded

    def add_to_keys(self, tensor: Tensor, update: Tensor) -> None:
        for whole, part in self._key_pairs(tensor, update):
            whole.add_(part)

    def cell_pairs(self, tensor: Tensor, cells: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run's view of a tensor that broadcasts to `[B, H, Sq, Sk]`, with its view of the tile's cells."""
        for run, part in zip(self.runs, cells.split([len(run) for run in self.runs], 3), strict=True):
            yield crop(tensor, *self.strip, run), part

    def dot(self, of_queries: Tensor, of_keys: Tensor) -> Tensor:
        """The cells that hold each query's dot product with each key."""
        return (self._grouped(of_queries) @ of_keys.mT).view(*of_queries.shape[:3], self.keys)

    def sum_over_keys(self, cells: Tensor, of_keys: Tensor) -> Tensor:
        return (self._grouped(cells) @ of_keys).view(*cells.shape[:3], of_keys.shape[3])

    def sum_over_queries(self, cells: Tensor, of_queries: Tensor) -> Tensor:
        return self._grouped(cells).mT @ self._grouped(of_queries)

    def _grouped(self, tensor: Tensor) -> Tensor:
        # The heads that share a key head become rows of one product, so keys are never repeated.
        batch, heads, queries, size = tensor.shape
        return tensor.view(batch, len(self.key_heads), heads // len(self.key_heads) * queries, size)

    def _key_pairs(self, tensor: Tensor, of_keys: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for run, part in zip(self.runs, of_keys.split([len(run) for run in self.runs], 2), strict=True):
            yield crop(tensor.transpose(1, 2), self.strip.batch, self.key_heads, run), part


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
