"""A call as the library takes it: its struct, its results, its plan and its workspace."""

from collections.abc import Callable, Sequence
from ctypes import pointer, sizeof

import torch
from torch import Tensor

from spanattn._runtime import abi, faults
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.key_sources import Contiguous, Quantised
from spanattn._runtime.library import check, library
from spanattn._runtime.merge import narrowed
from spanattn._runtime.native_options import set_options
from spanattn._runtime.options import DEFAULT_OPTIONS, LEARNABLE
from spanattn._runtime.results import Results, Wanted
from spanattn._runtime.streams import Handoff, current_stream
from spanattn._runtime.views import ResultShapes, need_memory, new_call, set_result_view, set_view, view_of

_DISPATCH_SIZE = sizeof(abi.Dispatch)
_ALIGNMENT = 256  # of a plan and a workspace


def describe(call: PlacedCall) -> abi.Call:
    """The struct points into the call, which the caller keeps alive."""
    q, k, v, placement, options, source = call
    struct = new_call(q, k, v)
    is_paged = False
    if not isinstance(source, Contiguous):
        is_paged = True
        if source.table is not None:
            set_view(struct, "page_table", source.table)
        if source.first_slots is not None:
            set_view(struct, "first_slots", source.first_slots)
    elif isinstance(source, Quantised):
        struct.quantised, struct.quantised_bytes = source.memory.data_ptr(), source.memory.nbytes
    if placement is not None:
        placement.attach(struct, is_paged, options.alibi_slopes is not None)
    if options is not DEFAULT_OPTIONS:
        set_options(struct, options)
    return struct


def choose(struct: abi.Call) -> abi.Dispatch:
    """Validates the call. The library's answer may be `portable`."""
    dispatch = abi.Dispatch()
    dispatch.size = _DISPATCH_SIZE  # quicker than through the constructor
    if status := library.spanattn_prepare(struct, dispatch):
        if status == abi.UNSUPPORTED and struct.gradients and struct.backend:
            struct.backend = 0  # one that was forced to serve the forward pass may lack the backward one
            return choose(struct)
        check(status)
    return dispatch


def set_results(struct: abi.Call, results: Results) -> None:
    for field, tensor in zip(Results._fields, results, strict=True):
        if tensor is not None:
            set_view(struct, field, tensor)


def new_results(struct: abi.Call, call: PlacedCall, wanted: Wanted) -> Results:
    """Allocates those of a valid call, and points its struct at them."""
    q, out_dtype = call.q, call.options.out_dtype
    shapes: ResultShapes = struct.result_shapes
    if shapes.out is None:  # the quickest way to allocate
        out = torch.empty_like(q, dtype=out_dtype, memory_format=torch.contiguous_format)
    else:
        out = q.new_empty(shapes.out, dtype=out_dtype)
    set_result_view(struct, "out", out)
    if not wanted.lse:
        return Results(out)
    rows = shapes.rows
    if wanted.lse_by_head:
        lse = q.new_empty_strided(rows, (rows[-2] * rows[-1], 1, rows[-2])[-len(rows) :], dtype=torch.float32)
        set_view(struct, "lse", lse)
    else:
        lse = q.new_empty(rows, dtype=torch.float32)
        set_result_view(struct, "lse", lse)
    if not wanted.lse_parts:
        return Results(out, lse)
    results = Results(out, lse, q.new_empty((*rows, 2), dtype=torch.float32))
    if wanted.rounding:
        results = results.with_room_for_rounding(q.dtype)
    for field, tensor in zip(Results._fields[2:], results[2:], strict=True):
        if tensor is not None:
            set_result_view(struct, field, tensor)
    return results


def describe_backward(
    call: PlacedCall,
    results: Results,
    dout: Tensor,
    dlse: Tensor | None,
    learnt: Sequence[Tensor | None] = (),
    into: Sequence[Tensor] | None = None,
    accumulate: bool = False,
) -> tuple[abi.Call, list[Tensor]]:
    """`learnt` are the `learnable_tensors`, with None for each whose gradient is not wanted.

    Also returns where the gradients go: dq, dk, dv, and a float32 tensor for each that is learnt.
    """
    q, k, v = call[:3]
    need_memory("dout", dout)  # before it is cast
    struct, gradients = describe(call), abi.Gradients(sizeof(abi.Gradients))
    struct.gradients, gradients.accumulate = pointer(gradients), accumulate
    if torch.are_deterministic_algorithms_enabled():
        struct.deterministic = True
    struct.kept_copies = results, dout = narrowed(results, q.dtype), dout.to(q.dtype)
    set_results(struct, results)
    written = [*(into or [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in (q, k, v)])]
    for name, tensor in zip(("dout", "dlse", "dq", "dk", "dv"), (dout, dlse, *written), strict=True):
        if tensor is not None:
            set_view(gradients, name, tensor)
    if any(tensor is not None for tensor in learnt):
        allocate = q.new_zeros if accumulate else q.new_empty
        sums = [None if tensor is None else allocate(tensor.shape, dtype=torch.float32) for tensor in learnt]
        for name, total in zip(LEARNABLE, sums, strict=False):
            if total is not None:
                set_view(gradients, f"d{name}", total)
        dmasks = [abi.View() if total is None else view_of("dmask", total) for total in sums[len(LEARNABLE) :]]
        gradients.dmasks, gradients.dmask_count = (abi.View * len(dmasks))(*dmasks), len(dmasks)
        written += [total for total in sums if total is not None]
    return struct, written


def run(function: Callable[[abi.Call], int], call: PlacedCall, struct: abi.Call, dispatch: abi.Dispatch) -> None:
    """Plans unless the placement has kept a plan, and calls the library's `function` for either pass."""
    q = call.q
    if q.is_cpu:
        struct.threads = torch.get_num_threads()
    else:
        struct.stream = current_stream(q.device)
        faults.raise_earlier_portable(q.device)
    plan_bytes, workspace_bytes = dispatch.plan_bytes, dispatch.workspace_bytes
    if plan_bytes and (placement := call.placement) is not None and placement.plans is not None:
        key = (bool(struct.gradients), dispatch.tile_queries, dispatch.tile_keys)
        # Read once: another thread may put its own plan there, which this stream has not waited for.
        if (handoff := placement.plans.get(key)) is None:
            handoff = Handoff([make_plan(q, struct, dispatch)], q.device)
            if not handoff.is_captured:  # a graph writes it only when it is replayed
                placement.plans[key] = handoff
        else:
            handoff.receive()
        struct.plan, struct.plan_bytes = handoff.tensors[0].data_ptr(), plan_bytes
        plan_bytes = 0
    if plan_bytes or workspace_bytes:  # a plan for this call alone shares the workspace's allocation
        plan_room = -(-plan_bytes // _ALIGNMENT) * _ALIGNMENT
        memory = q.new_empty(plan_room + workspace_bytes, dtype=torch.uint8)
        start = memory.data_ptr()
        struct.workspace, struct.workspace_bytes = start + plan_room, workspace_bytes
        if plan_bytes:
            struct.plan, struct.plan_bytes = start, plan_bytes
            check(library.spanattn_plan(struct))
    if status := function(struct):
        check(status)


def make_plan(q: Tensor, struct: abi.Call, dispatch: abi.Dispatch) -> Tensor:
    plan = q.new_empty(dispatch.plan_bytes, dtype=torch.uint8)
    struct.plan, struct.plan_bytes = plan.data_ptr(), dispatch.plan_bytes
    struct.stream = None if q.is_cpu else current_stream(q.device)
    check(library.spanattn_plan(struct))
    return plan
