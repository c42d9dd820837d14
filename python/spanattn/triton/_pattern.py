"""Splits a mask's expression into a band and a pattern, and draws the pattern with `Raster`."""

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._raster import Raster, evaluate
from spanattn.masks._terms import AND, BAND, BLOCKS, DOCUMENTS, OR, UNBOUNDED, Term
from spanattn.triton._records import Cells, Config

Program = tuple[Term, ...]

_WORD_BITS = 32
_CELLS_A_PIECE = 1 << 24
# Multiplied by this, the lowest bits of an int64's bytes meet in its highest byte.
_GATHER_BITS = 0x0102040810204080


def split(program: Sequence[Term]) -> tuple[dict[int, tuple[int, int]], list[Term], Program]:
    """What applies to the whole mask: the bounds of bands, by alignment, and documents. And the program of the rest."""

    def joined(factors: Sequence[Program]) -> Program:
        return (*[term for factor in factors for term in factor], *[Term(AND)] * (len(factors) - 1))

    def either(first: list[Program], second: list[Program]) -> list[Program]:
        return [(*joined(first), *joined(second), Term(OR))]

    factors: list[Program] = evaluate(program, lambda _, term: [(term,)], list.__add__, either) if program else []
    bands: dict[int, tuple[int, int]] = {}
    for factor in factors:
        if factor[-1].kind == BAND:
            lower, upper, align = factor[-1].numbers
            least, most = bands.get(align, (-UNBOUNDED, UNBOUNDED))
            bands[align] = (min(max(least, lower), UNBOUNDED), max(min(most, upper), -UNBOUNDED))
    documents = [factor[-1] for factor in factors if factor[-1].kind == DOCUMENTS]
    return bands, documents, joined([factor for factor in factors if factor[-1].kind not in (BAND, DOCUMENTS)])


class Drawing(NamedTuple):
    """Both are `[batch or 1, heads or 1, rows, columns]`."""

    coverage: Tensor  # for each tile: 0 if it is hidden, 2 if it is full, and otherwise 1
    bits: Cells | None  # as in `Pattern`; None if every tile is hidden or full


class Painter:
    """Draws one cell of each grain: a rectangle that the pattern cannot cut. Only block maps have wide ones."""

    def __init__(self, geometry: Geometry, extent: Extent, device: torch.device, config: Config) -> None:
        """The geometry's program is the pattern."""
        leaves = [term for term in geometry.program if term.kind not in (AND, OR)]
        grains = [1, 1]
        if all(term.kind == BLOCKS for term in leaves):
            starts = (0, 0) if geometry.part is None else (geometry.part.queries.start, geometry.part.keys.start)
            grains = [gcd(starts[axis], *[term.numbers[axis] for term in leaves]) for axis in (0, 1)]
        if all(term.kind != BAND for term in leaves):  # the kernels apply the sequences themselves
            geometry = Geometry(program=geometry.program, part=geometry.part)
        self._raster, self._config = Raster(geometry, extent, device), config
        own, other = reversed(grains) if config.owns_keys else grains
        self.grain, self._other_grain = gcd(own, config.own), gcd(other, config.other)
        self.others = range(extent.queries if config.owns_keys else extent.keys)
        self.has_bits = (self.grain, self._other_grain) != (config.own, config.other)
        self.batch, self.heads = self._raster.visible(range(1), range(1)).shape[:2]

    def widened(self, others: range) -> range:
        """To whole tiles and words, and to one at least."""
        unit = max(self._config.other, _WORD_BITS)
        begin = others.start // unit * unit if others else 0
        return self.others[begin : max(-(-others.stop // unit) * unit if others else 0, begin + unit)]

    def count_tiles(self, others: range) -> int:
        return -(-len(others) // self._config.other)

    def bits_bytes(self, others: range) -> int:
        """Of one row of tiles."""
        rows = self.batch * self.heads * self._config.own // self.grain
        return rows * len(others) // 8 if self.has_bits else 0

    def draw(self, own: range, others: range) -> Drawing:
        """Tiles outside `others` are hidden. Without bits, those must be all."""
        if not self.has_bits:
            return Drawing(self._cells(own, others).to(torch.uint8) * 2, None)
        tall, wide, tiles = self._config.own, self._config.other, self.count_tiles(others)
        step = max(_CELLS_A_PIECE // max(8 * self.bits_bytes(others), 1), 1) * tall
        rows, device = -(-len(own) // tall), self._raster.device
        shape = (self.batch, self.heads, rows, self.count_tiles(self.others))
        coverage = torch.zeros(shape, dtype=torch.uint8, device=device)
        # The kernels count a row's words from the first token, so the rows lie that many words into their memory.
        shape = (self.batch, self.heads, rows * tall // self.grain, -(-tiles * wide // _WORD_BITS))
        memory = coverage.new_empty(others.start // _WORD_BITS + prod(shape), dtype=torch.int32)
        bits = memory[others.start // _WORD_BITS :].view(shape)
        drawn = (coverage.narrow(3, others.start // wide, tiles), bits)
        for start in range(0, len(own), step):
            piece = self._draw_piece(own[start : start + step], others)
            for whole, part, unit in zip(drawn, piece, (tall, self.grain), strict=True):
                whole.narrow(2, start // unit, part.shape[2]).copy_(part)
        return Drawing(coverage, Cells.of(bits)._replace(data=memory))

    def _cells(self, own: range, others: range) -> Tensor:
        rows, columns = own[:: self.grain], others[:: self._other_grain]
        return self._raster.visible(columns, rows).mT if self._config.owns_keys else self._raster.visible(rows, columns)

    def _draw_piece(self, own: range, others: range) -> tuple[Tensor, Tensor]:
        cells = self._cells(own, others).view(torch.uint8)
        tall, wide = self._config.own // self.grain, self._config.other // self._other_grain
        cells = pad(cells, (0, -cells.shape[3] % wide, 0, -cells.shape[2] % tall))
        tiles = cells.unflatten(3, (-1, wide)).unflatten(2, (-1, tall))
        coverage = tiles.amax((3, 5)) + tiles.amin((3, 5))
        cells = cells.unsqueeze(4).expand(*cells.shape, self._other_grain).flatten(3)
        octets = pad(cells, (0, -cells.shape[3] % _WORD_BITS)).contiguous()
        packed = (octets.flatten().view(torch.int64) * _GATHER_BITS >> 56).to(torch.uint8)
        return coverage, packed.view(torch.int32).view(*cells.shape[:3], -1)
