"""Device code: moving tiles to and from memory."""

from typing import Any

import triton.language as tl

from spanattn.triton._jobs import Job, clamp
from spanattn.triton._launch import jit
from spanattn.triton._records import Inputs, Numbers, Paging, Vectors


@jit
def numbers_at(numbers: Numbers, job: Job, head: tl.tensor) -> Any:
    return numbers.data + job.batch * numbers.batch + head * numbers.head + job.tokens * numbers.token


@jit
def tile_at(
    vectors: Vectors, batch: tl.tensor, head: tl.tensor, start: tl.tensor, tokens: tl.constexpr, width: tl.constexpr
) -> Any:
    corner = vectors.data + batch * vectors.batch + head * vectors.head + start.to(tl.int64) * vectors.token
    return corner + (tl.arange(0, tokens)[:, None] * vectors.token + tl.arange(0, width)[None, :] * vectors.channel)


@jit
def load_tile(pointers: tl.tensor, rows: tl.tensor, size: tl.constexpr) -> Any:
    """Zeros outside `rows`, which is None for all, and past `size` channels."""
    channels = tl.arange(0, pointers.shape[1])[None, :] < size
    if rows is not None:
        tile = tl.load(pointers, mask=rows[:, None] & channels, other=0)
    elif size < pointers.shape[1]:
        tile = tl.load(pointers, mask=channels, other=0)
    else:
        tile = tl.load(pointers)
    return tile


@jit
def load_own(
    vectors: Vectors, job: Job, head: tl.tensor, rows: tl.tensor, size: tl.constexpr, width: tl.constexpr
) -> Any:
    return load_tile(tile_at(vectors, job.batch, head, job.start, rows.shape[0], width), rows, size)


@jit
def store_own(
    vectors: Vectors, job: Job, head: tl.tensor, rows: tl.tensor, tile: tl.tensor, size: tl.constexpr
) -> None:
    pointers = tile_at(vectors, job.batch, head, job.start, tile.shape[0], tile.shape[1])
    channels = tl.arange(0, tile.shape[1])[None, :] < size
    tl.store(pointers, tile.to(vectors.data.dtype.element_ty), mask=rows[:, None] & channels)


@jit
def _slots(paging: Paging, job: Job, start: tl.tensor, config: tl.constexpr) -> Any:
    """The page of each key of a tile, and its place there. Bad values are clamped into the cache."""
    slot = start - job.other_origin + tl.arange(0, config.other)
    if paging.first_slots is not None:
        slot += clamp(tl.load(paging.first_slots.data + job.sequence * paging.first_slots.sequence), 0, paging.capacity)
    slot = clamp(slot, 0, paging.capacity - 1).to(tl.int32)
    page_size = paging.page_size.to(tl.int32)
    if paging.table is not None:
        row = paging.table.data + job.sequence * paging.table.sequence
        page = clamp(tl.load(row + slot // page_size * paging.table.column), 0, paging.pages - 1)
    else:
        page = tl.zeros_like(slot) + job.sequence
    return page.to(tl.int64), (slot % page_size).to(tl.int64)


@jit
def _in_pages(cache: Vectors, page: tl.tensor, token: tl.tensor, head: tl.tensor, width: tl.constexpr) -> Any:
    rows = cache.data + head * cache.head + page * cache.batch + token * cache.token
    return rows[:, None] + tl.arange(0, width)[None, :] * cache.channel


@jit
def load_keys_and_values(
    inputs: Inputs, job: Job, head: tl.tensor, start: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> Any:
    """For a query head."""
    key_head = head // inputs.heads.group
    if not config.is_paged:  # Triton cannot compare a record that holds None with None
        k = tile_at(inputs.k, job.batch, key_head, start, config.other, config.head_width)
        v = tile_at(inputs.v, job.batch, key_head, start, config.other, config.value_width)
    else:
        page, token = _slots(inputs.paging, job, start, config)
        k = _in_pages(inputs.k, page, token, key_head, config.head_width)
        v = _in_pages(inputs.v, page, token, key_head, config.value_width)
    return load_tile(k, rows, config.head_size), load_tile(v, rows, config.value_size)
