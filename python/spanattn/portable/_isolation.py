"""Keeps NaN and infinity in padding, or in one sequence, out of the others that share its tile.

A hidden cell's weight is zero, but zero times NaN is NaN.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from spanattn.portable._tile import Tile


def zero_hidden(tile: Tile, cells: Tensor) -> Tensor:
    """Restores, in place, the zeros that a NaN of their row or column may have overwritten."""
    if tile.hidden is not None and tile.raster.has_layout:
        cells.masked_fill_(tile.hidden, 0)
    return cells


def finite_part(tile: Tile, values: Tensor) -> Tensor:
    """For q and k, whose NaN reaches its own sequence through the scores."""
    return values.nan_to_num(0, 0, 0) if _may_leak(tile, values) else values


def sum_visible(tile: Tile, summed: Callable[[Tensor, Tensor], Tensor], weights: Tensor, values: Tensor) -> Tensor:
    """`summed(weights, values)`, where a value that is not finite gives NaN through visible cells alone."""
    if tile.hidden is None or not _may_leak(tile, values):
        return summed(weights, values)
    visible = (~tile.hidden).expand_as(weights).to(tile.dtype, memory_format=torch.contiguous_format)
    reached = summed(visible, (~values.isfinite()).to(tile.dtype)) > 0
    return summed(weights, values.nan_to_num(0, 0, 0)).masked_fill_(reached, torch.nan)


def _may_leak(tile: Tile, values: Tensor) -> bool:
    return tile.raster.has_layout and not (values.is_cpu and values.sum().isfinite())
