"""Radial attention's video mask as an operator, so that compiled code can build it."""

import torch
from torch import Tensor

from spanattn._runtime.library import check, library
from spanattn.masks._neighborhood import BLOCK, empty_map
from spanattn.masks._terms import BLOCKS, Term


def term(tokens: int, frames: int) -> Term:
    return Term(BLOCKS, (BLOCK, BLOCK, tokens), (torch.ops.spanattn.radial(tokens, frames),))


def _block_map(tokens: int, frames: int) -> Tensor:
    check(library.spanattn_radial(tokens, frames, None))  # refuses too large a map before it is allocated
    keep = empty_map(tokens)
    check(library.spanattn_radial(tokens, frames, keep.data_ptr()))
    return keep


_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define("radial(SymInt tokens, SymInt frames) -> Tensor")
_registry.impl("radial", _block_map, "CompositeExplicitAutograd")
torch.library.register_fake("spanattn::radial", empty_map, lib=_registry)
