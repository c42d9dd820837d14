"""The attention operators, which compiled and traced code calls. A mask travels as integers and tensors."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from spanattn._ops import max_scores  # noqa: F401 (an exported program may call its operator)
from spanattn._ops.flops import register_flop_formulas
from spanattn._ops.gradients import RECORDED_RESULTS, operator_backward, save_for_operator
from spanattn._ops.negation import implement
from spanattn._ops.schemas import attention_schemas
from spanattn._ops.transforms import transformed_attention
from spanattn._ops.vmap import register_vmap_rules
from spanattn._runtime import passes
from spanattn._runtime.calls import Call, learnable_tensors
from spanattn._runtime.key_sources import CONTIGUOUS, Contiguous, KeySource, read_pages
from spanattn._runtime.modes import is_recorded
from spanattn._runtime.options import FIELDS, Options, lse_dtype
from spanattn._runtime.placing import place_terms
from spanattn._runtime.results import Results, Wanted
from spanattn.masks._snapshot import snapshot_operator
from spanattn.masks._terms import DENSE, OWNED, Term, decode, encode, map_tensors

_WITH_LSE = Wanted(lse=True)
_WITH_LSE_PARTS = Wanted(lse=True, lse_parts=True)
_WITH_ROUNDING = Wanted(lse=True, lse_parts=True, rounding=True)


def through_operator(call: Call) -> tuple[Tensor, Tensor]:
    q, k, v, mask, options, source = call
    code, tensors = ([], []) if mask is None else mask._encoded()
    if isinstance(source, Contiguous):
        out, lse, _ = torch.ops.spanattn.attention(q, k, v, code, tensors, *options)
    else:
        out, lse = torch.ops.spanattn.paged_attention(
            q, k, v, source.table, source.first_slots, code, tensors, *options
        )
    return out, lse


def _forward(
    wanted: Wanted,
    source: KeySource,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    code: list[int],
    tensors: list[Tensor],
    *options: Any,
) -> Results:
    return passes.forward(place_terms(q, k, v, decode(code, tensors), Options(*options), source), wanted)


def _attention(*inputs: Any) -> tuple[Tensor | None, ...]:
    return _forward(_WITH_LSE_PARTS, CONTIGUOUS, *inputs)[:3]


def _attention_fake(
    q: Tensor, k: Tensor, v: Tensor, _code: list[int], _tensors: list[Tensor], *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=Options(*options).out_dtype)
    lse = q.new_empty(q.shape[:-1], dtype=lse_dtype(q.dtype))
    return out, lse, q.new_empty((*lse.shape, 2), dtype=torch.float32)


def _paged_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, first_slots: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    return _forward(_WITH_LSE, read_pages(k, table, first_slots), q, k, v, *rest)[:2]


def _paged_attention_fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _attention_fake(q, k, v, *rest[2:])[:2]


def _no_paged_backward(*_: Any) -> NoReturn:
    """An exported program skips the check that `attention` makes, and torch would take the gradient for zero."""
    raise RuntimeError("a call with page_table or first_slots is forward only; make it under torch.no_grad()")


def _attention_under_autograd(keyset: torch.DispatchKeySet, *inputs: Any) -> Any:
    """Chosen at each run, so that inference keeps nothing, however the program was exported."""
    q, k, v, code, tensors, *options = inputs
    if is_recorded(q, k, v, *tensors, *(option for option in options if isinstance(option, Tensor))):
        Options(*options).need_gradients(k)
        if torch._C._are_functorch_transforms_active():
            return transformed_attention(q, k, v, code, tensors, Options(*options))[:3]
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
    results = _forward(_WITH_ROUNDING, CONTIGUOUS, q, *rest)
    if results.weight_excess is None:  # `portable` keeps none, but the compiler expects what the fake gave
        results = results.with_room_for_rounding(q.dtype)
        for tensor in results[3:]:
            if tensor is not None:
                tensor.zero_()
    return _as_tensors(results)


def _recorded_attention_fake(q: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return _as_tensors(Results(*_attention_fake(q, *rest)).with_room_for_rounding(q.dtype))


def _as_tensors(results: Results) -> tuple[Tensor, ...]:
    return tuple(results.out.new_empty(0) if tensor is None else tensor for tensor in results[:RECORDED_RESULTS])


def _attention_backward(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    lse_parts: Tensor,
    wanted: list[bool],
    *inputs: Any,
    out_residual: Tensor | None = None,
    weight_excess: Tensor | None = None,
    **later_options: Any,
) -> list[Tensor]:
    q, k, v, code, tensors, *options = inputs
    call = place_terms(q, k, v, decode(code, tensors), Options(*options, **later_options))
    gradients = passes.backward(
        call, Results(out, lse, lse_parts, out_residual, weight_excess), dout, dlse, wanted=wanted
    )
    # A dense mask may lie on the host.
    return [grad.to(tensor.device) for grad, tensor in zip(gradients, _differentiated(wanted, inputs), strict=True)]


def _attention_backward_fake(*arguments: Any, **_keywords: Any) -> list[Tensor]:
    wanted, *inputs = arguments[5:]
    return [tensor.new_empty(tensor.shape) for tensor in _differentiated(wanted, inputs)]


def _differentiated(wanted: Sequence[bool], inputs: Sequence[Any]) -> list[Tensor]:
    q, k, v, code, tensors, *options = inputs
    learnable = learnable_tensors(Options(*options), decode(code, tensors))
    return [q, k, v, *(t for t, is_wanted in zip(learnable, wanted, strict=True) if is_wanted and t is not None)]


_registry = torch.library.Library("spanattn", "FRAGMENT")
for _schema in attention_schemas(FIELDS):
    _registry.define(_schema)
implement(_registry, "attention", _attention)
implement(_registry, "recorded_attention", _recorded_attention)
implement(_registry, "paged_attention", _paged_attention)
implement(_registry, "attention_backward", _attention_backward)
torch.library.register_fake("spanattn::attention", _attention_fake, lib=_registry)
torch.library.register_fake("spanattn::recorded_attention", _recorded_attention_fake, lib=_registry)
torch.library.register_fake("spanattn::paged_attention", _paged_attention_fake, lib=_registry)
torch.library.register_fake("spanattn::attention_backward", _attention_backward_fake, lib=_registry)
_registry.impl("attention", _attention_under_autograd, "Autograd", with_keyset=True)
torch.library.register_autograd(
    "spanattn::recorded_attention", operator_backward, setup_context=save_for_operator, lib=_registry
)
torch.library.register_autograd("spanattn::paged_attention", _no_paged_backward, lib=_registry)
register_vmap_rules(_registry)
register_flop_formulas()
