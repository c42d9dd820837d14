"""A validated call as `triton` takes it. That package is imported at its first use, since Triton is slow to import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spanattn._runtime import faults
from spanattn._runtime.architectures import architecture_of
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.key_sources import Contiguous
from spanattn._runtime.options import LEARNABLE
from spanattn._runtime.portable_calls import inputs_of
from spanattn._runtime.results import Results
from spanattn._runtime.streams import Handoff
from spanattn.masks._geometry import Extent, Geometry
from spanattn.portable._audit import Audit
from spanattn.portable._findings import first_fault

if TYPE_CHECKING:
    from spanattn.triton import Problem

_AUDIT = ("audit",)  # its key among a frozen mask's plans


def forward(call: PlacedCall, results: Results, merges: bool) -> None:
    """As `passes.forward`."""
    from spanattn import triton

    with torch.no_grad():
        triton.forward(_audited(_problem(call), call), results, merges)


def forward_tile(call: PlacedCall) -> tuple[int, int]:
    from spanattn import triton

    return triton.forward_tile(_problem(call))


def backward(
    call: PlacedCall,
    results: Results,
    dout: Tensor,
    dlse: Tensor | None,
    gradients: Sequence[Tensor],
    wanted: Sequence[bool],
    accumulate: bool,
) -> None:
    """Writes the `gradients` of `native_calls.describe_backward`."""
    from spanattn import triton

    with torch.no_grad():
        sums = [total.zero_() for total in gradients[3:]]
        sinks = LEARNABLE.index("sinks")
        dsinks = sums.pop(sum(wanted[:sinks])) if wanted[sinks] else None
        triton.backward(_audited(_problem(call), call), results, dout, dlse, gradients[:3], sums, dsinks, accumulate)


def _problem(call: PlacedCall) -> Problem:
    from spanattn import triton

    q, k, v, placement, options, source = call
    geometry = Geometry(is_validated=True) if placement is None else placement.geometry
    pages, extent = None, Extent.of(q, k)
    if not isinstance(source, Contiguous):
        pages, extent = source, extent._replace(keys=source.keys(k, is_packed=geometry.k_offsets is not None))
    plans = None if placement is None else placement.plans
    return triton.Problem(q, k, v, geometry, extent, options, pages, architecture_of(q.device), plans, spoiled=())


def _audited(problem: Problem, call: PlacedCall) -> Problem:
    """Raises an earlier call's fault, and reports this one's."""
    device = call.q.device
    faults.raise_earlier(device)
    if call.q.is_cpu or (problem.geometry.is_validated and problem.pages is None):
        return problem
    kept = problem.plans if problem.pages is None else None
    if kept is not None and (handoff := kept.get(_AUDIT)) is not None:
        handoff.receive()
    else:
        q, k, _, geometry, pages = inputs_of(call)
        audit = Audit(q, k, geometry, pages)
        if (fault := first_fault(audit.findings)) is None:
            return problem
        handoff = Handoff([fault, *audit.spoiled], device)
        if kept is not None and not handoff.is_captured:
            kept[_AUDIT] = handoff
    faults.report_fault(handoff.tensors[0])
    return problem._replace(spoiled=handoff.tensors[1:])
