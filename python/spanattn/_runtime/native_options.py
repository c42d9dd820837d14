"""Writing `Options` into a `spanattn_call`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spanattn._runtime import abi
from spanattn._runtime.options import FIELDS, Field, Options
from spanattn._runtime.views import dtype_code, set_view

_Writer = Callable[[abi.Call, str, Any], None]


def set_options(struct: abi.Call, options: Options) -> None:
    """An option's default is the struct's zero."""
    for (name, default, write), value in zip(_WRITERS, options, strict=True):
        if value is not default:
            write(struct, name, value)


def _set_scale(struct: abi.Call, _name: str, scale: float | Tensor) -> None:
    struct.has_scale, struct.scale = 1, float(scale)


def _set_out_dtype(struct: abi.Call, name: str, dtype: torch.dtype) -> None:
    struct.out.dtype = dtype_code(name, dtype)


def _set_choice(choices: Mapping[str, int], struct: abi.Call, name: str, choice: str) -> None:
    if choice not in choices:
        raise ValueError(f"{name} is {choice!r}; this version has {', '.join(choices)}")
    setattr(struct, name, choices[choice])


# The others go to the struct's field of their own name.
_IRREGULAR: dict[str, _Writer] = {"scale": _set_scale, "scale_tensor": _set_scale, "out_dtype": _set_out_dtype}


def writer_of(field: Field) -> _Writer:
    if field.name in _IRREGULAR:
        return _IRREGULAR[field.name]
    if not hasattr(abi.Call, field.name):  # ctypes would take it for an attribute, which the library never sees
        raise TypeError(f"the option {field.name} has no field in spanattn_call")
    return set_view if field.kind is Tensor else partial(_set_choice, field.choices) if field.kind is str else setattr


_WRITERS = [(field.name, field.default, writer_of(field)) for field in FIELDS]
