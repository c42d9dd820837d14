"""A validated call as `portable` takes it: with a batch axis and a geometry, outside autograd and autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn import portable
from spanattn._runtime import faults
from spanattn._runtime.keys import Pages
from spanattn._runtime.options import Options
from spanattn._runtime.results import Results
from spanattn.masks._geometry import Geometry
from spanattn.masks._placement import Placement
from spanattn.portable._audit import Audit


def forward(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options, need_lse: bool, pages: Pages | None
) -> tuple[Tensor, Tensor | None]:
    has_batch, geometry = q.dim() == 4, _geometry(placement)
    with torch.no_grad(), torch._C._DisableAutocast():
        if not has_batch:
            q, k, v = (q[None], k[None], v[None]) if pages is None else (q[None], k, v)
        audit = _audit(q, k, geometry, pages)
        out, lse = portable.forward(q, k, v, geometry, options, need_lse=need_lse, pages=pages)
        if audit is not None:
            audit.spoil([out, lse])
        # Detached, so that autograd does not take the results for views.
        return (out, lse) if has_batch else (out[0].detach(), None if lse is None else lse[0].detach())


def forward_into(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options, results: Results, merges: bool
) -> None:
    if q.dim() == 3:
        q, k, v, results = q[None], k[None], v[None], results.map(_as_batch)
    with torch.no_grad(), torch._C._DisableAutocast():
        audit = _audit(q, k, _geometry(placement))
        run = portable.merge_forward if merges else portable.forward_into
        run(q, k, v, _geometry(placement), options, results)
        if audit is not None:
            audit.spoil([results.out, results.lse])


def backward(
    douts: tuple[Tensor, Tensor | None],
    inputs: Sequence[Tensor],
    results: Results,
    placement: Placement | None,
    options: Options,
    wanted: Sequence[bool],
    keep_wide: bool,
) -> list[Tensor]:
    """`inputs` are q, k and v."""
    has_batch = inputs[0].dim() == 4
    dout, q, k, v = (t if has_batch else t[None] for t in (douts[0], *inputs))
    dlse = douts[1] if has_batch or douts[1] is None else douts[1][None]
    with torch.no_grad(), torch._C._DisableAutocast():
        if (audit := _audit(q, k, _geometry(placement))) is not None:
            audit.spoil([dout := dout.clone()])  # from there NaN reaches all that those queries have a part in
        dq, dk, dv, dbias, dsinks, ddense = portable.backward(
            dout,
            dlse,
            q,
            k,
            v,
            _geometry(placement),
            options,
            bias_grad=wanted[0],
            sinks_grad=wanted[1],
            dense_grads=wanted[2:],
            merged=None if results.lse_parts is not None else results if has_batch else results.map(_as_batch),
            keep_wide=keep_wide,
        )
        if audit is not None:
            audit.spoil([dq], [dk, dv])
    return [*(t if has_batch else t[0] for t in (dq, dk, dv)), *(t for t in (dbias, dsinks, *ddense) if t is not None)]


def _audit(q: Tensor, k: Tensor, geometry: Geometry, pages: Pages | None = None) -> Audit | None:
    """Raises an earlier call's fault, and reports this one's. None if no value can be bad."""
    faults.raise_earlier(q.device)
    if q.is_cpu or (geometry.is_validated and pages is None):
        return None
    audit = Audit(q, k, geometry, pages)
    faults.report(audit.findings)
    return audit if audit.findings else None


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor[None]


def _geometry(placement: Placement | None) -> Geometry:
    return Geometry(is_validated=True) if placement is None else placement.geometry
