"""Running a call on real tensors: the library validates it and chooses a back end."""

import warnings
from collections.abc import Callable, Sequence
from ctypes import pointer, sizeof
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._api.merge import narrowed
from spanattn._runtime import abi, faults, portable_calls
from spanattn._runtime.keys import Pages
from spanattn._runtime.library import check, library
from spanattn._runtime.options import DEFAULT_OPTIONS, Options
from spanattn._runtime.results import Results
from spanattn._runtime.streams import Handoff, current_stream
from spanattn._runtime.views import dtype_code, need_memory, new_call, set_view, view_of
from spanattn.masks import Mask
from spanattn.masks._geometry import Extent
from spanattn.masks._placement import Placement
from spanattn.masks._terms import DENSE, Term

_PORTABLE = abi.BACKEND_IDS["portable"]
_DISPATCH_SIZE = sizeof(abi.Dispatch)
_ALIGNMENT = 256  # of a plan and a workspace
_WRITTEN_GRADIENTS = ("dq", "dk", "dv")
_warned: set[bytes] = set()


class Keeps(IntEnum):
    """What a forward call keeps for the backward pass."""

    NOTHING = 0
    LSE_PARTS = 1
    ROUNDING_TOO = 2


class Saved(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    results: Results


def prepare(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options, pages: Pages | None = None
) -> tuple[abi.Call, abi.Dispatch]:
    call = describe(q, k, v, placement, options, pages)
    return call, _choose(call)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    placement: Placement | None,
    options: Options,
    need_lse: bool,
    keeps: Keeps = Keeps.NOTHING,
    lse_by_head: bool = False,
    pages: Pages | None = None,
) -> Results:
    """`lse_by_head` asks for an `lse` whose tokens are contiguous, which `portable` does not heed."""
    call = describe(q, k, v, placement, options, pages)
    dispatch = _choose(call)
    parts = q.new_empty((*q.shape[:-1], 2), dtype=torch.float32) if keeps else None
    if _goes_to_portable(dispatch):
        out, lse = portable_calls.forward(q, k, v, placement, options, need_lse, pages)
        # Its backward pass finds each row's sums again, and so reads none of what is kept.
        return Results(out, lse, None if parts is None else parts.zero_())

    if q.shape[-1] == v.shape[-1]:  # the quickest way to allocate
        out = torch.empty_like(q, dtype=options.out_dtype, memory_format=torch.contiguous_format)
    else:
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=options.out_dtype)
    set_view(call, "out", out)
    lse = None
    if need_lse:
        if lse_by_head:
            lse = q.new_empty_strided(
                q.shape[:-1], (q.shape[-3] * q.shape[-2], 1, q.shape[-3])[4 - q.dim() :], dtype=torch.float32
            )
        else:
            lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        set_view(call, "lse", lse)
    results = Results(out, lse, parts)
    if keeps:
        if keeps == Keeps.ROUNDING_TOO:
            results = results.with_room_for_rounding(q.dtype)
        _set_results(call, results, first=2)
        if results.out_residual is not None:  # it may need room in the workspace
            dispatch = _choose(call)
    _run(library.spanattn_forward, q, call, dispatch, placement)
    return results


def forward_into(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    placement: Placement | None,
    options: Options,
    results: Results,
    spare_processors: int = 0,
    merges: bool = False,
) -> None:
    """Writes the call's results, or merges them into those given as `spanattn_call.merges` says."""
    call = describe(q, k, v, placement, options)
    _set_results(call, results)
    call.merges, call.spare_processors = merges, spare_processors
    dispatch = _choose(call)
    if _goes_to_portable(dispatch):
        portable_calls.forward_into(q, k, v, placement, options, results, merges)
    else:
        _run(library.spanattn_forward, q, call, dispatch, placement)


merge_forward = partial(forward_into, merges=True)


def backward(
    douts: tuple[Tensor, Tensor | None],
    saved: Saved,
    placement: Placement | None,
    options: Options,
    wanted: Sequence[bool],
    into: Sequence[Tensor] | None = None,
    accumulate: bool = False,
    spare_processors: int = 0,
) -> list[Tensor]:
    """From (dout, dlse): dq, dk, dv, then the wanted of the gradients of bias, sinks and each dense mask."""
    learnable = learnable_tensors(options, () if placement is None else placement.geometry.program)
    sources = [tensor if is_wanted else None for tensor, is_wanted in zip(learnable, wanted, strict=True)]
    call, dispatch, views = prepare_backward(
        douts, saved, placement, options, sources, into, accumulate, spare_processors
    )
    if _goes_to_portable(dispatch):
        del views
        gradients = portable_calls.backward(
            douts, saved[:3], saved.results, placement, options, wanted, keep_wide=into is not None
        )
        for n, target in enumerate(into or ()):
            gradients[n] = target.add_(gradients[n]) if accumulate else target.copy_(gradients[n])
        return gradients
    _run(library.spanattn_backward, saved.q, call, dispatch, placement)
    others = [views[n].to(tensor.dtype) for n, tensor in enumerate(sources) if tensor is not None]
    return [*(views[name] for name in _WRITTEN_GRADIENTS), *others]


def learnable_tensors(options: Options, terms: Sequence[Term]) -> list[Tensor | None]:
    """All but q, k and v that can take a gradient, in the order of `wanted`: bias, sinks and each dense mask."""
    return [options.bias, options.sinks, *(term.tensors[0] for term in terms if term.kind == DENSE)]


def prepare_backward(
    douts: tuple[Tensor, Tensor | None],
    saved: Saved,
    placement: Placement | None,
    options: Options,
    sources: Sequence[Tensor | None] = (),
    into: Sequence[Tensor] | None = None,
    accumulate: bool = False,
    spare_processors: int = 0,
) -> tuple[abi.Call, abi.Dispatch, dict[str | int, Tensor]]:
    """`sources` are bias, sinks and each dense mask, or None for one whose gradient is not wanted.

    Also returns the tensors that the call points into, by their fields' names or their sources' places.
    """
    (dout, dlse), (q, k, v, results) = douts, saved
    need_memory("dout", dout)  # before it is cast
    options = options._replace(deterministic=options.deterministic or torch.are_deterministic_algorithms_enabled())
    call, gradients = describe(q, k, v, placement, options), abi.Gradients(sizeof(abi.Gradients))
    call.gradients, call.spare_processors, gradients.accumulate = pointer(gradients), spare_processors, accumulate
    named = {**narrowed(results, q.dtype)._asdict(), "dout": dout.to(q.dtype), "dlse": dlse}
    into = into or [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in (q, k, v)]
    views: dict[str | int, Tensor] = {}
    for name, tensor in (*named.items(), *zip(_WRITTEN_GRADIENTS, into, strict=True)):
        if tensor is not None:
            views[name] = tensor
            set_view(gradients if hasattr(gradients, name) else call, name, tensor)
    if any(tensor is not None for tensor in sources):
        allocate = q.new_zeros if accumulate else q.new_empty
        sums = {n: allocate(t.shape, dtype=torch.float32) for n, t in enumerate(sources) if t is not None}
        views.update(sums.items())
        gradients.dbias, gradients.dsinks, *dmasks = (
            view_of(sums[n]) if n in sums else abi.View() for n in range(len(sources))
        )
        gradients.dmasks, gradients.dmask_count = (abi.View * len(dmasks))(*dmasks), len(dmasks)
    dispatch = abi.Dispatch(_DISPATCH_SIZE)
    status = library.spanattn_prepare(call, dispatch)
    if status == abi.UNSUPPORTED and call.backend:
        call.backend = 0  # one that was forced to serve the forward pass may lack this one
        return call, _choose(call), views
    check(status)
    return call, dispatch, views


def plan_only(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor | None:
    """Places and plans the mask afresh, for timing the planner. None if the call needs no plan."""
    placement = Placement(mask._terms, Extent.of(q, k), q.device)
    call, dispatch = prepare(q, k, v, placement, DEFAULT_OPTIONS)
    return _make_plan(q, call, dispatch) if dispatch.plan_bytes else None


def describe(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options, pages: Pages | None = None
) -> abi.Call:
    call = new_call(q, k, v)
    if placement is not None:
        placement.attach(call, pages is not None, options.alibi_slopes is not None)
    if pages is not None:
        if pages.table is not None:
            set_view(call, "page_table", pages.table)
        if pages.first_slots is not None:
            set_view(call, "first_slots", pages.first_slots)
    if options is not DEFAULT_OPTIONS:
        _set_options(call, options)
    return call


def _set_results(call: abi.Call, results: Results, first: int = 0) -> None:
    for field, tensor in zip(Results._fields[first:], results[first:], strict=True):
        if tensor is not None:
            set_view(call, field, tensor)


def _choose(call: abi.Call) -> abi.Dispatch:
    dispatch = abi.Dispatch()
    dispatch.size = _DISPATCH_SIZE  # quicker than through the constructor
    check(library.spanattn_prepare(call, dispatch))
    return dispatch


def _run(
    function: Callable[[abi.Call], int], q: Tensor, call: abi.Call, dispatch: abi.Dispatch, placement: Placement | None
) -> None:
    if q.is_cpu:
        call.threads = torch.get_num_threads()
    else:
        call.stream = current_stream(q.device)
        if faults.portable_records:  # the library reads only its own record
            faults.raise_earlier(q.device)
    plan_bytes, workspace_bytes = dispatch.plan_bytes, dispatch.workspace_bytes
    if plan_bytes and placement is not None and placement.plans is not None:
        key = (bool(call.gradients), dispatch.tile_queries, dispatch.tile_keys)
        # Read once: another thread may put its own plan there, which this stream has not waited for.
        if (handoff := placement.plans.get(key)) is None:
            handoff = Handoff([_make_plan(q, call, dispatch)], q.device)
            if not handoff.is_captured:  # a graph writes it only when it is replayed
                placement.plans[key] = handoff
        else:
            handoff.receive()
        call.plan, call.plan_bytes = handoff.tensors[0].data_ptr(), plan_bytes
        plan_bytes = 0
    if plan_bytes or workspace_bytes:  # a plan for this call alone shares the workspace's allocation
        plan_room = -(-plan_bytes // _ALIGNMENT) * _ALIGNMENT
        memory = q.new_empty(plan_room + workspace_bytes, dtype=torch.uint8)
        start = memory.data_ptr()
        call.workspace, call.workspace_bytes = start + plan_room, workspace_bytes
        if plan_bytes:
            call.plan, call.plan_bytes = start, plan_bytes
            check(library.spanattn_plan(call))
    check(function(call))


def _make_plan(q: Tensor, call: abi.Call, dispatch: abi.Dispatch) -> Tensor:
    plan = q.new_empty(dispatch.plan_bytes, dtype=torch.uint8)
    call.plan, call.plan_bytes = plan.data_ptr(), dispatch.plan_bytes
    call.stream = None if q.is_cpu else current_stream(q.device)
    check(library.spanattn_plan(call))
    return plan


def _set_options(call: abi.Call, options: Options) -> None:
    for field in ("bias", "alibi_slopes", "sinks", "dropout_seed"):
        if (tensor := getattr(options, field)) is not None:
            set_view(call, field, tensor)
    if options.backend is not None:
        if options.backend not in abi.BACKEND_IDS:
            raise ValueError(f"backend is {options.backend!r}; this version has {', '.join(abi.BACKEND_IDS)}")
        call.backend = abi.BACKEND_IDS[options.backend]
    if options.out_dtype is not None:
        call.out.dtype = dtype_code("out_dtype", options.out_dtype)
    if (scale := options.read_scale()) is not None:
        call.has_scale, call.scale = 1, scale
    call.softcap, call.dropout_p, call.deterministic = options.softcap, options.dropout_p, options.deterministic


def _goes_to_portable(dispatch: abi.Dispatch) -> bool:
    """Warns, once for each reason, if that is a fallback."""
    if dispatch.backend != _PORTABLE:
        return False
    if dispatch.is_fallback and dispatch.reason not in _warned:
        _warned.add(dispatch.reason)
        warnings.warn(f"spanattn falls back to its slow portable back end: {dispatch.reason.decode()}", stacklevel=2)
    return True
