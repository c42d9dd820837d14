"""Sliding tiles. Tokens are ordered tile by tile, so the tiles that a tile sees along the width are one span."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn.masks._terms import SPANS, Term

_MOST_SPANS = 1 << 27


def term_and_order(grid: Sequence[int], window: Sequence[int], tile: Sequence[int]) -> tuple[Term, Tensor]:
    """The last tiles of an axis may be smaller. At an edge the window moves inwards, and so keeps its size."""
    counts = [-(-size // side) for size, side in zip(grid, tile, strict=True)]
    widths = [_tiles_across(*sizes) for sizes in zip(grid, window, tile, strict=True)]
    tokens, tile_count = grid[0] * grid[1] * grid[2], counts[0] * counts[1] * counts[2]
    if tokens >= 1 << 31 or tile_count * widths[0] * widths[1] > _MOST_SPANS:
        raise ValueError(f"grid is {tuple(grid)} and tile {tuple(tile)}; that makes too many tokens or too many tiles")

    def along(axis: int, count: int) -> Tensor:
        return torch.arange(count, device="cpu").view(-1, *[1] * (2 - axis))

    def number(frame: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (frame * counts[1] + row) * counts[2] + column

    tile_of, order = number(*[along(axis, grid[axis]) // tile[axis] for axis in range(3)]).flatten().sort(stable=True)
    starts = torch.searchsorted(tile_of, torch.arange(tile_count + 1, device="cpu")).int()
    corner = number(*[(along(a, counts[a]) - widths[a] // 2).clamp(0, counts[a] - widths[a]) for a in range(3)])
    runs = corner.view(-1, 1) + number(*[along(axis, size) for axis, size in enumerate((*widths[:2], 1))]).flatten()
    q_ranges = torch.stack([starts[:-1], starts[1:]], -1).repeat_interleave(runs.shape[1], 0)
    k_ranges = torch.stack([starts[runs], starts[runs + widths[2]]], -1).flatten(0, 1)
    return Term(SPANS, (0, 0, tokens), (q_ranges, k_ranges, None)), order


def _tiles_across(size: int, window: int, tile: int) -> int:
    if window < size and window % tile:
        raise ValueError(f"window has {window} tokens where tile has {tile}; it must be whole tiles, or the whole axis")
    return -(-min(window, size) // tile)
