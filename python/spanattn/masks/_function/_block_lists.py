"""FlexAttention's lists of blocks. A full block shows every cell, a partial one asks the function, and others none."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn.masks._function._cells import Evaluator, Rectangles
from spanattn.masks._function._tree import UNDECIDED
from spanattn.masks._geometry import Extent
from spanattn.masks._terms import FULL, HIDDEN, SQUARE


def lists_of(block_mask: Any) -> list[Tensor]:
    """Each row's count of blocks and their columns: for the partial blocks, and then for any full ones."""
    names = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
    return [tensor for name in names if (tensor := getattr(block_mask, name)) is not None]


class Blocks(NamedTuple):
    maps: Tensor  # [2, batch, heads, rows, columns]: whether a block is listed, and whether as full
    size: tuple[int, int]
    tokens: tuple[int, int]

    @staticmethod
    def of(block_mask: Any, tokens: tuple[int, int]) -> "Blocks":
        size, lists = block_mask.BLOCK_SIZE, lists_of(block_mask)
        rows, columns = (-(-count // side) for count, side in zip(tokens, size, strict=True))
        if lists[1].dim() > 4 or lists[1].shape[-2] < rows:
            raise ValueError(
                f"the block mask's kv_indices has shape {list(lists[1].shape)}; it must be "
                f"[(batch), (heads), rows, n], with {rows} rows for its {tokens[0]} queries"
            )
        maps = [_as_map(*pair, columns)[..., :rows, :] for pair in zip(lists[::2], lists[1::2], strict=True)]
        full = maps[1] if len(maps) == 2 else torch.zeros_like(maps[0])
        both = torch.stack(torch.broadcast_tensors(maps[0] | full, full))
        return Blocks(both[(slice(None), *[None] * (5 - both.dim()))], size, tokens)

    def squares(self, extent: Extent, evaluator: Evaluator) -> Tensor:
        """FULL, HIDDEN or UNDECIDED for each square."""
        is_listed, is_full = self.maps
        if not evaluator.program.result.reads:  # a list of blocks without a function
            is_full = is_full | (is_listed & evaluator.constant())
        counts = torch.stack([is_listed, ~is_full])
        for axis, size, tokens in zip((3, 4), self.size, self.tokens, strict=True):
            if size != SQUARE:
                first = torch.arange(0, tokens, SQUARE, device=counts.device)
                last = (first + SQUARE).clamp(max=tokens) - 1
                sums = pad(counts.cumsum(axis, dtype=torch.int32), (0, 0, 1, 0) if axis == 3 else (1, 0))
                counts = sums.index_select(axis, last // size + 1) > sums.index_select(axis, first // size)
        states = torch.where(counts[0], torch.where(counts[1], UNDECIDED, FULL), HIDDEN).int()
        return states.expand(extent.batch, extent.heads, -1, -1)

    def cells(self, rectangles: Rectangles, evaluator: Evaluator) -> Tensor:
        asked = evaluator.cells(rectangles)
        if self.size[0] % SQUARE == 0 and self.size[1] % SQUARE == 0:  # an undecided square lies in a partial block
            return asked
        batch, head, query, key = rectangles
        plane = batch % self.maps.shape[1], head % self.maps.shape[2]
        is_listed, is_full = self.maps[:, plane[0], plane[1], query // self.size[0], key // self.size[1]]
        return torch.where(is_full, True, is_listed & asked)


def block_lists(is_kept: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's number of kept blocks, and its columns with the kept ones first."""
    columns = is_kept.view(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return is_kept.sum(-1, dtype=torch.int32), columns.int()


def _as_map(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Entries past a row's count go to a spare column, as do blocks past the keys."""
    is_used = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]) & (indices >= 0)
    places = torch.where(is_used, indices, columns).clamp(max=columns).long()
    return places.new_zeros((*places.shape[:-1], columns + 1), dtype=torch.bool).scatter_(-1, places, True)[..., :-1]
