"""LightX2V's attention back ends and ring helpers. Only `register` needs LightX2V."""

import importlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from spanattn.compat.lightx2v._backends import (
    DenseAttnWeight,
    NbhdAttnWeight,
    OriginalNbhdAttnWeight,
    PaddedAttnWeight,
    SparseOperator,
    attend,
)
from spanattn.compat.lightx2v._parallel import RingAttnWeight, UlyssesAttnWeight
from spanattn.compat.lightx2v._ring import RingComm, ring_attn_sub, update_out_and_lse

__all__ = [
    "DenseAttnWeight",
    "NbhdAttnWeight",
    "OriginalNbhdAttnWeight",
    "PaddedAttnWeight",
    "RingAttnWeight",
    "RingComm",
    "SparseOperator",
    "UlyssesAttnWeight",
    "attention",
    "register",
    "ring_attn_sub",
    "update_out_and_lse",
]

_ATTENTION_TYPES = ("flash_attn2", "flash_attn3", "sage_attn2", "torch_sdpa", "spanattn")


def _with_eight_bit_twins(*classes: Any) -> dict[str, type]:
    """LightX2V chooses a class by its name, and builds it without arguments."""
    twins = [type(f"{c.__name__}8Bit", (c,), {"name": f"{c.name}_8bit", "precision": "8bit"}) for c in classes]
    return {each.name: each for each in (*classes, *twins)}


_BACKENDS = _with_eight_bit_twins(
    DenseAttnWeight, NbhdAttnWeight, OriginalNbhdAttnWeight, PaddedAttnWeight, RingAttnWeight, UlyssesAttnWeight
)
_OPERATORS = _with_eight_bit_twins(SparseOperator)


def attention(attention_type: str = "flash_attn2", *args: Any, **kwargs: Any) -> Tensor:
    """The old switch. Every type runs the same exact attention, with the arguments of `DenseAttnWeight.apply`."""
    if attention_type not in _ATTENTION_TYPES:
        raise NotImplementedError(f"attention_type is {attention_type!r}; it must be one of {_ATTENTION_TYPES}")
    return attend(None, "full", *args, **kwargs)


def register(config: Mapping[str, Any] | None = None) -> None:
    """Adds the back ends and the sparse operator to LightX2V's registries. Call it before building the model.

    LightX2V gives only its own neighbourhood back ends their settings, so ours take them from `config`, and with them
    the number of frames for calls that have no `grid_sizes`.
    """
    registries = importlib.import_module("lightx2v.utils.registry_factory")
    if config is not None:
        NbhdAttnWeight.configure(config)
        OriginalNbhdAttnWeight.configure(config)
    for name, backend in _BACKENDS.items():
        registries.ATTN_WEIGHT_REGISTER[name] = backend
    for name, operator in _OPERATORS.items():
        registries.SPARSE_OPERATOR_REGISTER[name] = operator
