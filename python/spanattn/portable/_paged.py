"""Loads a tile's keys out of a paged cache, so that no more of it than a tile is ever gathered."""

import torch
from torch import Tensor

from spanattn._runtime.key_sources import Pages
from spanattn.portable._tile import Tile


class PagedKeys:
    """Where a tile's keys lie. Slots and pages are clamped into the cache, as the native back ends clamp them."""

    def __init__(self, tile: Tile, pages: Pages, cache: Tensor) -> None:
        raster, key = tile.raster, tile.key_indices()[None]
        if raster.k_offsets is None:
            sequence = raster.arange(tile.strip.batch)[:, None]
        else:
            sequence = torch.searchsorted(raster.k_offsets[1:-1], key, right=True)
            key = key - raster.k_offsets[sequence]
        (count, size), capacity = cache.shape[:2], pages.capacity(cache)
        first = 0 if pages.first_slots is None else pages.first_slots[sequence].clamp(0, capacity)
        slot = (key + first).clamp(0, capacity - 1)
        page = sequence if pages.table is None else pages.table[sequence, slot // size].clamp(0, count - 1)
        self._tile, self._page, self._token = tile, page, slot % size

    def load_keys(self, cache: Tensor) -> Tensor:
        heads = self._tile.key_heads
        gathered = cache[:, :, heads.start : heads.stop][self._page, self._token]
        # A page that a window hides may have been freed. With a layout, sums keep NaN in hidden cells out anyway.
        if (hidden := self._tile.hidden) is not None and not self._tile.raster.has_layout:
            gathered.masked_fill_(hidden.flatten(1, 2).all(1)[..., None, None], 0)
        return gathered.transpose(1, 2).to(self._tile.dtype).contiguous()
