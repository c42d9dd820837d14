"""Models whose indexer picks the keys, or the blocks of keys, that each query sees."""

import importlib.util
from collections.abc import Container
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from spanattn.compat.transformers._layer_mask import LayerMask
from spanattn.masks._raster import listed

_MINIMAX = "transformers.models.minimax_m3_vl"
_EAGER = SimpleNamespace(_attn_implementation="eager")


def keep_padding_in_blocks(names: Container[str]) -> None:
    """MiniMax's indexer tells only eager attention which keys of a block are padding, so ours must pass for that."""
    if importlib.util.find_spec(_MINIMAX) is None:
        return

    def config(indexer: nn.Module) -> Any:
        own = vars(indexer)["config"]
        return _EAGER if own._attn_implementation in names else own

    indexer = importlib.import_module(f"{_MINIMAX}.modeling_minimax_m3_vl").MiniMaxM3VLIndexer
    indexer.config = property(config, lambda self, value: vars(self).update(config=value))


def selected_keys(
    module: nn.Module, q: Tensor, keys: int, indices: Tensor | None, block_indices: Tensor | None, has_mask: bool
) -> Tensor | None:
    """`[B, H or 1, Sq, Sk]`, from lists `[B, Sq, n]` or `[B, groups, Sq, n]`."""
    lists, size = indices, 1
    if block_indices is not None:
        lists, size = block_indices, getattr(getattr(module, "indexer", None), "block_size", 0)
        if not (size and has_mask) or indices is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passes block_indices without the size of a block or the mask inside one; "
                'use attn_implementation="eager"'
            )
    if lists is None:
        return None
    chosen = listed((lists[:, None] if lists.dim() == 3 else lists).long(), range(-(-keys // size)))
    chosen = chosen.repeat_interleave(size, 3)[..., :keys]
    return chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(q.shape[2] // chosen.shape[1], 1)


def within(selected: Tensor, mask: LayerMask | Tensor | None) -> Tensor:
    if mask is None:
        return selected
    cells = (mask.tensor() if isinstance(mask, LayerMask) else mask)[..., : selected.shape[3]]
    return cells & selected if cells.dtype == torch.bool else torch.where(selected, cells, -torch.inf)
