"""LightX2V's video mask as operators, so that compiled code can build it."""

from collections.abc import Sequence
from ctypes import Array, c_double

import torch
from torch import Tensor

from spanattn._runtime.library import check, library
from spanattn.masks._terms import BLOCKS, SPANS, Term

BLOCK = 128
# With its part of a plan, against a byte for each block of a map.
_BYTES_OF_A_RUN = 128
_MOST_MAP_BYTES = 1 << 31

_ARGUMENTS = "(SymInt tokens, SymInt frames, float[]? coefficient, float min_width) -> Tensor"
_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define(f"neighborhood{_ARGUMENTS}")
_registry.define(f"neighborhood_spans{_ARGUMENTS}")


def term(tokens: int, frames: int, coefficient: list[float] | None, min_width: float) -> Term:
    """A map of blocks, or a span for each run of them where that takes less memory."""
    blocks = (max(tokens, 1) + BLOCK - 1) // BLOCK  # Dynamo traces max, but not sym_max of plain integers
    if blocks <= _BYTES_OF_A_RUN * most_runs(frames) and blocks * blocks <= _MOST_MAP_BYTES:
        keep = torch.ops.spanattn.neighborhood(tokens, frames, coefficient, min_width)
        return Term(BLOCKS, (BLOCK, BLOCK, tokens), (keep,))
    ranges = torch.ops.spanattn.neighborhood_spans(tokens, frames, coefficient, min_width)
    return Term(SPANS, (0, 0, tokens), (ranges[:, :2], ranges[:, 2:], None))


def most_runs(frames: int) -> int:
    return frames + frames // BLOCK + 8


def _count_blocks(tokens: int) -> int:
    return (torch.sym_max(tokens, 1) + BLOCK - 1) // BLOCK  # type: ignore[no-any-return]


def _widths(coefficient: Sequence[float] | None) -> "tuple[Array[c_double] | None, int]":
    return (None, 0) if coefficient is None else ((c_double * len(coefficient))(*coefficient), len(coefficient))


def empty_map(tokens: int, *_: object) -> Tensor:
    return torch.empty((_count_blocks(tokens),) * 2, dtype=torch.bool, device="cpu")


def _block_map(tokens: int, frames: int, coefficient: Sequence[float] | None, min_width: float) -> Tensor:
    keep = empty_map(tokens if tokens < 1 << 31 else 0)  # the library refuses the rest before it writes
    check(library.spanattn_neighborhood(tokens, frames, *_widths(coefficient), min_width, keep.data_ptr()))
    return keep


def _empty_spans(tokens: int, frames: int, *_: object) -> Tensor:
    runs = _count_blocks(tokens) * most_runs(torch.sym_max(frames, 1))
    return torch.empty((runs, 4), dtype=torch.int32, device="cpu")


def _spans(tokens: int, frames: int, coefficient: Sequence[float] | None, min_width: float) -> Tensor:
    rule = (tokens, frames, *_widths(coefficient), min_width)
    check(library.spanattn_neighborhood_spans(*rule, None))  # refuses too many before they are allocated
    ranges = _empty_spans(tokens, frames)
    check(library.spanattn_neighborhood_spans(*rule, ranges.data_ptr()))
    return ranges


_registry.impl("neighborhood", _block_map, "CompositeExplicitAutograd")
_registry.impl("neighborhood_spans", _spans, "CompositeExplicitAutograd")
torch.library.register_fake("spanattn::neighborhood", empty_map, lib=_registry)
torch.library.register_fake("spanattn::neighborhood_spans", _empty_spans, lib=_registry)
