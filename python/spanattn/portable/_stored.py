"""Gathers a tile's keys out of a cache of any format, so that no more of it than a tile is ever widened."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._runtime.key_sources import Pages
from spanattn._runtime.options import Options
from spanattn.portable._tile import KeyPlaces, Tile

_TAIL_BYTES = 128  # FlashMLA's last 64 channels are bfloat16
_ROW_BYTES = 576  # in its layout of 584


class _Slots(NamedTuple):
    """They broadcast together. Without pages, the page is the batch row."""

    page: Tensor
    token: Tensor
    head: Tensor


def load_keys_and_values(
    tile: Tile, k: Tensor, v: Tensor, options: Options, pages: Pages | None
) -> tuple[Tensor, Tensor]:
    if pages is None and k.element_size() > 1 and options.cache_layout == "plain":
        return tile.load_keys(k), tile.load_keys(v)
    places = tile.key_places()
    slots = _Slots(places.batch, places.key, places.head) if pages is None else _paged(places, pages, k)
    if options.cache_layout == "flash_mla":
        keys = _flash_mla_keys(k.view(torch.uint8), slots).to(tile.dtype)
        values = keys[..., : v.shape[3]]
    else:
        keys = _gather(k, options.k_scale, slots, places, tile.dtype)
        values = _gather(v, options.v_scale, slots, places, tile.dtype)
        if options.cache_layout == "split":
            keys = torch.cat([values, keys], -1)
    # A page that a window hides may have been freed.
    return tile.without_unseen(keys), tile.without_unseen(values)


def _paged(places: KeyPlaces, pages: Pages, cache: Tensor) -> _Slots:
    """Slots and pages are clamped into the cache, as the native back ends clamp them."""
    (count, size), capacity, sequence = cache.shape[:2], pages.capacity(cache), places.sequence
    first = 0 if pages.first_slots is None else pages.first_slots[sequence].clamp(0, capacity)
    slot = (places.key - places.origin + first).clamp(0, capacity - 1)
    page = sequence if pages.table is None else pages.table[sequence, slot // size].clamp(0, count - 1)
    return _Slots(page, slot % size, places.head)


def scales_at(scale: Tensor, sequence: Tensor, head: Tensor) -> Tensor:
    table = torch.atleast_2d(scale)
    found: Tensor = table[sequence.clamp(max=table.shape[0] - 1), head.clamp(max=table.shape[1] - 1)]
    return found


def _gather(cache: Tensor, scale: Tensor | None, slots: _Slots, places: KeyPlaces, dtype: torch.dtype) -> Tensor:
    indexable = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    vectors = indexable[tuple(slots)].view(cache.dtype).to(dtype)
    return vectors if scale is None else vectors * scales_at(scale, places.sequence, places.head)[..., None].to(dtype)


def _flash_mla_keys(cache: Tensor, slots: _Slots) -> Tensor:
    """In bfloat16, which is how FlashMLA defines them."""
    page, token = torch.broadcast_tensors(*slots)[:2]
    if cache.shape[3] == 656:
        rows = cache[page, token, 0]
        narrow, scales = rows[..., :512], rows[..., 512:-_TAIL_BYTES].view(torch.float32)
    else:
        size = cache.shape[1]
        of_rows, of_scales = cache.flatten(1).tensor_split([size * _ROW_BYTES], 1)
        rows = of_rows.unflatten(1, (size, -1))[page, token]
        exponents = of_scales.unflatten(1, (size, -1))[page, token, :7]
        narrow = rows[..., :-_TAIL_BYTES]
        scales = (exponents.float() - 127).exp2().masked_fill(exponents == 255, torch.nan)
    groups = narrow.view(torch.float8_e4m3fn).float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
    return torch.cat([groups.flatten(-2).bfloat16(), rows[..., -_TAIL_BYTES:].view(torch.bfloat16)], -1)
