"""A validated call as `portable` takes it: with a batch axis and a geometry, outside autograd and autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn import portable
from spanattn._options import Options
from spanattn._pages import Pages
from spanattn._results import Results
from spanattn.masks._geometry import Geometry
from spanattn.masks._placement import Placement


def forward(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options, need_lse: bool, pages: Pages | None
) -> tuple[Tensor, Tensor | None]:
    with torch.no_grad(), torch._C._DisableAutocast():
        if q.dim() == 4:
            return portable.forward(q, k, v, _geometry(placement), options, need_lse=need_lse, pages=pages)
        if pages is None:
            k, v = k[None], v[None]
        out, lse = portable.forward(q[None], k, v, _geometry(placement), options, need_lse=need_lse, pages=pages)
        # Detached, so that autograd does not take the results for views.
        return out[0].detach(), None if lse is None else lse[0].detach()


def forward_into(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options, results: Results, merges: bool
) -> None:
    if q.dim() == 3:
        q, k, v, results = q[None], k[None], v[None], results.map(_as_batch)
    with torch.no_grad(), torch._C._DisableAutocast():
        run = portable.merge_forward if merges else portable.forward_into
        run(q, k, v, _geometry(placement), options, results)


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
    return [*(t if has_batch else t[0] for t in (dq, dk, dv)), *(t for t in (dbias, dsinks, *ddense) if t is not None)]


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor[None]


def _geometry(placement: Placement | None) -> Geometry:
    return Geometry() if placement is None else placement.geometry
