"""A tile in which each query has keys of its own."""

import torch
from torch import Tensor

from spanattn.masks._raster import Raster, Strip, crop, four_axes, in_band
from spanattn.masks._terms import BAND
from spanattn.portable._tile import KeyPlaces, Tile


class ListedTile(Tile):
    """Its strip has all heads. Its keys are `[batch, key heads, queries, n, size]`, and its cells have `n` columns."""

    def __init__(self, raster: Raster, strip: Strip, key_heads: range, lists: Tensor, dtype: torch.dtype) -> None:
        self.raster, self.strip, self.key_heads, self.dtype = raster, strip, key_heads, dtype
        self.rows = rows = raster.rows(strip)
        key = crop(four_axes(lists), strip.batch, strip.queries).transpose(1, 2).long()
        is_seen = (key >= rows.key_begin) & (key < rows.key_end)
        for term in raster.geometry.program:
            if term.kind == BAND:
                is_seen = is_seen & in_band(term, rows, key)
        self._key, self._unseen = key.clamp(0, raster.extent.keys - 1), ~is_seen
        self.hidden = self._unseen.repeat_interleave(len(strip.heads) // key.shape[1], 1)

    def key_places(self) -> KeyPlaces:
        raster = self.raster
        batch, head = raster.arange(self.strip.batch).view(-1, 1, 1, 1), raster.arange(self.key_heads).view(1, -1, 1, 1)
        sequence = (
            self.rows.sequence if raster.k_offsets is None else self.rows.sequence.clamp(max=len(raster.k_offsets) - 2)
        )
        return KeyPlaces(batch, head, self._key, sequence, self.rows.key_origin)

    def without_unseen(self, of_keys: Tensor) -> Tensor:
        return of_keys.masked_fill(self._unseen[..., None], 0)

    def load_keys(self, tensor: Tensor) -> Tensor:
        places = self.key_places()
        return self.without_unseen(tensor[places.batch, places.key, places.head].to(self.dtype))

    def add_to_keys(self, tensor: Tensor, update: Tensor) -> None:
        places, (_, keys, heads, _) = self.key_places(), tensor.shape
        index = ((places.batch * keys + places.key) * heads + places.head).flatten()
        vectors, added = tensor.flatten(0, 2), self.without_unseen(update).flatten(0, 3)
        if tensor.is_cpu:  # each is the one that adds in a fixed order there
            vectors.index_add_(0, index, added)
        else:
            vectors.index_put_((index,), added, accumulate=True)

    def dot(self, of_queries: Tensor, of_keys: Tensor) -> Tensor:
        return self._ungrouped(self._grouped(of_queries) @ of_keys.mT)

    def sum_over_keys(self, cells: Tensor, of_keys: Tensor) -> Tensor:
        return self._ungrouped(self._grouped(cells) @ of_keys)

    def _grouped(self, tensor: Tensor) -> Tensor:
        """`[batch, key heads, queries, the heads that share one, size]`."""
        return torch.unflatten(tensor, 1, (len(self.key_heads), -1)).transpose(2, 3)

    @staticmethod
    def _ungrouped(tensor: Tensor) -> Tensor:
        return tensor.transpose(2, 3).flatten(1, 2)
