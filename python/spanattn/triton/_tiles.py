"""The one table of tile shapes. Nothing is tuned at run time."""

from functools import cache
from typing import Literal, NamedTuple

Kernel = Literal["forward", "queries", "keys"]
KERNELS: tuple[Kernel, ...] = ("forward", "queries", "keys")


class Tile(NamedTuple):
    """The first fields of `Config`."""

    own: int
    other: int
    warps: int
    stages: int
    is_split: bool = False
    precision: str = "ieee"


SPLIT = True
Shape = tuple[int, int, int, int] | tuple[int, int, int, int, bool]

# By family, and then by an element's bytes and the largest head size: a `Tile` for each of `KERNELS`. Hopper's for size
# 128 won on wan-480p and float32-4k. The others were chosen to fit shared memory and to spill few registers.
TILES: dict[str, dict[tuple[int, int], tuple[Shape, Shape, Shape]]] = {
    "hopper": {
        (2, 64): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
        (2, 128): ((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
        (2, 256): ((128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2, SPLIT)),
        (2, 512): ((32, 32, 8, 2), (32, 32, 8, 1), (16, 32, 8, 1)),
        (4, 64): ((128, 64, 8, 2), (128, 64, 8, 1), (128, 32, 8, 1)),
        (4, 128): ((128, 64, 8, 1), (128, 32, 8, 1), (128, 32, 8, 1)),
        (4, 256): ((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1, SPLIT)),
    },
    "blackwell": {
        (2, 64): ((128, 64, 4, 3), (128, 64, 8, 2), (128, 64, 8, 2)),
        (2, 128): ((128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 8, 2)),
        (2, 256): ((128, 32, 8, 2), (128, 32, 8, 1), (64, 32, 8, 1, SPLIT)),
        (2, 512): ((32, 32, 8, 2), (32, 32, 8, 1), (16, 32, 8, 1)),
        (4, 64): ((32, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1, SPLIT)),
        (4, 128): ((32, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1, SPLIT)),
        (4, 256): ((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1, SPLIT)),
    },
    # NVIDIA's others, whose blocks may have only 99 KiB of shared memory.
    "ampere": {
        (2, 64): ((128, 64, 8, 3), (128, 32, 8, 3), (128, 32, 8, 3)),
        (2, 128): ((128, 32, 8, 3), (64, 32, 4, 2), (64, 16, 4, 2)),
        (2, 256): ((64, 32, 4, 2), (32, 32, 4, 1), (32, 16, 4, 1, SPLIT)),
        (2, 512): ((16, 16, 4, 2), (16, 16, 4, 1), (16, 16, 8, 1)),
        (4, 64): ((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 4, 1, SPLIT)),
        (4, 128): ((32, 32, 4, 1), (32, 16, 4, 1), (32, 16, 4, 1, SPLIT)),
        (4, 256): ((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1, SPLIT)),
    },
    # AMD's Instinct and Hygon's GPUs: waves of 64 threads, and 64 KiB.
    "cdna": {
        (2, 64): ((128, 64, 4, 1), (128, 32, 4, 1), (128, 32, 4, 1)),
        (2, 128): ((128, 64, 4, 1), (128, 32, 4, 1), (64, 32, 4, 1)),
        (2, 256): ((64, 32, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1, SPLIT)),
        (2, 512): ((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1, SPLIT)),
        (4, 64): ((64, 32, 4, 1), (64, 32, 4, 1), (64, 32, 4, 1)),
        (4, 128): ((64, 32, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1)),
        (4, 256): ((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1, SPLIT)),
    },
    # AMD's Radeon, and any GPU that has no row of its own.
    "small": {
        (2, 64): ((64, 32, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1, SPLIT)),
        (2, 128): ((32, 32, 8, 1), (64, 16, 8, 1), (64, 16, 8, 1, SPLIT)),
        (2, 256): ((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1, SPLIT)),
        (2, 512): ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1, SPLIT)),
        (4, 64): ((32, 16, 4, 1), (32, 16, 4, 1), (32, 16, 4, 1, SPLIT)),
        (4, 128): ((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1, SPLIT)),
        (4, 256): ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1, SPLIT)),
    },
    # Its time follows the number of tiles.
    "interpreter": {
        (2, 512): ((128, 128, 4, 1), (128, 128, 4, 1), (128, 128, 4, 1)),
        (4, 256): ((128, 128, 4, 1), (128, 128, 4, 1), (128, 128, 4, 1, SPLIT)),
    },
}
# The first prefix of an architecture's name that matches.
_FAMILIES = {
    "sm_90": "hopper",
    "sm_10": "blackwell",
    "sm_11": "blackwell",
    "sm_": "ampere",
    "gfx9": "cdna",
    "interpreter": "interpreter",
    "": "small",
}
_NARROWEST_PRODUCT = 16
# A bias takes shared memory, and the other options take registers.
_MOST_OTHERS_WITH_OPTIONS = 32
_MOST_STAGED_ADDEND_BYTES = 4
# Its matrix instructions have no float32, but six products of a number's bfloat16 thirds are as exact.
_FLOAT32_ON_NVIDIA = "bf16x6"


def family_of(architecture: str) -> str:
    return next(family for prefix, family in _FAMILIES.items() if architecture.startswith(prefix))


def widths_for(architecture: str, head_size: int, value_size: int) -> tuple[int, int]:
    """The channels of the tiles of keys and of values."""
    widths = [max(1 << (size - 1).bit_length(), _NARROWEST_PRODUCT) for size in (head_size, value_size)]
    # Where tiles of two layouts take turns in one buffer, Triton 3.6's ptxas can leave wgmma's descriptors unwritten.
    return (max(widths), max(widths)) if family_of(architecture) == "hopper" else (widths[0], widths[1])


@cache
def tile_for(
    architecture: str, kernel: Kernel, element_bytes: int, size: int, changes_scores: bool, addend_bytes: int
) -> Tile:
    """`addend_bytes` are what a cell takes in the bias and the additive masks together."""
    family = family_of(architecture)
    shapes = next(row for (own, most), row in TILES[family].items() if own == element_bytes and size <= most)
    tile = Tile(*shapes[KERNELS.index(kernel)])
    if changes_scores and family != "interpreter":
        stages = min(tile.stages, 2) if addend_bytes <= _MOST_STAGED_ADDEND_BYTES else 1
        tile = tile._replace(other=min(tile.other, _MOST_OTHERS_WITH_OPTIONS), stages=stages)
    return (
        tile._replace(precision=_FLOAT32_ON_NVIDIA) if element_bytes == 4 and architecture.startswith("sm_") else tile
    )
