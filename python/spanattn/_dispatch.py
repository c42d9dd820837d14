"""Running a call on real tensors: the library validates it and chooses a back end."""

import warnings
from collections.abc import Sequence
from ctypes import sizeof

import torch
from torch import Tensor

from spanattn import portable
from spanattn._native import abi
from spanattn._native.library import check, library
from spanattn._native.views import dtype_code, set_view
from spanattn._options import DEFAULT_OPTIONS, Options
from spanattn._streams import Handoff, current_stream
from spanattn.masks import Mask
from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._placement import Placement

_PORTABLE = abi.BACKEND_IDS["portable"]
_CALL_SIZE, _DISPATCH_SIZE = sizeof(abi.Call), sizeof(abi.Dispatch)
_warned: set[str] = set()


def prepare(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options
) -> tuple[abi.Call, abi.Dispatch]:
    call = abi.Call(_CALL_SIZE)
    set_view(call, "q", q)
    set_view(call, "k", k)
    set_view(call, "v", v)
    if placement is not None:
        call.mask = placement.address
    if options is not DEFAULT_OPTIONS:
        _set_options(call, options)
    dispatch = abi.Dispatch(_DISPATCH_SIZE)
    check(library.spanattn_prepare(call, dispatch))
    return call, dispatch


def forward(
    q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    call, dispatch = prepare(q, k, v, placement, options)
    if dispatch.backend == _PORTABLE:
        if dispatch.is_fallback:
            _warn_once(dispatch.reason.decode())
        return _portable_forward(q, k, v, placement.geometry if placement else Geometry(), options, need_lse)

    call.stream = current_stream(q.device)
    if placement is not None and dispatch.plan_bytes:
        tile = (dispatch.tile_queries, dispatch.tile_keys)
        if tile in placement.plans:
            placement.plans[tile].receive()
        else:
            placement.plans[tile] = Handoff([make_plan(q, call, dispatch)], q.device)
        plan = placement.plans[tile].tensors[0]
        call.plan, call.plan_bytes = plan.data_ptr(), plan.numel()
    if dispatch.workspace_bytes:
        workspace = q.new_empty(dispatch.workspace_bytes, dtype=torch.uint8)
        call.workspace, call.workspace_bytes = workspace.data_ptr(), dispatch.workspace_bytes
    if q.shape[-1] == v.shape[-1]:  # the quickest way to allocate
        out = torch.empty_like(q, dtype=options.out_dtype, memory_format=torch.contiguous_format)
    else:
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=options.out_dtype)
    set_view(call, "out", out)
    lse = None
    if need_lse:
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        set_view(call, "lse", lse)
    check(library.spanattn_forward(call))
    return out, lse


def make_plan(q: Tensor, call: abi.Call, dispatch: abi.Dispatch) -> Tensor:
    plan = q.new_empty(dispatch.plan_bytes, dtype=torch.uint8)
    call.plan, call.plan_bytes, call.stream = plan.data_ptr(), dispatch.plan_bytes, current_stream(q.device)
    check(library.spanattn_plan(call))
    return plan


def plan_only(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor | None:
    """Places and plans the mask afresh, for timing the planner. None if the call needs no plan."""
    placement = Placement(mask._terms, Extent.of(q, k), q.device)
    call, dispatch = prepare(q, k, v, placement, DEFAULT_OPTIONS)
    return make_plan(q, call, dispatch) if dispatch.plan_bytes else None


def backward(
    douts: tuple[Tensor, Tensor | None],
    saved: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    placement: Placement,
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """From (dout, dlse) and (q, k, v, out, lse): dq, dk, dv, then those wanted of bias, sinks and dense masks."""
    q, k, v = saved[:3]
    if prepare(q, k, v, placement, options)[1].backend != _PORTABLE:
        _warn_once("sm90 has no backward kernel")
    has_batch = q.dim() == 4
    dout, q, k, v, out, lse = (t if has_batch else t[None] for t in (douts[0], *saved))
    dlse = douts[1] if has_batch or douts[1] is None else douts[1][None]
    with torch.no_grad(), torch._C._DisableAutocast():
        dq, dk, dv, dbias, dsinks, ddense = portable.backward(
            dout,
            dlse,
            q,
            k,
            v,
            out,
            lse,
            placement.geometry,
            options,
            bias_grad=wanted[0],
            sinks_grad=wanted[1],
            dense_grads=wanted[2:],
        )
    return [*(t if has_batch else t[0] for t in (dq, dk, dv)), *(t for t in (dbias, dsinks, *ddense) if t is not None)]


def _set_options(call: abi.Call, options: Options) -> None:
    for field in ("bias", "alibi_slopes", "sinks"):
        if (tensor := getattr(options, field)) is not None:
            set_view(call, field, tensor)
    if options.backend is not None:
        if options.backend not in abi.BACKEND_IDS:
            raise ValueError(f"backend is {options.backend!r}; this version has {' and '.join(abi.BACKEND_IDS)}")
        call.backend = abi.BACKEND_IDS[options.backend]
    if options.out_dtype is not None:
        call.out.dtype = dtype_code("out_dtype", options.out_dtype)
    if options.scale is not None:
        call.has_scale, call.scale = 1, options.scale
    call.softcap, call.dropout_p, call.deterministic = options.softcap, options.dropout_p, options.deterministic


def _portable_forward(
    q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    with torch.no_grad(), torch._C._DisableAutocast():
        if q.dim() == 4:
            return portable.forward(q, k, v, geometry, options, need_lse=need_lse)
        out, lse = portable.forward(q[None], k[None], v[None], geometry, options, need_lse=need_lse)
        # Detached, so that autograd does not take the results for views.
        return out[0].detach(), None if lse is None else lse[0].detach()


def _warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"spanattn falls back to its slow portable back end: {reason}", stacklevel=2)
