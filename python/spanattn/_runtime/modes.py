"""What torch is doing round a call: compiling or tracing it, recording it, or differentiating its gradients."""

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def needs_operator(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether something watches torch's dispatcher, or the tensors have no memory to point to."""
    return (
        torch.compiler.is_compiling()
        or not (type(q) in _PLAIN_TYPES and type(k) in _PLAIN_TYPES and type(v) in _PLAIN_TYPES)
        or q.is_meta
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operation on these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def requires_gradient(tensor: Tensor) -> bool:
    """At any level of `torch.func`, whose wrappers hide the flag of the tensor inside."""
    if tensor.requires_grad:
        return True
    if not _are_functorch_transforms_active() or torch.compiler.is_compiling():  # the cheaper question first
        return False
    return is_functorch_wrapped_tensor(tensor) and requires_gradient(get_unwrapped(tensor))


def refuse_second_derivative(name: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name} has no second derivative; differentiate it without create_graph=True")
