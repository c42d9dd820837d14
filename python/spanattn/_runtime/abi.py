"""The structs and constants of spanattn.h, read from that file. A test compares their layouts with the compiler's."""

import re
from collections.abc import Iterable
from ctypes import POINTER, Structure, c_char, c_double, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

_HEADER = re.sub(r"/\*.*?\*/", "", Path(__file__).with_name("spanattn.h").read_text(encoding="utf-8"), flags=re.DOTALL)
_BODIES = dict(re.findall(r"typedef struct spanattn_(\w+) \{(.*?)\}", _HEADER, re.DOTALL))
_CONSTANTS = {name.lower(): int(value) for name, value in re.findall(r"SPANATTN_(\w+) =\s+(\d+)", _HEADER)}
_TYPES: dict[str, Any] = {
    "char": c_char,
    "double": c_double,
    "int32_t": c_int32,
    "int64_t": c_int64,
    "size_t": c_size_t,
    "uint32_t": c_uint32,
    **dict.fromkeys(("void*", "uint8_t*", "int32_t*", "spanattn_mask*"), c_void_p),  # these are given as addresses
}


def constants(names: Iterable[str]) -> dict[str, int]:
    """By their names in lower case, without the prefix."""
    return {name: _CONSTANTS[name] for name in names}


HOST, CUDA, OTHER_DEVICE = constants(("host", "cuda", "other_device")).values()
BAD_VALUE, UNSUPPORTED = constants(("bad_value", "unsupported")).values()
BACKEND_IDS = constants(("sm90", "sm80", "cpu", "triton", "portable"))


class Device(Structure): ...


class View(Structure): ...


class Term(Structure): ...


class Mask(Structure): ...


class Gradients(Structure): ...


class Part(Structure): ...


class Call(Structure): ...


class Appending(Structure): ...


class Merging(Structure): ...


class BlockChoice(Structure): ...


class Dispatch(Structure): ...


class Extent(Structure): ...


class TileCounts(Structure): ...


class Fit(Structure): ...


STRUCTS: dict[str, type[Structure]] = {
    "device": Device,
    "tensor": View,
    "term": Term,
    "mask": Mask,
    "gradients": Gradients,
    "part": Part,
    "call": Call,
    "appending": Appending,
    "merging": Merging,
    "block_choice": BlockChoice,
    "dispatch": Dispatch,
    "extent": Extent,
    "tile_counts": TileCounts,
    "fit": Fit,
}
_TYPES |= {f"spanattn_{name}": struct for name, struct in STRUCTS.items()}


def _field(declaration: str) -> tuple[str, Any]:
    kind, name, *length = declaration.replace("const ", "").replace("[", " ").rstrip("]").split()
    element = _TYPES.get(kind) or POINTER(_TYPES[kind.removesuffix("*")])
    return name, element * int(length[0]) if length else element


for _name, _body in _BODIES.items():
    STRUCTS[_name]._fields_ = [_field(declaration) for declaration in _body.split(";")[:-1]]
