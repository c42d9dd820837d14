"""The library's choice of a back end, among those that work on the device."""

import warnings
from functools import cache

import torch

from spanattn._runtime import abi, cudnn_calls, native_calls, self_check
from spanattn._runtime.architectures import INTERPRETER, architecture_of, has_been_tested, why_no_triton
from spanattn._runtime.calls import PlacedCall

_TRITON, _PORTABLE = abi.BACKEND_IDS["triton"], abi.BACKEND_IDS["portable"]
_DOUBTED = {abi.BACKEND_IDS[name]: name for name in ("sm80", "triton")}
_EVERY_BACKEND = sum(1 << backend for backend in abi.BACKEND_IDS.values())
_FASTEST_WITH_CUDNN = "sm_10"
_warned: set[str] = set()


def choose(call: PlacedCall, struct: abi.Call, for_gradients: bool) -> abi.Dispatch:
    """Validates the call. Both passes of one with gradients get the same verdict on a back end."""
    struct.allowed_backends = _offered(call.q.device)
    if struct.backend == _TRITON:  # no native backward pass may stand in for it, and read its `lse_parts`
        struct.allowed_backends = 1 << _TRITON | 1 << _PORTABLE
    dispatch = native_calls.choose(struct)
    while dispatch.backend in _DOUBTED and (objection := _objection(call, _DOUBTED[dispatch.backend], for_gradients)):
        if struct.backend:
            raise ValueError(f"the forced backend {objection}")
        struct.allowed_backends &= ~(1 << dispatch.backend)
        dispatch = native_calls.choose(struct)
        dispatch.is_fallback, dispatch.reason = True, objection.encode()[: abi.Dispatch.reason.size - 1]
    return dispatch


def prefers_cudnn(call: PlacedCall) -> bool:
    """For a call that `triton` would serve, and whose only result is `out`."""
    is_fastest = call.options.backend is None and architecture_of(call.q.device).startswith(_FASTEST_WITH_CUDNN)
    if not (is_fastest and cudnn_calls.serves(call)):
        return False
    if (objection := _objection(call, "cudnn", for_gradients=False)) and objection not in _warned:
        _warned.add(objection)
        warnings.warn(f"spanattn falls back to its triton back end: {objection}", stacklevel=2)
    return not objection


@cache
def _offered(device: torch.device) -> int:
    """Triton is slow to import, so whether it works is asked only once it has been chosen."""
    return 0 if architecture_of(device) in ("", INTERPRETER) else _EVERY_BACKEND


def _objection(call: PlacedCall, backend: str, for_gradients: bool) -> str:
    device = call.q.device
    if backend == "triton" and (why := why_no_triton(device)):
        return f"triton cannot run on {device}: {why}"
    if has_been_tested(backend, architecture_of(device)):
        return ""
    failure = self_check.first_use(self_check.Case.like(call, backend, for_gradients))
    return failure and f"{backend} failed its self-check on {device}, which `spanattn check` reports on: {failure}"
