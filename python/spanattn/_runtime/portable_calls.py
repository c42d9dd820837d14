"""A validated call as `portable` takes it: with a batch axis and a geometry, outside autograd and autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn import portable
from spanattn._runtime import faults
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.key_sources import Contiguous, Pages
from spanattn._runtime.results import Results, Wanted
from spanattn.masks._geometry import Geometry
from spanattn.portable._audit import Audit


def forward(call: PlacedCall, results: Wanted | Results, merges: bool) -> Results:
    """As `passes.forward`."""
    has_batch, options = call.q.dim() == 4, call.options
    with torch.no_grad(), torch._C._DisableAutocast():
        q, k, v, geometry, pages = inputs_of(call)
        audit = _audit(q, k, geometry, pages)
        if isinstance(results, Results):
            written = results if has_batch else results.map(_as_batch)
            run = portable.merge_forward if merges else portable.forward_into
            run(q, k, v, geometry, options, written, pages)
        else:
            written = Results(*portable.forward(q, k, v, geometry, options, need_lse=results.lse, pages=pages))
            if results.lse_parts:  # its backward pass finds each row's sums again, and so reads none of them
                written = written._replace(lse_parts=q.new_empty((*q.shape[:-1], 2), dtype=torch.float32).zero_())
            # Detached, so that autograd does not take the results for views.
            results = written if has_batch else written.map(lambda tensor: tensor[0].detach())
        if audit is not None:
            audit.spoil([written.out, written.lse])
    return results


def backward(
    call: PlacedCall,
    results: Results,
    dout: Tensor,
    dlse: Tensor | None,
    wanted: Sequence[bool],
    into: Sequence[Tensor] | None,
    accumulate: bool,
) -> list[Tensor]:
    """As `passes.backward`."""
    if not (has_batch := call.q.dim() == 4):
        results, dout, dlse = results.map(_as_batch), dout[None], None if dlse is None else dlse[None]
    with torch.no_grad(), torch._C._DisableAutocast():
        q, k, v, geometry, pages = inputs_of(call)
        if (audit := _audit(q, k, geometry, pages)) is not None:
            audit.spoil([dout := dout.clone()])  # from there NaN reaches all that those queries have a part in
        dq, dk, dv, dbias, dsinks, ddense = portable.backward(
            dout,
            dlse,
            q,
            k,
            v,
            geometry,
            call.options,
            bias_grad=wanted[0],
            sinks_grad=wanted[1],
            dense_grads=wanted[2:],
            merged=results if results.lse_parts is None else None,
            keep_wide=into is not None,
        )
        if audit is not None:
            audit.spoil([dq], [dk, dv])
    gradients = [tensor if has_batch else tensor[0] for tensor in (dq, dk, dv)]
    for n, target in enumerate(into or ()):
        gradients[n] = target.add_(gradients[n]) if accumulate else target.copy_(gradients[n])
    return [*gradients, *(tensor for tensor in (dbias, dsinks, *ddense) if tensor is not None)]


def inputs_of(call: PlacedCall) -> tuple[Tensor, Tensor, Tensor, Geometry, Pages | None]:
    q, k, v, placement, _, source = call
    pages = None if isinstance(source, Contiguous) else source
    if q.dim() == 3:
        q, k, v = (q[None], k[None], v[None]) if pages is None else (q[None], k, v)
    return q, k, v, Geometry(is_validated=True) if placement is None else placement.geometry, pages


def _audit(q: Tensor, k: Tensor, geometry: Geometry, pages: Pages | None) -> Audit | None:
    """Raises an earlier call's fault, and reports this one's. None if no value can be bad."""
    faults.raise_earlier(q.device)
    if q.is_cpu or (geometry.is_validated and pages is None):
        return None
    audit = Audit(q, k, geometry, pages)
    faults.report(audit.findings)
    return audit if audit.findings else None


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor[None]
