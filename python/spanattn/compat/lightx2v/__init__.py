"""LightX2V's attention back ends and ring helpers. Only `plug_in` and `register` need LightX2V."""

import importlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from spanattn.compat._on_import import register_with_lightx2v_on_import
from spanattn.compat.lightx2v._backends import DenseAttnWeight, PaddedAttnWeight, SparseOperator, attend
from spanattn.compat.lightx2v._dynamic import with_our_operators
from spanattn.compat.lightx2v._parallel import RingAttnWeight, UlyssesAttnWeight
from spanattn.compat.lightx2v._ring import RingComm, ring_attn_sub, update_out_and_lse
from spanattn.compat.lightx2v._video_backends import NbhdAttnWeight, OriginalNbhdAttnWeight, RadialAttnWeight

__all__ = [
    "DenseAttnWeight",
    "NbhdAttnWeight",
    "OriginalNbhdAttnWeight",
    "PaddedAttnWeight",
    "RadialAttnWeight",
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
    twins: list[Any] = [
        type(f"{c.__name__}8Bit", (c,), {"name": f"{c.name}_8bit", "precision": "8bit"}) for c in classes
    ]
    return {each.name: each for each in (*classes, *twins)}


_BACKENDS = _with_eight_bit_twins(
    DenseAttnWeight,
    NbhdAttnWeight,
    OriginalNbhdAttnWeight,
    RadialAttnWeight,
    PaddedAttnWeight,
    RingAttnWeight,
    UlyssesAttnWeight,
)
_OPERATORS = _with_eight_bit_twins(SparseOperator)


def attention(attention_type: str = "flash_attn2", *args: Any, **kwargs: Any) -> Tensor:
    """The old switch. Every type runs the same exact attention, with the arguments of `DenseAttnWeight.apply`."""
    if attention_type not in _ATTENTION_TYPES:
        raise NotImplementedError(f"attention_type is {attention_type!r}; it must be one of {_ATTENTION_TYPES}")
    return attend(None, "full", *args, **kwargs)


def plug_in() -> None:
    """LightX2V calls this as it starts, before it may be imported. Its sparse operators' registry comes only later."""
    platform = importlib.import_module("lightx2v_platform.registry_factory")
    for name, backend in _BACKENDS.items():
        platform.PLATFORM_ATTN_WEIGHT_REGISTER[name] = backend
    register_with_lightx2v_on_import()


def register(config: Mapping[str, Any] | None = None) -> None:
    """Adds the back ends and the sparse operator to LightX2V's registries, as the plug-in does.

    The sparse back ends read `config` in calls that do not bring their own settings and number of frames.
    """
    registries = importlib.import_module("lightx2v.utils.registry_factory")
    if config is not None:
        for sparse in (NbhdAttnWeight, OriginalNbhdAttnWeight, RadialAttnWeight):
            sparse.configure(config)
    backends = registries.ATTN_WEIGHT_REGISTER
    for name, backend in _BACKENDS.items():
        backends[name] = backend
    # Early versions have neither of these.
    if "dynamic_sparse_attn" in backends and isinstance(backends["dynamic_sparse_attn"], type):
        backends["dynamic_sparse_attn"] = with_our_operators(backends["dynamic_sparse_attn"])
    for name, operator in _OPERATORS.items():
        getattr(registries, "SPARSE_OPERATOR_REGISTER", {})[name] = operator
