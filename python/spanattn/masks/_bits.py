"""Reading a BITS term with PyTorch operations, as `src/plan/bit_tree.hpp` does."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn.masks._terms import FULL, REGION, SQUARE

SQUARES_A_SIDE = REGION // SQUARE
WORD = 32


class Bits(NamedTuple):
    regions: Tensor  # [B or 1, H or 1, query regions, key regions]
    records: Tensor

    def squares(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The entries of the squares in these rows and columns of squares."""
        regions = self.regions[:, :, rows[:, None] // SQUARES_A_SIDE, columns // SQUARES_A_SIDE]
        return self._follow(
            regions, rows[:, None] % SQUARES_A_SIDE * SQUARES_A_SIDE + columns % SQUARES_A_SIDE, regions
        )

    def touched(self, rows: Tensor, columns: Tensor) -> Tensor:
        squares = self.squares(rows, columns)
        return (squares >= FULL) & (squares < len(self.records))

    def cells(self, queries: Tensor, keys: range) -> Tensor:
        key = torch.arange(keys.start, keys.stop, keys.step, device=queries.device)
        word = torch.arange(keys[0] // WORD, keys[-1] // WORD + 1, device=queries.device)
        squares = self.squares(queries // SQUARE, word // (SQUARE // WORD))
        places = word % (SQUARE // WORD) * SQUARE + queries[:, None] % SQUARE
        words = self._follow(squares, places, -(squares == FULL).int())
        return words.index_select(3, key // WORD - keys[0] // WORD) >> (key % WORD).int() & 1 != 0

    def _follow(self, entries: Tensor, places: Tensor, otherwise: Tensor) -> Tensor:
        if not (count := len(self.records)):
            return otherwise
        return torch.where(
            (entries >= 0) & (entries < count), self.records[entries.clamp(0, count - 1), places], otherwise
        )
