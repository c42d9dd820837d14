"""Attention's gradients under `torch.func`, which runs an operator's autograd kernel once for each transform."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.function import _SingleLevelFunction

from spanattn._ops.gradients import gradients_of, save_for_operator
from spanattn._runtime.calls import learnable_tensors
from spanattn._runtime.options import LEARNABLE, Options
from spanattn.masks._snapshot import transformed_copy

_FIRST_LEARNABLE = 5  # of the function's arguments


def transformed_attention(
    q: Tensor, k: Tensor, v: Tensor, code: list[int], tensors: list[Tensor], options: Options
) -> Any:
    if sum(level.key() == TransformType.Grad for level in get_interpreter_stack()) > 1:
        raise RuntimeError("spanattn.attention has no second derivative; call it inside one grad, vjp or jacrev")
    with enable_single_level_autograd_function():
        learnable = learnable_tensors(options, ())
        return _AtOneLevel.apply(code, options, q, k, v, *learnable, *tensors)  # type: ignore[attr-defined]


class _AtOneLevel(_SingleLevelFunction):
    """The tensors after v are the learnable options, and those of the mask."""

    @staticmethod
    def forward(ctx: Any, code: list[int], options: Options, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> Any:
        # Autograd outside the transform records the call too.
        with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():
            inputs = (q, k, v, code, [transformed_copy(tensor) for tensor in tensors[len(LEARNABLE) :]], *options)
            results = torch.ops.spanattn.recorded_attention(*inputs)
        save_for_operator(ctx, inputs, results)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        # A transform always asks for a graph of its gradients, whether or not anything differentiates them.
        with torch.no_grad():
            gradients = gradients_of(ctx, dout, dlse, ctx.needs_input_grad[_FIRST_LEARNABLE:])
        sources = [tensor for tensor in (ctx.saved_tensors[0], dout, dlse) if tensor is not None]
        return None, None, *(g if g is None else _LastDerivative.apply(g, *sources) for g in gradients)  # type: ignore[no-untyped-call]


class _LastDerivative(torch.autograd.Function):
    """Ties a gradient to `out` and its gradients, so that a second derivative raises instead of being zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *_sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("spanattn.attention has no second derivative")
