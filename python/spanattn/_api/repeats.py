"""A short way for the commonest eager calls, whose time is mostly Python's.

The first call with some layouts leaves its struct here. A later one changes only the addresses.
"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from spanattn._api.arguments import read_call
from spanattn._runtime import abi, choice, faults, native_calls
from spanattn._runtime.library import check, library
from spanattn._runtime.modes import is_recorded, needs_operator
from spanattn._runtime.placing import place
from spanattn._runtime.results import Wanted
from spanattn._runtime.streams import current_stream, is_capturing
from spanattn._runtime.views import SURELY_MEMORY, has_memory
from spanattn.masks import Mask

_MOST_KEPT = 1024
_ALIGNMENT = 16  # below it, a kernel needs room for a copy
_NATIVE = {abi.BACKEND_IDS[name] for name in ("sm90", "sm80", "cpu")}

# Places among a struct's 64-bit words, which are several times as quick to write as its fields.
_Q, _K, _V, _OUT, _STREAM = (getattr(abi.Call, name).offset // 8 for name in ("q", "k", "v", "out", "stream"))


class _Prepared(NamedTuple):
    struct: bytes
    idle: list[tuple[abi.Call, memoryview]]  # copies that no thread is using, with their words
    new_out: Callable[[Tensor], Tensor]  # from q
    workspace_bytes: int
    gpu: torch.device | None


# None for a call that must take the usual way. A key keeps alive the mask that its struct points to.
_kept: dict[tuple[object, ...], _Prepared | None] = {}


def repeat(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, scale: float | None) -> Tensor | None:
    """`out` of a call that has no other arguments, or None if it must take the usual way."""
    if needs_operator(q, k, v) or is_recorded(q, k, v):
        return None
    bands = None
    if mask is not None and (type(mask) is not Mask or mask._kept is None or (bands := mask._kept.universal) is None):
        return None
    if forward_ad._current_level >= 0 or torch._C._is_any_autocast_enabled() or q.is_neg() or k.is_neg() or v.is_neg():
        return None
    q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
    may_be_freed = q_at < SURELY_MEMORY or k_at < SURELY_MEMORY or v_at < SURELY_MEMORY
    if (q_at | k_at | v_at) % _ALIGNMENT or (may_be_freed and not all(map(has_memory, (q, k, v)))):
        return None
    key = (
        bands, scale,
        q.dtype, q.device, q.shape, q.stride(),
        k.dtype, k.device, k.shape, k.stride(),
        v.dtype, v.device, v.shape, v.stride(),
    )  # fmt: skip
    if (prepared := _kept.get(key)) is None:
        if key not in _kept and not is_capturing(q.device):  # a capture skips the first-use check
            if len(_kept) >= _MOST_KEPT:
                _kept.clear()
            _kept[key] = _prepare(q, k, v, mask, scale)
        return None

    template, idle, new_out, workspace_bytes, gpu = prepared
    try:
        struct, words = idle.pop()
    except IndexError:
        struct = abi.Call.from_buffer_copy(template)
        words = memoryview(struct).cast("B").cast("Q")
    out = new_out(q)
    words[_Q], words[_K], words[_V], words[_OUT] = q_at, k_at, v_at, out.data_ptr()
    if workspace_bytes:
        workspace = q.new_empty(workspace_bytes, dtype=torch.uint8)
        struct.workspace, struct.workspace_bytes = workspace.data_ptr(), workspace_bytes
    if gpu is None:
        struct.threads = torch.get_num_threads()
    else:
        words[_STREAM] = current_stream(gpu)
        if faults.portable_records:
            faults.raise_earlier_portable(gpu)
    if status := library.spanattn_forward(struct):  # quicker than with a pointer to it
        if status != abi.BAD_VALUE:
            check(status)
        _kept.pop(key, None)  # a variable of the environment has changed its route
        return None
    idle.append((struct, words))
    return out


def _prepare(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, scale: float | None) -> _Prepared | None:
    call = place(read_call(q, k, v, mask, None, None, {"scale": scale}))
    struct = native_calls.describe(call)
    dispatch = choice.choose(call, struct, for_gradients=False)
    if dispatch.backend not in _NATIVE or dispatch.plan_bytes:
        return None
    out = native_calls.new_results(struct, call, Wanted()).out
    gpu = None if q.is_cpu else q.device
    return _Prepared(bytes(struct), [], _quickest_allocation(q, out), dispatch.workspace_bytes, gpu)


def _quickest_allocation(q: Tensor, out: Tensor) -> Callable[[Tensor], Tensor]:
    if out.shape != q.shape:
        return methodcaller("new_empty", out.shape)
    if out.stride() != q.stride():
        return partial(torch.empty_like, memory_format=torch.contiguous_format)
    return torch.empty_like
