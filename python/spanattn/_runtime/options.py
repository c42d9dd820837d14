"""What a call asks for besides q, k, v, the mask and where its keys lie.

An option is declared here alone. Its field's name, type and default say how a keyword is read, how the operators take
it, what autograd saves, and which field of `spanattn_call` receives it.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from spanattn._runtime.abi import BACKEND_IDS, constants

Precision = Literal["full", "8bit"]
PRECISIONS = constants(get_args(Precision))
CacheLayout = Literal["plain", "split", "flash_mla"]


class Axes(Enum):
    """What a tensor's axes run over, and so how a part of the problem takes its share."""

    CELLS = auto()  # it broadcasts to [B, H, Sq, Sk]
    HEADS = auto()  # its last axis is the query heads; callers may give a list, or a tensor on the host
    KEY_HEADS = auto()  # it broadcasts to [sequences, Hk]; callers may give the same, or a number
    NONE = auto()


class Options(NamedTuple):
    """Exported programs hold these names, their order and their defaults, so a new one goes at the end.

    A tensor is annotated with its axes, and a string with the library's number for each choice.
    """

    bias: Annotated[Tensor | None, Axes.CELLS] = None
    alibi_slopes: Annotated[Tensor | None, Axes.HEADS] = None
    sinks: Annotated[Tensor | None, Axes.HEADS] = None
    dropout_seed: Annotated[Tensor | None, Axes.NONE] = None  # one int64 on q's device, given whenever dropout_p > 0
    scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    deterministic: bool = False
    out_dtype: torch.dtype | None = None
    backend: Annotated[str | None, BACKEND_IDS] = None
    # Compiled code cannot read a tensor, so it passes this one on the host in place of `scale`.
    scale_tensor: Annotated[Tensor | None, Axes.NONE] = None
    precision: Annotated[Precision, PRECISIONS] = "full"
    k_scale: Annotated[Tensor | None, Axes.KEY_HEADS] = None
    v_scale: Annotated[Tensor | None, Axes.KEY_HEADS] = None
    cache_layout: Annotated[CacheLayout, constants(get_args(CacheLayout))] = "plain"

    def need_gradients(self, k: Tensor) -> None:
        """For a call that autograd records."""
        if k.dtype == torch.float8_e4m3fn or self.cache_layout != "plain":
            raise ValueError(
                "an input requires gradients, but a call with float8 keys or a cache_layout is forward only; "
                "make it under torch.no_grad()"
            )
        if self.precision == "8bit":
            raise ValueError(
                'precision is "8bit", which has no backward pass, but an input requires gradients; '
                'make the call under torch.no_grad(), or use "full"'
            )

    def read_scale(self) -> float | None:
        return self.scale if self.scale_tensor is None else float(self.scale_tensor)

    def in_use(self) -> set[str]:
        """The names of those that differ from their defaults."""
        return {
            name
            for name, value, default in zip(self._fields, self, DEFAULT_OPTIONS, strict=True)
            if (value is not None if default is None else value != default)
        }


class Field(NamedTuple):
    name: str
    kind: type  # of a value that is not None
    default: Any
    axes: Axes | None
    choices: Mapping[str, int]


def fields_of(record: Any) -> tuple[Field, ...]:
    fields = []
    for name, hint in get_type_hints(record, include_extras=True).items():
        hint, note = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
        default = record._field_defaults[name]
        kind = get_args(hint)[0] if default is None else type(default)
        if (kind is Tensor) != isinstance(note, Axes) or (kind is str) != isinstance(note, Mapping):
            raise TypeError(
                f"the option {name} is annotated with {note}; a tensor needs its axes, a string its choices"
            )
        fields.append(Field(name, kind, default, note if kind is Tensor else None, note if kind is str else {}))
    return tuple(fields)


DEFAULT_OPTIONS = Options()
FIELDS = fields_of(Options)
# Those that can take a gradient. The backward operator lists them in this order, which exported programs hold too.
LEARNABLE = ("bias", "sinks")


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
