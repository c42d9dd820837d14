"""The ways in which torch reads a scalar on the host, and so would take a cell's index for a constant."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

READS_VALUE = (
    "it needs a tensor's value in Python; use &, |, ~ and torch.where for conditions, and torch.stack for lists"
)

# These can read values through no operator. The second kind reads those in lists.
_READERS = {
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__index__,
    Tensor.__int__,
    Tensor.__float__,
    Tensor.__bool__,
}
_LIST_READERS = {
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    Tensor.new_tensor,
    Tensor.__getitem__,
    Tensor.__setitem__,
}


class ScalarReads(TorchFunctionMode):
    """Makes `table[i]` an operator, and refuses the other reads of a tensor that varies."""

    def __init__(self, varies: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._varies = varies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = args if func in _READERS else ()
        if func in _LIST_READERS:
            is_indexing = func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple)
            given = args[1] if is_indexing else (*args, *(kwargs or {}).values())
            read = [leaf for own in given if isinstance(own, (list, tuple)) for leaf in tree_leaves(own)]
        if any(isinstance(tensor, Tensor) and self._varies(tensor) for tensor in read):
            raise ValueError(READS_VALUE)
        return _indexed(*args) if func is Tensor.__getitem__ else func(*args, **(kwargs or {}))


def _indexed(table: Tensor, given: Any) -> Tensor:
    indices = given if isinstance(given, tuple) else (given,)
    scalars: list[Tensor | None] = []
    others = []
    for index in indices:
        if isinstance(index, Tensor) and index.dim() == 0 and index.dtype not in (torch.bool, torch.uint8):
            scalars.append(index if index.dtype == torch.int32 or index.is_floating_point() else index.long())
        else:
            others.append(index)
            scalars += [None] * (table.dim() - sum(map(_axes_of, indices)) if index is ... else _axes_of(index))
    if len(others) == len(indices):
        return table[given]
    picked: Tensor = torch.ops.aten.index(table, scalars)
    return picked[tuple(others)] if others else picked


def _axes_of(index: object) -> int:
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        return index.dim()
    return 0 if index is None or index is ... or isinstance(index, bool) else 1
