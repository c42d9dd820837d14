"""Copies of a mask's tensors, which later writes to the caller's do not reach."""

from typing import Any

import torch
from torch import Tensor

from spanattn._runtime.streams import unexpanded
from spanattn._runtime.views import need_memory


def snapshot(tensor: Tensor) -> Tensor:
    """Broadcast axes stay broadcast, and gradients reach the original."""
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return transformed_copy(tensor)
    if tensor.requires_grad or torch.compiler.is_compiling():
        return snapshot_operator(tensor)
    return _checked_copy(tensor)


def snapshot_operator(tensor: Tensor) -> Tensor:
    copy: Tensor = torch.ops.spanattn.snapshot(tensor)
    return copy


def transformed_copy(tensor: Tensor) -> Tensor:
    """Under `torch.func`, where a tensor does not tell whether an outer transform wants its gradient."""
    return tensor.clone() if tensor.is_floating_point() else _copy(tensor)


def _checked_copy(tensor: Tensor) -> Tensor:
    need_memory("a tensor of the mask", tensor)
    return _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    source = unexpanded(tensor)
    return source.clone() if source is tensor else source.clone().expand(tensor.shape).detach()


def _backward(_: Any, gradient: Tensor) -> Tensor:
    return gradient


# An operator of our own, because compilers remove a clone, or put it off until the backward pass.
_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define("snapshot(Tensor tensor) -> Tensor")
_registry.impl("snapshot", _checked_copy, "CompositeExplicitAutograd")
_registry.impl("snapshot", torch.library.fallthrough_kernel, "Negative")  # the copy resolves a negated view
torch.library.register_fake("spanattn::snapshot", _copy, lib=_registry)
torch.library.register_autograd("spanattn::snapshot", _backward, lib=_registry)
