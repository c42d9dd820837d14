"""Runs a program on many cells at once. Each tensor has three axes before its own: rectangles, queries and keys."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanattn.masks._function._program import KEY, QUERY, Program, Step, Value, aten

_LEADING = 3


class Rectangles(NamedTuple):
    """The function's four arguments."""

    batch: Tensor  # [rectangles, 1, 1]
    head: Tensor
    query: Tensor  # [rectangles, queries, 1]
    key: Tensor  # [rectangles, 1, keys]


class Evaluator:
    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self.device = program, device
        self._constants = {number: tensor.detach().to(device) for number, tensor in program.constants.items()}
        self._last_uses = {value.number: n for n, step in enumerate(program.steps) for value in step.operands()}
        self._last_uses[program.result.number] = len(program.steps)
        # A bad index would end a GPU's process. So indices are clamped, and their extremes are checked later.
        self._extremes: list[Tensor] = []
        self._sizes: list[int] = []

    def start(self, rectangles: Rectangles) -> dict[int, Tensor]:
        """The values by their numbers, before the first step."""
        constants = {number: tensor[(None,) * _LEADING] for number, tensor in self._constants.items()}
        return dict(enumerate(rectangles)) | constants

    def constant(self) -> Tensor:
        """The result of a program that reads none of its arguments."""
        return self._constants[self.program.result.number]

    def cells(self, rectangles: Rectangles) -> Tensor:
        """Booleans that broadcast to `[rectangles, queries, keys]`."""
        values = self.start(rectangles)
        for n, step in enumerate(self.program.steps):
            self.run(step, values)
            for operand in step.operands():
                if self._last_uses[operand.number] == n:
                    values.pop(operand.number, None)
        return values[self.program.result.number]

    def elements(self, queries: int, keys: int, on_both: bool = True) -> int:
        """Of a rectangle's largest value. Without `on_both`, of those that vary along at most one of its sides."""
        largest = queries * keys if on_both else max(queries, keys)
        for step in self.program.steps:
            for _, reads, _, shape in step.results:
                if on_both or not {QUERY, KEY} <= reads:
                    cells = (queries if QUERY in reads else 1) * (keys if KEY in reads else 1)
                    largest = max(largest, cells * math.prod(shape))
        return largest

    def run(self, step: Step, values: dict[int, Tensor]) -> None:
        if "device" in step.keywords:
            step = step._replace(keywords={**step.keywords, "device": self.device})
        if step.operator is aten.index.Tensor:
            results: Any = self._index(step, values)
        elif is_elementwise(step):
            arguments, keywords = step.bound(lambda value: values[value.number])
            results = step.operator(*arguments, **keywords)
        else:
            results = _vmapped(step, values)
        for value, result in zip(step.results, [results] if isinstance(results, Tensor) else results, strict=True):
            values[value.number] = result.to(value.dtype)

    def check_indices(self) -> None:
        """Waits for the device."""
        extremes = torch.stack(self._extremes).view(-1, 2).tolist() if self._extremes else []
        for (lowest, highest), size in zip(extremes, self._sizes, strict=True):
            if lowest < -size or highest >= size:
                raise IndexError(f"it reads entry {highest if highest >= size else lowest} of an axis of {size}")

    def _index(self, step: Step, values: dict[int, Tensor]) -> Any:
        table, indices = step.arguments
        values, safe = dict(values), []
        for axis, (size, index) in enumerate(zip(table.shape, indices, strict=False)):
            if index is not None and values[index.number].numel():
                self._extremes += values[index.number].long().aminmax()
                self._sizes.append(size)
                values[-1 - axis] = values[index.number].clamp(-size, size - 1)
                index = index._replace(number=-1 - axis)
            safe.append(index)
        if table.reads or any(index is None or index.shape for index in safe):
            return _vmapped(step._replace(arguments=(table, safe)), values)
        return aten.index(self._constants[table.number], [values[index.number] for index in safe])


def is_elementwise(step: Step) -> bool:
    """Whether it needs no more than broadcasting, since all its tensors are scalars."""
    is_pointwise = torch.Tag.pointwise in step.operator.tags or step.operator.overloadpacket in _UNTAGGED
    return is_pointwise and not any(value.shape for value in (*step.operands(), *step.results))


_UNTAGGED = (aten._to_copy, aten.floor_divide, aten.rsub)


def _vmapped(step: Step, values: dict[int, Tensor]) -> Any:
    numbers = list({value.number for value in step.operands()})
    tensors = [values[number] for number in numbers]
    varies = [[tensor.shape[axis] != 1 for tensor in tensors] for axis in range(_LEADING)]

    def function(*own: Tensor) -> Any:
        arguments, keywords = step.bound(lambda value: own[numbers.index(value.number)])
        return step.operator(*arguments, **keywords)

    mapped: Any = function
    for flags in filter(any, reversed(varies)):
        mapped = torch.vmap(mapped, tuple([0 if flag else None for flag in flags]))
    results = mapped(*[t.squeeze([axis for axis in range(_LEADING) if t.shape[axis] == 1]) for t in tensors])
    restored = tuple([slice(None) if any(flags) else None for flags in varies])
    return results[restored] if isinstance(results, Tensor) else [result[restored] for result in results]


def is_constant_along_tokens(value: Value | float) -> bool:
    return not isinstance(value, Value) or not value.reads & {QUERY, KEY}
