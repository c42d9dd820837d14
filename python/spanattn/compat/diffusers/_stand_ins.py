"""Our functions in place of the two through which diffusers' models reach attention.

Only the names inside diffusers' own modules are replaced. Until something is registered or listens, both functions
call the originals.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn import functional

from spanattn.compat._video import LARGEST_HEAD
from spanattn.compat.sdpa import attend_as_pytorch, is_sharded


class Call(NamedTuple):
    q: Tensor  # [B, S, H, D], as are k and v
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    parallel_config: Any = None
    is_dispatched: bool = True

    def cells(self) -> Tensor | None:
        """The mask with four axes. Only the dispatcher takes `[B, Sk]`."""
        mask = self.attn_mask
        if mask is None or mask.dim() == 4 or hasattr(mask, "variant"):
            return mask
        is_of_keys = self.is_dispatched and mask.shape == self.k.shape[:2]
        return mask[:, None, None] if is_of_keys else mask.view(*[1] * (4 - mask.dim()), *mask.shape)


# It returns the call's result, or None to leave the call to others.
Listener = Callable[[Call], Tensor | None]


class _Layer(threading.local):
    """The attention layer that this thread is running."""

    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()


layer = _Layer()
registered = SimpleNamespace(precision=None)


def skips_scores() -> bool:
    """Perturbed-attention guidance makes attention return its values, by a mode that knows only PyTorch's function."""
    if not torch._C._len_torch_function_stack():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ == "AttentionScoreSkipFunctionMode" for mode in modes)


@_disable_dynamo
def _tell(call: Call) -> Tensor | None:
    results = [listener(call) for listener in layer.listeners]
    return None if skips_scores() else next((result for result in results if result is not None), None)


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    if layer.listeners:
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        if (out := _tell(Call(q, k, v, attn_mask, dropout_p, is_causal, scale, is_dispatched=False))) is not None:
            return out.transpose(1, 2)
    is_ours = registered.precision is not None and max(query.shape[-1], value.shape[-1]) <= LARGEST_HEAD
    if is_ours and not (skips_scores() or is_sharded(query, key, value)):
        return attend_as_pytorch(*arguments, scale, enable_gqa, registered.precision)
    return functional.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)


def _in_front_of(dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def dispatch_attention_fn(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Tensor:
        call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, keywords.get("parallel_config"))
        if layer.listeners and (out := _tell(call)) is not None:
            return out
        return dispatch(query, key, value, attn_mask, dropout_p, is_causal, scale, *arguments, **keywords)

    return dispatch_attention_fn


def _of_functional(name: str) -> Any:
    return getattr(functional, name)


@cache
def install() -> None:
    for package in ("attention_processor", "controlnets", "transformers"):
        importlib.import_module(f"diffusers.models.{package}")
    dispatcher = importlib.import_module("diffusers.models.attention_dispatch")
    ours = ModuleType(f"{__name__}.functional")
    # The other names are looked up at each use, since libraries that offload or quantise patch them.
    vars(ours).update(scaled_dot_product_attention=_scaled_dot_product_attention, __getattr__=_of_functional)
    sys.modules[ours.__name__] = ours  # the compiler imports a module by its name
    dispatch = _in_front_of(dispatcher.dispatch_attention_fn)
    for name, module in list(sys.modules.items()):
        if name.startswith("diffusers.models.") and module is not dispatcher:
            names = vars(module)
            if names.get("F") is functional:
                names["F"] = ours
            if names.get("dispatch_attention_fn") is dispatcher.dispatch_attention_fn:
                names["dispatch_attention_fn"] = dispatch
