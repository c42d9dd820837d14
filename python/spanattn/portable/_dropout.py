"""Dropout by Philox4x32-7, as a function of the seed and of a cell's place in its sequence.

Cell (i, j) of a sequence and head takes the counter ((j / 16) * 4 + (j % 8) / 2, (i / 16) * 8 + i % 8, head, sequence)
and reads word 2 * ((j % 16) / 8) + (i % 16) / 8: the low half for even j, else the high one. So one call serves the
eight cells that a GPU thread holds of a 16 x 16 block.
"""

import torch
from torch import Tensor

from spanattn._runtime.options import Options
from spanattn.portable._tile import Tile

_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF
_HALF_WORD = 0xFFFF


def dropped_cells(tile: Tile, options: Options) -> Tensor | None:
    """Booleans in the shape of the tile's cells, or None without dropout."""
    if not options.dropout_p:
        return None
    assert options.dropout_seed is not None
    seed, threshold = options.dropout_seed.reshape(()), round(options.dropout_p * (_HALF_WORD + 1))
    return torch.cat([_dropped_in_run(tile, run, seed, threshold) for run in tile.runs], 3)


def drop(cells: Tensor, dropped: Tensor | None, options: Options) -> Tensor:
    return cells if dropped is None else cells.masked_fill(dropped, 0).div_(1 - options.dropout_p)


def _dropped_in_run(tile: Tile, run: range, seed: Tensor, threshold: int) -> Tensor:
    rows, arange = tile.rows, tile.raster.arange
    # Rows of different sequences meet the run at different places in a block, so each draws whole blocks of its own.
    i, first_j, blocks = rows.position, run.start - rows.key_origin, (len(run) + 30) // 16
    head = arange(tile.raster.in_whole(tile.strip).heads).view(1, -1, 1, 1)
    words = _philox((first_j // 16 * 4 + arange(range(4 * blocks)), i // 16 * 8 + i % 8, head, rows.sequence), seed)
    upper_rows = i % 16 < 8
    halves = []
    for word in (torch.where(upper_rows, words[0], words[1]), torch.where(upper_rows, words[2], words[3])):
        pairs = torch.stack([word & _HALF_WORD < threshold, word >> 16 & _HALF_WORD < threshold], 4)
        halves.append(pairs.view(*word.shape[:3], blocks, 8))
    dropped = torch.cat(halves, 4).flatten(3)
    return dropped.gather(3, (first_j % 16 + arange(range(len(run)))).expand(*dropped.shape[:3], -1))


def _philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], seed: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four words, each in the low half of an int64: PyTorch has no unsigned products, and signed ones wrap alike."""
    a, b, c, d = counter
    low_key, high_key = seed, seed >> 32
    for _ in range(_ROUNDS):
        first, second = (a & _WORD) * _MULTIPLIERS[0], (c & _WORD) * _MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ low_key, second, first >> 32 ^ d ^ high_key, first
        low_key, high_key = low_key + _KEY_STEPS[0], high_key + _KEY_STEPS[1]
    return a, b, c, d
