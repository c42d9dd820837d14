"""Masks from FlexAttention's functions.

`_program` records a function's operators. `_tree` finds the squares of 128 x 128 cells that need evaluating, with
`_bounds`, and keeps the bits that `_cells` gives for them. `_fit` then looks for a plainer form.
"""

from typing import Any

import torch
from torch._compile import _disable_dynamo

from spanattn.masks._function import _block_lists, _fit, _tree
from spanattn.masks._function._cells import Evaluator
from spanattn.masks._function._program import BATCH, HEAD, Function, Program, naming, plainly, record
from spanattn.masks._geometry import Extent
from spanattn.masks._mask import Mask
from spanattn.masks._terms import MADE_FOR, ONE_HEAD, ONE_ROW, Term

__all__ = ["Function", "of_block_mask", "of_function"]


@_disable_dynamo
def of_function(function: Function, extent: Extent, device: torch.device | None) -> Mask:
    program = record(function, device or torch.device("cpu"))
    if device is None:
        devices = [tensor.device for tensor in program.constants.values() if not tensor.is_cpu]
        device = devices[0] if devices else torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    return mask_of(program, tree_of(program, extent, device))


@_disable_dynamo
def of_block_mask(
    block_mask: Any,
    program: Program | None = None,
    batch: int = 1,
    heads: int = 1,
    tokens: tuple[int, int] | None = None,
) -> Mask:
    """Its function sees the call's own batch rows and heads, even where they share their blocks."""
    device = block_mask.kv_indices.device
    program = program or record(block_mask.mask_mod, device)
    with plainly():
        blocks = _block_lists.Blocks.of(block_mask, tokens or block_mask.seq_lengths)
    reads, (_, own_batch, own_heads, _, _) = program.result.reads, blocks.maps.shape
    batch = batch if own_batch == 1 and BATCH in reads else own_batch
    extent = Extent(batch, *blocks.tokens, heads if own_heads == 1 and HEAD in reads else own_heads)
    with plainly(), naming(program.name):
        evaluator = Evaluator(program, device)
        tree = _tree.Tree.of_squares(blocks.squares(extent, evaluator), extent)
        tree = tree.evaluated(lambda cells: blocks.cells(cells, evaluator), evaluator)
    return mask_of(program, tree)


def tree_of(program: Program, extent: Extent, device: torch.device) -> _tree.Tree:
    """With one batch row or head, unless the function reads that index."""
    reads = program.result.reads
    extent = Extent(extent.batch if BATCH in reads else 1, *extent[1:3], extent.heads if HEAD in reads else 1)
    with plainly(), naming(program.name):
        evaluator = Evaluator(program, device)
        return _tree.Tree.bounded(evaluator, extent).evaluated(evaluator.cells, evaluator)


def mask_of(program: Program, tree: _tree.Tree) -> Mask:
    reads, (batch, queries, keys, heads) = program.result.reads, tree.extent
    alone = ONE_ROW * (BATCH in reads and batch == 1) | ONE_HEAD * (HEAD in reads and heads == 1)
    mask = Mask((Term(MADE_FOR, (queries, keys, alone)),))
    with plainly():
        for term in _fit.plainest(tree.term(), tree.extent):
            mask &= Mask((term,))
    return mask
