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
_BACKENDS = (
    DenseAttnWeight,
    NbhdAttnWeight,
    OriginalNbhdAttnWeight,
    PaddedAttnWeight,
    RingAttnWeight,
    UlyssesAttnWeight,
)


def attention(attention_type: str = "flash_attn2", *args: Any, **kwargs: Any) -> Tensor:
    """The old switch. Every type runs the same exact attention, with the arguments of `DenseAttnWeight.apply`."""
    if attention_type not in _ATTENTION_TYPES:
        raise NotImplementedError(f"attention_type is {attention_type!r}; it must be one of {_ATTENTION_TYPES}")
    return attend(None, *args, **kwargs)


def register(config: Mapping[str, Any] | None = None) -> None:
    """Adds the back ends and the sparse operator to LightX2V's registries. Call it before building the model.

    LightX2V gives only its own neighbourhood back ends their settings, so ours take them from `config`, and with them
    the number of frames for calls that have no `grid_sizes`.
    """
    registries = importlib.import_module("lightx2v.utils.registry_factory")
    if config is not None:
        NbhdAttnWeight.configure(config)
        OriginalNbhdAttnWeight.configure(config)
    for backend in _BACKENDS:
        registries.ATTN_WEIGHT_REGISTER[backend.name] = backend
    registries.SPARSE_OPERATOR_REGISTER[SparseOperator.name] = SparseOperator
