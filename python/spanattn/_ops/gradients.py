"""Attention's autograd formula, which eager calls share with the operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spanattn._runtime import passes
from spanattn._runtime.calls import PlacedCall, learnable_tensors
from spanattn._runtime.modes import refuse_second_derivative
from spanattn._runtime.options import FIELDS, LEARNABLE, Options
from spanattn._runtime.placing import place_terms
from spanattn._runtime.results import Results, Wanted
from spanattn.masks._terms import DENSE, decode, encode

RECORDED_RESULTS = 5  # the first of `Results`

# Compiled autograd traces the formula, and older compilers cannot read a named tuple's fields.
_OPTION_NAMES = Options._fields
_TENSOR_OPTIONS = tuple(n for n, field in enumerate(FIELDS) if field.kind is Tensor)


def _save(ctx: Any, inputs: Sequence[Any], results: Sequence[Tensor | None]) -> None:
    """`inputs` are the operator's. No tensor stays on `ctx` itself, where checkpointing could not free it."""
    q, k, v, ctx.code, mask_tensors, *options = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*results, q, k, v, *[options[n] for n in _TENSOR_OPTIONS], *mask_tensors)
    for n in _TENSOR_OPTIONS:
        options[n] = None
    ctx.options = options


def gradients_of(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, needs: Sequence[bool], is_eager: bool = False
) -> list[Tensor | None]:
    """Those of q, k and v, and one for each of `needs`: the learnable options, and then the mask's tensors."""
    refuse_second_derivative("spanattn.attention")
    out, lse, lse_parts, residual, excess, q, k, v, *tensors = ctx.saved_tensors
    options, mask_tensors = list(ctx.options), tensors[len(_TENSOR_OPTIONS) :]
    for saved, n in enumerate(_TENSOR_OPTIONS):
        options[n] = tensors[saved]
    terms = decode(ctx.code, mask_tensors)
    is_dense = [term.kind == DENSE for term in terms for tensor in term.tensors if tensor is not None]
    wanted = [need for need, is_listed in zip(needs, [True] * len(LEARNABLE) + is_dense, strict=True) if is_listed]
    dout = torch.zeros_like(out) if dout is None else dout
    if is_eager:
        if ctx.placement is None:
            call = place_terms(q, k, v, terms, Options(*options))
        else:
            call = PlacedCall(q, k, v, ctx.placement, Options(*options))
        results = Results(out, lse, lse_parts, residual, excess)
        dq, dk, dv, *others = passes.backward(call, results, dout, dlse, wanted=wanted)
    else:
        named = {name: options[n] for n, name in enumerate(_OPTION_NAMES)}
        dq, dk, dv, *others = torch.ops.spanattn.attention_backward(
            *(dout, dlse, out, lse, lse_parts, wanted, q, k, v, ctx.code, mask_tensors),
            out_residual=residual,
            weight_excess=excess,
            **named,
        )
    return [dq, dk, dv, *[others.pop(0) if need else None for need in needs]]


def save_for_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[2:])
    _save(ctx, inputs, [*output[:3], *(tensor if tensor.dim() > 1 else None for tensor in output[3:])])


def operator_backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> tuple[Any, ...]:
    mask_needs, *option_needs = ctx.needs_input_grad[4:]
    given = _OPTION_NAMES[: len(option_needs)]  # torch leaves out the last ones if they have their defaults
    needs = [option_needs[given.index(name)] for name in LEARNABLE]
    dq, dk, dv, *others = gradients_of(ctx, dout, dlse, [*needs, *(mask_needs or ())])
    doptions = [others[LEARNABLE.index(name)] if name in LEARNABLE else None for name in given]
    return dq, dk, dv, None if ctx.code else [], others[len(LEARNABLE) :], *doptions


class _EagerAttention(torch.autograd.Function):
    """The operator's formula round a placed mask, which an operator cannot take, so that layers share its plans.

    The tensors are the call's own, listed for autograd: q, k, v, the learnable options and those of the mask.
    """

    @staticmethod
    def forward(
        ctx: Any, call: PlacedCall, wanted: Wanted, code: list[int], *tensors: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        results = passes.forward(call, wanted)
        _save(ctx, (*tensors[:3], code, tensors[3 + len(LEARNABLE) :], *call.options), results[:RECORDED_RESULTS])
        ctx.placement = call.placement and call.placement.if_kept()
        return results[:2]

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        # Compiled autograd needs the operator.
        return (
            None,
            None,
            None,
            *gradients_of(ctx, dout, dlse, ctx.needs_input_grad[6:], not torch.compiler.is_compiling()),
        )


def recorded_forward(call: PlacedCall, lse_by_head: bool) -> tuple[Tensor, Tensor]:
    q, k, v, placement, options, _ = call
    code, mask_tensors = encode(placement.terms if placement else ())
    wanted = Wanted(lse=True, lse_by_head=lse_by_head, lse_parts=True, rounding=True)
    out, lse = _EagerAttention.apply(  # type: ignore[no-untyped-call]
        call, wanted, code, q, k, v, *learnable_tensors(options, ()), *mask_tensors
    )
    return out, lse
