"""Builds a BITS term from the top down, so that time and memory follow the squares that an edge of the mask crosses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn.masks._bits import SQUARES_A_SIDE
from spanattn.masks._function._bounds import decide
from spanattn.masks._function._cells import Evaluator, Rectangles
from spanattn.masks._function._words import RECORD, distinct, packed, trim, with_transposes
from spanattn.masks._geometry import Extent
from spanattn.masks._terms import BITS, FULL, HIDDEN, REGION, SQUARE, Term

UNDECIDED = 0

# The most elements of one tensor. A GPU needs large pieces to be busy, and a processor small ones to use its cache.
_PIECE_ON_HOST, _PIECE_ON_GPU = 1 << 21, 1 << 26
# With no more regions than this, deciding whole ones first takes longer than it saves.
_FEW_REGIONS = 256
_MOST_REGIONS = 1 << 26


class Tree(NamedTuple):
    extent: Extent
    places: Tensor  # [n, 4]: the batch row, head, row and column of each region that has a record
    regions: Tensor  # [batch, heads, rows, columns], for the others
    squares: Tensor  # [n, 32, 32]; once evaluated, an entry that is not negative counts among the `cells`
    cells: Tensor | None = None  # records

    @staticmethod
    def bounded(evaluator: Evaluator, extent: Extent) -> "Tree":
        """With the squares that the function's bounds decide."""
        regions = _undecided_regions(extent, evaluator.device)
        if regions.numel() > _FEW_REGIONS:
            # Many rows of regions at once, so that the keys' own values are not worked out again for each.
            count = min(regions.shape[2], max(1, _piece(regions) // 8 // regions.shape[3]))
            for first in range(0, regions.shape[2], count):
                strip = regions[:, :, first : first + count]
                planes = torch.ones_like(strip[:, :, :1, :1]).nonzero()
                planes[:, 2] = first
                sides = (strip.shape[2] * REGION, strip.shape[3] * REGION)
                strip.copy_(_decided(evaluator, extent, planes, sides, REGION).view(strip.shape))
        places = (regions == UNDECIDED).nonzero()
        return Tree(extent, places, regions, _decided(evaluator, extent, places, (REGION, REGION), SQUARE))

    @staticmethod
    def of_squares(states: Tensor, extent: Extent) -> "Tree":
        """From `[batch, heads, rows, columns]` of FULL, HIDDEN and UNDECIDED."""
        regions = _undecided_regions(extent, states.device)
        rows, columns = (count * SQUARES_A_SIDE for count in regions.shape[2:])
        states = pad(states, (0, columns - states.shape[3], 0, rows - states.shape[2]), value=HIDDEN)
        squares = states.view(*regions.shape[:3], SQUARES_A_SIDE, regions.shape[3], SQUARES_A_SIDE).transpose(3, 4)
        return Tree(extent, torch.ones_like(regions).nonzero(), regions, squares.flatten(0, 3).contiguous())

    def evaluated(self, cells_of: Callable[[Rectangles], Tensor], evaluator: Evaluator) -> "Tree":
        """With no square undecided."""
        extent, squares = self.extent, self.squares
        found = (squares == UNDECIDED).nonzero()
        places = self.places[found[:, 0]]
        places[:, 2:] = places[:, 2:] * SQUARES_A_SIDE + found[:, 1:]
        if extent.queries % REGION or extent.keys % REGION:
            is_inside = (places[:, 2] * SQUARE < extent.queries) & (places[:, 3] * SQUARE < extent.keys)
            squares[found.unbind(1)] = HIDDEN
            found, places = found[is_inside], places[is_inside]

        entries, pools, count = [], [], 0
        for piece in places.split(max(1, _piece(places) // evaluator.elements(SQUARE, SQUARE))) if len(places) else ():
            rectangles = _rectangles(extent, piece, SQUARE, (SQUARE, SQUARE))
            words, states = packed(cells_of(rectangles).expand(len(piece), SQUARE, SQUARE))
            if extent.queries % SQUARE or extent.keys % SQUARE:
                trim(words, extent.queries - piece[:, 2] * SQUARE, extent.keys - piece[:, 3] * SQUARE)
            own, pool = distinct(words, states)
            entries.append(torch.where(own < 0, own, own + count) if count else own)
            pools.append(pool)
            count += len(pool)
        evaluator.check_indices()
        if not pools:
            return self._replace(cells=squares.new_empty(0, RECORD))
        entry, pool = entries[0] if len(entries) == 1 else torch.cat(entries), pools[0]
        if len(pools) > 1 and count:
            joint, pool = distinct(torch.cat(pools), entry.new_zeros(count))
            entry = torch.where(entry < 0, entry, joint[entry.clamp(min=0)])
        squares[found.unbind(1)] = entry.int()
        return self._replace(cells=with_transposes(pool))

    def term(self) -> Term:
        """On the host, without records for the regions that turned out full or hidden."""
        _, places, regions, squares, cells = self
        assert cells is not None
        lowest, highest = squares.flatten(1).aminmax(dim=1)
        is_mixed = (lowest != highest) | (lowest >= 0)
        numbers = torch.where(is_mixed, len(cells) - 1 + is_mixed.cumsum(0), lowest)
        regions = regions.index_put(places.unbind(1), numbers.int())
        records = torch.cat([cells, squares[is_mixed].flatten(1)])
        if records.is_cuda:  # into pinned memory, which is several times as fast; the next copy waits for this one
            records = records.to("cpu", non_blocking=True)
        return Term(BITS, tensors=(regions.cpu(), records.cpu()))

    def all_squares(self) -> Tensor:
        """Their entries, `[batch, heads, rows, columns]`."""
        squares = self.regions[..., None, None].repeat(1, 1, 1, 1, SQUARES_A_SIDE, SQUARES_A_SIDE)
        squares[self.places.unbind(1)] = self.squares
        rows, columns = -(-self.extent.queries // SQUARE), -(-self.extent.keys // SQUARE)
        return squares.transpose(3, 4).flatten(4).flatten(2, 3)[:, :, :rows, :columns]


def _piece(beside: Tensor) -> int:
    return _PIECE_ON_HOST if beside.is_cpu else _PIECE_ON_GPU


def _undecided_regions(extent: Extent, device: torch.device) -> Tensor:
    shape = torch.Size((extent.batch, extent.heads, -(-extent.queries // REGION), -(-extent.keys // REGION)))
    if shape.numel() > _MOST_REGIONS:
        raise ValueError(f"[batch, queries, keys, heads] is {list(extent)}, which makes more than 2^50 cells")
    return torch.full(shape, UNDECIDED, dtype=torch.int32, device=device)


def _rectangles(extent: Extent, places: Tensor, unit: int, sides: tuple[int, int]) -> Rectangles:
    """Their corners are so many units along the axes. Tokens past an axis repeat its last."""
    batch, head, row, column = places[:, :, None, None].unbind(1)
    query = torch.arange(sides[0], device=places.device)[:, None].add(row, alpha=unit).clamp_(max=extent.queries - 1)
    key = torch.arange(sides[1], device=places.device).add(column, alpha=unit).clamp_(max=extent.keys - 1)
    return Rectangles(batch, head, query, key)


def _decided(evaluator: Evaluator, extent: Extent, places: Tensor, sides: tuple[int, int], side: int) -> Tensor:
    """FULL, HIDDEN or UNDECIDED for the squares of this side, in rectangles that start at these regions."""
    states = places.new_empty((len(places), sides[0] // side, sides[1] // side), dtype=torch.int32)
    # An operator of three operands has eight corners.
    elements = max(evaluator.elements(*sides, on_both=False), 8 * states.shape[1] * states.shape[2])
    count = max(1, _piece(places) // elements)
    for first in range(0, len(places), count):
        surely, possibly = decide(evaluator, _rectangles(extent, places[first : first + count], REGION, sides), side)
        states[first : first + count] = torch.where(surely, FULL, torch.where(possibly, UNDECIDED, HIDDEN))
    return states
