"""The operators that compiled and traced code calls, and the autograd formula that eager calls share with them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spanattn._ops.modes import is_recorded, refuse_second_derivative
from spanattn._ops.negation import implement
from spanattn._runtime import passes
from spanattn._runtime.options import Options, lse_dtype
from spanattn._runtime.passes import Keeps
from spanattn._runtime.results import Results
from spanattn.masks._geometry import Extent
from spanattn.masks._placement import Placement
from spanattn.masks._snapshot import snapshot_operator
from spanattn.masks._terms import DENSE, OWNED, Term, decode, encode, map_tensors

MASK_AND_OPTIONS = (
    "SymInt[] mask_code, Tensor[] mask_tensors, Tensor? bias, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? dropout_seed, float? scale, float softcap, float dropout_p, bool deterministic, ScalarType? out_dtype, "
    "str? backend, Tensor? scale_tensor=None"
)
_OPTION_TENSORS = 4
_RECORDED_RESULTS = 5  # the first of `Results`

_registry = torch.library.Library("spanattn", "FRAGMENT")
# The results are out, lse, and lse in the two parts that the backward pass reads.
_registry.define(f"attention(Tensor q, Tensor k, Tensor v, {MASK_AND_OPTIONS}) -> (Tensor, Tensor, Tensor)")
# What `attention` becomes where autograd records it. The last results are out_residual and weight_excess, or empty.
_registry.define(
    f"recorded_attention(Tensor q, Tensor k, Tensor v, {MASK_AND_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
# `wanted` is for bias, sinks and each dense mask; the result is dq, dk, dv and the wanted gradients.
_registry.define(
    "attention_backward(Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor lse_parts, bool[] wanted, "
    f"Tensor q, Tensor k, Tensor v, {MASK_AND_OPTIONS}, *, Tensor? out_residual=None, Tensor? weight_excess=None) "
    "-> Tensor[]"
)


def _forward(
    keeps: Keeps, q: Tensor, k: Tensor, v: Tensor, code: list[int], tensors: list[Tensor], *options: Any
) -> Results:
    placement = Placement(decode(code, tensors), Extent.of(q, k), q.device) if code else None
    return passes.forward(q, k, v, placement, Options(*options), need_lse=True, keeps=keeps)


def _attention(*inputs: Any) -> tuple[Tensor | None, ...]:
    return _forward(Keeps.LSE_PARTS, *inputs)[:3]


def attention_fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=Options(*rest[2:]).out_dtype)
    lse = q.new_empty(q.shape[:-1], dtype=lse_dtype(q.dtype))
    return out, lse, q.new_empty((*lse.shape, 2), dtype=torch.float32)


def _attention_under_autograd(keyset: torch.DispatchKeySet, *inputs: Any) -> Any:
    """Chosen at each run, so that inference keeps nothing, however the program was exported."""
    q, k, v, code, tensors, *options = inputs
    if is_recorded(q, k, v, *tensors, *(option for option in options if isinstance(option, Tensor))):
        return torch.ops.spanattn.recorded_attention(q, k, v, code, _snapshots(code, tensors), *options)[:3]
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.spanattn.attention.default.redispatch(keyset & torch._C._after_autograd_keyset, *inputs)


def _snapshots(code: list[int], tensors: list[Tensor]) -> list[Tensor]:
    """So that the backward pass finds the mask's tensors as they are now."""

    def own(term: Term) -> Term:
        is_owned = term.kind == DENSE and term.numbers[0] == OWNED
        return term if is_owned else map_tensors([term], lambda _, tensor: snapshot_operator(tensor))[0]

    return encode([own(term) for term in decode(code, tensors)])[1]


def _recorded_attention(q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    results = _forward(Keeps.ROUNDING_TOO, q, *rest)
    if results.weight_excess is None:  # `portable` keeps none, but the compiler expects what the fake gave
        results = results.with_room_for_rounding(q.dtype)
        for tensor in results[3:]:
            if tensor is not None:
                tensor.zero_()
    return _as_tensors(results)


def _recorded_attention_fake(q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _as_tensors(Results(*attention_fake(q, *rest)).with_room_for_rounding(q.dtype))


def _as_tensors(results: Results) -> tuple[Tensor, ...]:
    return tuple(results.out.new_empty(0) if tensor is None else tensor for tensor in results[:_RECORDED_RESULTS])


def _attention_backward(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    parts: Tensor,
    wanted: list[bool],
    *inputs: Any,
    **rounding: Tensor | None,
) -> list[Tensor]:
    q, k, v, code, tensors, *options = inputs
    placement = Placement(decode(code, tensors), Extent.of(q, k), q.device)
    saved = passes.Saved(q, k, v, Results(out, lse, parts, **rounding))
    gradients = passes.backward((dout, dlse), saved, placement, Options(*options), wanted)
    # A dense mask may lie on the host.
    return [grad.to(tensor.device) for grad, tensor in zip(gradients, _differentiated(wanted, inputs), strict=True)]


def _attention_backward_fake(*arguments: Any, **_rounding: Tensor | None) -> list[Tensor]:
    wanted, *inputs = arguments[5:]
    return [tensor.new_empty(tensor.shape) for tensor in _differentiated(wanted, inputs)]


def _differentiated(wanted: Sequence[bool], inputs: Sequence[Any]) -> list[Tensor]:
    q, k, v, code, tensors, *rest = inputs
    optional = passes.learnable_tensors(Options(*rest), decode(code, tensors))
    return [q, k, v, *(t for t, is_wanted in zip(optional, wanted, strict=True) if is_wanted and t is not None)]


def _save(ctx: Any, inputs: Sequence[Any], results: Sequence[Tensor | None]) -> None:
    q, k, v, code, tensors, *options, scale_tensor = inputs
    ctx.code, ctx.numbers = code, options[_OPTION_TENSORS:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*results, q, k, v, scale_tensor, *options[:_OPTION_TENSORS], *tensors)


def _gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, needs: Sequence[bool], is_eager: bool = False
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """Those of (q, k, v, bias, sinks), and those of the mask's tensors. `needs` is for bias, sinks and the latter."""
    refuse_second_derivative("spanattn.attention")
    out, lse, parts, residual, excess, q, k, v, scale_tensor, *rest = ctx.saved_tensors
    options, tensors = (*rest[:_OPTION_TENSORS], *ctx.numbers, scale_tensor), rest[_OPTION_TENSORS:]
    terms = decode(ctx.code, tensors)
    is_dense = [term.kind == DENSE for term in terms for tensor in term.tensors if tensor is not None]
    wanted = [need for need, is_listed in zip(needs, (True, True, *is_dense), strict=True) if is_listed]
    dout = torch.zeros_like(out) if dout is None else dout
    if not is_eager:
        dq, dk, dv, *others = torch.ops.spanattn.attention_backward(
            dout,
            dlse,
            out,
            lse,
            parts,
            wanted,
            q,
            k,
            v,
            ctx.code,
            tensors,
            *options,
            out_residual=residual,
            weight_excess=excess,
        )
    else:
        placement = ctx.placement or (Placement(terms, Extent.of(q, k), q.device) if terms else None)
        saved = passes.Saved(q, k, v, Results(out, lse, parts, residual, excess))
        dq, dk, dv, *others = passes.backward((dout, dlse), saved, placement, Options(*options), wanted)
    dbias, dsinks, *dmask = [others.pop(0) if need else None for need in needs]
    return [dq, dk, dv, dbias, dsinks], dmask


def _save_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[2:])
    _save(ctx, inputs, [*output[:3], *(tensor if tensor.dim() > 1 else None for tensor in output[3:])])


def _operator_backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> tuple[Any, ...]:
    mask_needs, bias_need, _slopes_need, sinks_need, *other_needs = ctx.needs_input_grad[4:]
    (dq, dk, dv, dbias, dsinks), dmask = _gradients(ctx, dout, dlse, [bias_need, sinks_need, *(mask_needs or ())])
    return dq, dk, dv, None if ctx.code else [], dmask, dbias, None, dsinks, *[None] * len(other_needs)


implement(_registry, "attention", _attention)
_registry.impl("attention", _attention_under_autograd, "Autograd", with_keyset=True)
implement(_registry, "recorded_attention", _recorded_attention)
implement(_registry, "attention_backward", _attention_backward)
torch.library.register_fake("spanattn::attention", attention_fake, lib=_registry)
torch.library.register_fake("spanattn::recorded_attention", _recorded_attention_fake, lib=_registry)
torch.library.register_fake("spanattn::attention_backward", _attention_backward_fake, lib=_registry)
torch.library.register_autograd(
    "spanattn::recorded_attention", _operator_backward, setup_context=_save_operator, lib=_registry
)


class _EagerAttention(torch.autograd.Function):
    """The operator's formula round a placed mask, which an operator cannot take, so that layers share its plans."""

    @staticmethod
    def forward(
        ctx: Any, placement: Placement | None, options: Options, lse_by_head: bool, *inputs: Any
    ) -> tuple[Tensor | None, ...]:
        q, k, v = inputs[:3]
        results = passes.forward(
            q, k, v, placement, options, need_lse=True, keeps=Keeps.ROUNDING_TOO, lse_by_head=lse_by_head
        )
        _save(ctx, (q, k, v, *encode(placement.terms if placement else ()), *options), results[:_RECORDED_RESULTS])
        ctx.placement = placement and placement.if_kept()
        return results[:2]

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        # Compiled autograd needs the operator.
        gradients, dmask = _gradients(ctx, dout, dlse, ctx.needs_input_grad[6:], not torch.compiler.is_compiling())
        return None, None, None, *gradients, *dmask


def eager_attention(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options, lse_by_head: bool
) -> tuple[Tensor, Tensor]:
    _, tensors = encode(placement.terms if placement else ())
    out, lse = _EagerAttention.apply(  # type: ignore[no-untyped-call]
        placement, options, lse_by_head, q, k, v, options.bias, options.sinks, *tensors
    )
    return out, lse
