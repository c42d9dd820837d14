"""A mask's function as the PyTorch operators that it applies to one cell."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spanattn.masks._function._scalars import READS_VALUE, ScalarReads

Function = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# The function's arguments are a program's first values.
BATCH, HEAD, QUERY, KEY = range(4)

aten = torch.ops.aten


class Value(NamedTuple):
    """What a program knows of a tensor. It reads none of the four arguments if it is one of the constants."""

    number: int
    reads: frozenset[int]
    dtype: torch.dtype
    shape: tuple[int, ...]


class Step(NamedTuple):
    operator: Any
    arguments: tuple[Any, ...]  # with a Value in the place of each tensor
    keywords: dict[str, Any]
    results: tuple[Value, ...]

    def operands(self) -> list[Value]:
        operands: list[Value] = []
        self.bound(operands.append)
        return operands

    def bound(self, tensor_of: Callable[[Value], Any]) -> tuple[Any, Any]:
        return _mapped(self.arguments, Value, tensor_of), _mapped(self.keywords, Value, tensor_of)


class Program(NamedTuple):
    name: str
    steps: list[Step]
    constants: dict[int, Tensor]  # by their values' numbers
    result: Value


def record(function: Function, device: torch.device) -> Program:
    """Runs the function on the first cell."""
    name = _name_of(function)
    with plainly(), naming(name):
        cell = torch.zeros(4, dtype=torch.int64, device=device).unbind()
        with _Recorder(cell) as recorder, ScalarReads(recorder.varies):
            result = function(*cell)
    if isinstance(result, bool):
        result = torch.tensor(result, device="cpu")
    if not isinstance(result, Tensor) or result.dtype != torch.bool or result.dim() != 0:
        got = f"{result.dtype} of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"the mask's function {name} returns {got}; it must return one boolean, True to attend")
    value = recorder.value_of(result)
    return Program(name, recorder.steps, recorder.constants, value)


def _name_of(function: Function) -> str:
    code = getattr(function, "__code__", None)
    return repr(function) if code is None else f"{function.__name__} ({code.co_filename}:{code.co_firstlineno})"


@contextmanager
def plainly() -> Iterator[None]:
    """Inference mode would hide the operators that others are made of, and autocast would change their dtypes."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ValueError(f"the mask's function {name} cannot be evaluated: {error}") from error


def _mapped(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """As `tree_map_only`, which is many times slower and would take a Value apart."""
    if isinstance(tree, kind):
        return convert(tree)
    if isinstance(tree, (list, tuple)):
        return [_mapped(item, kind, convert) for item in tree]
    return {name: _mapped(item, kind, convert) for name, item in tree.items()} if isinstance(tree, dict) else tree


class _Recorder(TorchDispatchMode):
    """Keeps the operators that depend on the cell. What the others give is a constant."""

    def __init__(self, cell: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.constants: dict[int, Tensor] = {}
        self._tensors: list[Tensor] = []  # alive, so that their ids stay theirs
        self._values: dict[int, Value] = {}
        self._viewed: set[int] = set()
        for number, index in enumerate(cell):
            self._add(index, frozenset([number]))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its callers have, and doing so for each operator is slow

    def varies(self, tensor: Tensor) -> bool:
        return id(tensor) in self._values and bool(self._values[id(tensor)].reads)

    def value_of(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._values:
            self.constants[self._add(tensor, frozenset()).number] = tensor
        return self._values[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise ValueError("it draws random numbers; draw them beforehand, and index them")
        values: list[Value | None] = []
        _mapped((args, kwargs), Tensor, lambda tensor: values.append(self._values.get(id(tensor))))
        reads = frozenset().union(*[value.reads for value in values if value is not None])
        if func._schema.is_mutable and (reads or id(args[0]) in self._values):
            return self._change(name, func, args, kwargs)
        if reads and torch.Tag.data_dependent_output in func.tags:
            raise ValueError(READS_VALUE)
        if reads and torch.Tag.dynamic_output_shape in func.tags and not _indexes_by_integers(func, args):
            raise ValueError(f"the shape that {name} gives may differ between cells")
        result = func(*args, **kwargs)
        if func.is_view:
            self._viewed.update(map(id, (args[0], *tree_leaves(result))))
        if reads and not name.startswith("new_") and not name.endswith("_like"):
            arguments, keywords = _mapped((args, kwargs), Tensor, self.value_of)
            outputs = result if isinstance(result, (list, tuple)) else (result,)
            self.steps.append(Step(func, arguments, keywords, tuple([self._add(output, reads) for output in outputs])))
        return result

    def _change(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        """From here on the tensor stands for a new value. Its memory stays as it is, since it may be a constant."""
        target: Tensor = args[0]
        twin = getattr(getattr(aten, name.removesuffix("_"), None), func._overloadname, None)
        is_shared = id(target) in self._viewed or target._is_view()
        if twin is None or twin is func or is_shared:
            raise ValueError(f"it writes to a tensor with {name}; compute a new one instead")
        changed = self.__torch_dispatch__(twin, (), args, kwargs)
        if changed.dtype != target.dtype:
            changed = self.__torch_dispatch__(aten._to_copy.default, (), (changed,), {"dtype": target.dtype})
        if not (value := self.value_of(changed)).reads:
            raise ValueError(f"it writes with {name} to a tensor that it has used; compute a new one instead")
        self._tensors.append(target)
        self._values[id(target)] = value
        return target

    def _add(self, tensor: Tensor, reads: frozenset[int]) -> Value:
        value = self._values[id(tensor)] = Value(len(self._tensors), reads, tensor.dtype, tuple(tensor.shape))
        self._tensors.append(tensor)
        return value


def _indexes_by_integers(func: Any, args: Any) -> bool:
    return func is aten.index.Tensor and all(i is None or i.dtype in (torch.int32, torch.int64) for i in args[1])
