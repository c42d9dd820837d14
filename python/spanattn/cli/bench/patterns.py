"""The benchmark's masks, described apart from `spanattn.masks` so that the reference and the peers can read them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spanattn import masks

BLOCK = 128


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int = 128
    value_size: int = 128

    def __str__(self) -> str:
        batch = f"{self.batch} x " if self.batch != 1 else ""
        tokens = f"{self.queries:,}" + (f" by {self.keys:,}" if self.keys != self.queries else "")
        heads = f"{self.heads}" + (f"/{self.kv_heads}" if self.kv_heads != self.heads else "")
        size = f"{self.head_size}" + (f"/{self.value_size}" if self.value_size != self.head_size else "")
        return f"{batch}{tokens} tokens x {heads} head{'s' if self.heads > 1 else ''} x {size}"


@dataclass(frozen=True)
class Packing:
    q_offsets: Tensor
    k_offsets: Tensor
    longest_q: int
    longest_k: int


@dataclass(frozen=True)
class Band:
    """Each query sees one range of the keys of its sequence. Causality is aligned to the bottom right."""

    queries: int
    keys: int
    causal: bool = False
    window: int | None = None  # the most keys that a causal query sees
    packing: Packing | None = None
    cache_lengths: Tensor | None = None  # all equal to `keys`: spanattn reads them as a decoder's would be read

    def mask(self) -> masks.Mask | None:
        band = masks.window(self.window - 1, 0) if self.window else masks.causal() if self.causal else None
        if self.packing:
            layout = masks.packed(self.packing.q_offsets, self.packing.k_offsets)
        elif self.cache_lengths is not None:
            layout = masks.padded(k_lens=self.cache_lengths)
        else:
            return band
        return layout if band is None else layout & band

    def key_range(self, query: Tensor) -> tuple[Tensor, Tensor]:
        if self.packing:
            q_offsets, k_offsets = (t.to(query) for t in (self.packing.q_offsets, self.packing.k_offsets))
            sequence = torch.bucketize(query, q_offsets[1:], right=True)
            begin, end, q_end = k_offsets[sequence], k_offsets[sequence + 1], q_offsets[sequence + 1]
        else:
            begin, end, q_end = (torch.full_like(query, value) for value in (0, self.keys, self.queries))
        if self.causal:
            end = (end - (q_end - 1 - query)).maximum(begin)
        if self.window:
            begin = (end - self.window).maximum(begin)
        return begin, end

    def visible(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        begin, end = self.key_range(query)
        return (begin <= key) & (key < end)

    def cells(self, shape: Shape) -> int:
        begin, end = self.key_range(torch.arange(self.queries))
        return int((end - begin).sum()) * shape.batch * shape.heads


@dataclass(frozen=True)
class Blocks:
    keep: Tensor  # bool [heads or 1, query blocks, key blocks]

    def mask(self) -> masks.Mask:
        return masks.blocks(self.keep if len(self.keep) > 1 else self.keep[0], BLOCK)

    def visible(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return self.keep[head % len(self.keep), query // BLOCK, key // BLOCK]

    def cells(self, shape: Shape) -> int:
        heights, widths = ((n - torch.arange(0, n, BLOCK)).clamp(max=BLOCK) for n in (shape.queries, shape.keys))
        cells = int((self.keep.sum(0).cpu() * torch.outer(heights, widths)).sum())
        return cells * shape.batch * shape.heads // len(self.keep)


@dataclass(frozen=True)
class Additive:
    values: Tensor  # [batch, 1, queries, keys]: zero, or the dtype's lowest value to hide a cell

    def mask(self) -> masks.Mask:
        return masks.dense(self.values)

    def visible(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return self.values[batch, 0, query, key] == 0

    def cells(self, shape: Shape) -> int:
        return int((self.values == 0).sum()) * shape.heads


@dataclass(frozen=True)
class Ragged:
    """Each batch row's queries see its first so many keys."""

    lengths: Tensor

    def mask(self) -> masks.Mask:
        return masks.padded(k_lens=self.lengths)

    def visible(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key < self.lengths[batch]

    def cells(self, shape: Shape) -> int:
        return int(self.lengths.sum()) * shape.queries * shape.heads


@dataclass(frozen=True)
class Listed:
    chosen: Tensor  # [batch, queries, 1, n], without repeats

    def mask(self) -> masks.Mask:
        return masks.indices(self.chosen)

    def visible(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """`key` is the whole axis."""
        lists = self.chosen[batch, query, 0].squeeze(-2).long()
        return lists.new_zeros((*lists.shape[:-1], len(key)), dtype=torch.bool).scatter_(-1, lists, True)

    def cells(self, shape: Shape) -> int:
        return self.chosen.numel() * shape.heads


Pattern = Band | Blocks | Additive | Ragged | Listed
