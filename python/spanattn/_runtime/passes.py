"""The one forward entry and the one backward entry. The library validates each call, and chooses its back end."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn._runtime import abi, choice, cudnn_calls, native_calls, portable_calls, triton_calls
from spanattn._runtime.calls import PlacedCall, learnable_tensors
from spanattn._runtime.key_sources import Quantised
from spanattn._runtime.library import library
from spanattn._runtime.options import DEFAULT_OPTIONS
from spanattn._runtime.placing import place_terms
from spanattn._runtime.results import Results, Wanted
from spanattn.masks import Mask

_TRITON, _PORTABLE = abi.BACKEND_IDS["triton"], abi.BACKEND_IDS["portable"]
_FOR_GRADIENTS = Wanted(lse=True, lse_parts=True, rounding=True)
_warned: set[bytes] = set()


def forward(
    call: PlacedCall,
    results: Wanted | Results,
    *,
    merges: bool = False,
    for_gradients: bool = False,
    spare_processors: int = 0,
) -> Results:
    """Allocates the results that are wanted, or writes into those that are given.

    With `merges`, the given ones hold a result over other keys, as `spanattn_call.merges` says. `for_gradients`
    says that a backward pass will follow, which wanting `lse_parts` implies.
    """
    struct = native_calls.describe(call)
    if merges or spare_processors:
        struct.merges, struct.spare_processors = merges, spare_processors
    if not isinstance(results, Wanted):
        native_calls.set_results(struct, results)
    dispatch = choice.choose(call, struct, for_gradients or results.lse_parts is True)
    if dispatch.backend == _PORTABLE:
        _warn_of_fallback(dispatch)
        return portable_calls.forward(call, results, merges)
    if dispatch.backend == _TRITON:
        _warn_of_fallback(dispatch)
        if isinstance(results, Wanted):
            if not results.lse and choice.prefers_cudnn(call):
                return Results(cudnn_calls.forward(call))
            results = native_calls.new_results(struct, call, results)
        triton_calls.forward(call, results, merges)
        return results
    if isinstance(results, Wanted):
        results = native_calls.new_results(struct, call, results)
        if results.out_residual is not None:  # it may need room in the workspace
            dispatch = native_calls.choose(struct)
    native_calls.run(library.spanattn_forward, call, struct, dispatch)
    return results


def backward(
    call: PlacedCall,
    results: Results,
    dout: Tensor,
    dlse: Tensor | None = None,
    *,
    wanted: Sequence[bool] | None = None,
    into: Sequence[Tensor] | None = None,
    accumulate: bool = False,
    spare_processors: int = 0,
) -> list[Tensor]:
    """dq, dk, dv, and then the gradients of those `learnable_tensors` that are `wanted`, by default none.

    `into` are three tensors to write to, in q's dtype or float32; with `accumulate`, float32 ones to add to.
    """
    learnt = _learnt(call, wanted)
    wanted = [tensor is not None for tensor in learnt]
    struct, gradients = native_calls.describe_backward(call, results, dout, dlse, learnt, into, accumulate)
    struct.spare_processors = spare_processors
    dispatch = choice.choose(call, struct, for_gradients=True)
    if dispatch.backend == _PORTABLE:
        _warn_of_fallback(dispatch)
        del struct, gradients  # it allocates its own
        return portable_calls.backward(call, results, dout, dlse, wanted, into, accumulate)
    if dispatch.backend == _TRITON:
        _warn_of_fallback(dispatch)
        results, dout = struct.kept_copies
        if results.lse_parts is not None and prepare(call, for_gradients=True).backend != _TRITON:
            # Each back end's `lse_parts` have their own meaning.
            results = native_calls.new_results(native_calls.describe(call), call, _FOR_GRADIENTS)
            triton_calls.forward(call, results, merges=False)
        triton_calls.backward(call, results, dout, dlse, gradients, wanted, accumulate)
    else:
        native_calls.run(library.spanattn_backward, call, struct, dispatch)
    dtypes = [tensor.dtype for tensor in learnt if tensor is not None]
    return [*gradients[:3], *(total.to(dtype) for total, dtype in zip(gradients[3:], dtypes, strict=True))]


def quantised_bytes(call: PlacedCall) -> int:
    """Of the call's K and V in 8 bits, which some kernel must take."""
    unread = Quantised(call.q.new_empty(1))
    size: int = prepare(call._replace(key_source=unread)).quantised_bytes
    return size


def quantise(call: PlacedCall) -> Quantised:
    """The call's K and V, for any queries under its mask. Of q it reads only the shape."""
    keys = Quantised(call.q.new_empty(quantised_bytes(call), dtype=torch.uint8))
    struct = native_calls.describe(call._replace(key_source=keys))
    native_calls.run(library.spanattn_quantise, call, struct, native_calls.choose(struct))
    return keys


def prepare(call: PlacedCall, for_gradients: bool = False) -> abi.Dispatch:
    """Validates the call, and says how `forward` would run it."""
    return choice.choose(call, native_calls.describe(call), for_gradients)


def prepare_backward(
    call: PlacedCall, results: Results, dout: Tensor, wanted: Sequence[bool] | None = None
) -> abi.Dispatch:
    """The same for `backward`."""
    struct, _gradients = native_calls.describe_backward(call, results, dout, None, _learnt(call, wanted))
    return choice.choose(call, struct, for_gradients=True)


def falls_back_for_gradients(call: PlacedCall, results: Results, dout: Tensor, wanted: Sequence[bool]) -> bool:
    """Whether `backward` would run on `portable`, although `forward` would not. If so it warns, as `backward` does."""
    dispatch = prepare_backward(call, results, dout, wanted)
    if dispatch.backend != _PORTABLE or prepare(call, for_gradients=True).backend == _PORTABLE:
        return False
    _warn_of_fallback(dispatch)
    return True


def plan_only(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor | None:
    """Places and plans the mask afresh, for timing the planner. None if the call needs no plan."""
    call = place_terms(q, k, v, mask._terms, DEFAULT_OPTIONS)
    struct = native_calls.describe(call)
    dispatch = native_calls.choose(struct)
    return native_calls.make_plan(q, struct, dispatch) if dispatch.plan_bytes else None


def _learnt(call: PlacedCall, wanted: Sequence[bool] | None) -> list[Tensor | None]:
    """The `learnable_tensors`, with None for each whose gradient is not wanted."""
    learnable = learnable_tensors(call.options, () if call.placement is None else call.placement.geometry.program)
    wanted = [False] * len(learnable) if wanted is None else wanted
    return [tensor if is_wanted else None for tensor, is_wanted in zip(learnable, wanted, strict=True)]


def _warn_of_fallback(dispatch: abi.Dispatch) -> None:
    """Once for each reason."""
    if dispatch.is_fallback and dispatch.reason not in _warned:
        _warned.add(dispatch.reason)
        name = "triton" if dispatch.backend == _TRITON else "slow portable"
        warnings.warn(f"spanattn falls back to its {name} back end: {dispatch.reason.decode()}", stacklevel=2)
