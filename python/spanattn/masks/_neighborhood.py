"""LightX2V's block map as an operator, so that compiled code can build the mask."""

from collections.abc import Sequence
from ctypes import c_double

import torch
from torch import Tensor

from spanattn._native.library import check, library

BLOCK = 128

_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define("neighborhood(SymInt tokens, SymInt frames, float[]? coefficient, float min_width) -> Tensor")


def _empty_map(tokens: int, *_: object) -> Tensor:
    blocks = (torch.sym_max(tokens, 1) + BLOCK - 1) // BLOCK
    return torch.empty((blocks, blocks), dtype=torch.bool, device="cpu")


def _block_map(tokens: int, frames: int, coefficient: Sequence[float] | None, min_width: float) -> Tensor:
    keep = _empty_map(tokens if tokens < 1 << 31 else 0)  # the library refuses the rest before it writes
    widths = None if coefficient is None else (c_double * len(coefficient))(*coefficient)
    check(library.spanattn_neighborhood(tokens, frames, widths, len(coefficient or ()), min_width, keep.data_ptr()))
    return keep


_registry.impl("neighborhood", _block_map, "CompositeExplicitAutograd")
torch.library.register_fake("spanattn::neighborhood", _empty_map, lib=_registry)
