"""Compiles and launches kernels.

Triton's own launcher compiles again whenever an integer becomes 1 or a multiple of 16, as lengths do. So this one
gives the compiler a signature that says nothing of any integer but the strides of vectors.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource

from spanattn.triton._records import Config, RowTerms, Vectors

F = TypeVar("F", bound=Callable[..., Any])

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
_SCALARS = {int: "i64", float: "fp32", type(None): "constexpr"}
_LOAD_BYTES = 16
# Below this, the offsets inside a tile fit 32 bits.
_LONG_STRIDE = 1 << 21
_compiled: dict[object, Any] = {}


def jit(function: F) -> F:
    """`triton.jit`, through which the type checker still sees the function."""
    return cast(F, triton.jit(function))


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]  # all but the last
    config: Config


class _Known(NamedTuple):
    """A type, and what the compiler may assume of the value."""

    kind: str
    divisor: int


def run(launch: Launch, device: torch.device) -> None:
    kernel, programs, arguments, config = launch
    if not programs:
        return
    if device.type == "cpu":  # the interpreter
        kernel[(programs,)](*arguments, config)
        return
    key = (kernel.fn, device, config, _type_of(arguments))
    with torch.get_device_module(device).device(device.index):
        if (compiled := _compiled.get(key)) is None:
            compiled = _compiled[key] = compile_for(launch, triton.runtime.driver.active.get_current_target())
        compiled[(programs, 1, 1)](*arguments, config)


def compile_for(launch: Launch, target: Any) -> Any:
    """Needs no GPU."""
    kernel, _, arguments, config = launch
    types = _type_of(arguments)
    # A shape may hold only Triton's own constants.
    wrapped = Config(**{name: triton.language.constexpr(value) for name, value in vars(config).items()})
    constants: dict[tuple[int, ...], Any] = {(len(arguments),): wrapped}
    attributes = {}
    for path, value, kind in _leaves(arguments, types):
        if kind == "constexpr":
            constants[path] = value
        elif isinstance(kind, _Known):
            attributes[path] = [["tt.divisibility", kind.divisor]]
    signature = dict(zip(kernel.arg_names, (*_signature(arguments, types), "constexpr"), strict=True))
    # Fusing a score's scaling with the subtraction of its peak would round the two differently, and huge ones overflow.
    options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": False}
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target, options)


def _type_of(value: Any) -> Any:
    if isinstance(value, Vectors):
        return _type_of_vectors(value)
    if isinstance(value, RowTerms):
        return (*[_Known("*fp32", _LOAD_BYTES)] * 3, "i64", "i64")
    if isinstance(value, tuple):
        return tuple([_SCALARS.get(type(field)) or _type_of(field) for field in value])
    return _POINTERS[value.dtype]


def _type_of_vectors(vectors: Vectors) -> tuple[Any, ...]:
    data: Tensor = vectors.data
    pointer, unit = _POINTERS[data.dtype], _LOAD_BYTES // data.itemsize
    if vectors.channel != 1 or vectors.token >= _LONG_STRIDE:
        return pointer, "i64", "i64", "i64", "i64"
    if data.data_ptr() % _LOAD_BYTES or (vectors.batch | vectors.token | vectors.head) % unit:
        return pointer, "i64", "i32", "i64", "constexpr"
    return _Known(pointer, _LOAD_BYTES), _Known("i64", unit), _Known("i32", unit), _Known("i64", unit), "constexpr"


def _leaves(value: Any, kind: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any, Any]]:
    if isinstance(value, tuple):
        for index, pair in enumerate(zip(value, kind, strict=True)):
            yield from _leaves(*pair, (*path, index))
    else:
        yield path, value, kind


def _signature(value: Any, kind: Any) -> Any:
    """Triton learns the fields' names from tuples of the arguments' own classes."""
    if not isinstance(value, tuple):
        return kind.kind if isinstance(kind, _Known) else kind
    return tuple.__new__(type(value), map(_signature, value, kind))
