"""Attention into a tensor of the caller's."""

from typing import Any

import torch
from torch import Tensor

from spanattn._ops.attention import attend, first_learnt, seeded
from spanattn._runtime import passes
from spanattn._runtime.calls import Call
from spanattn._runtime.key_sources import Pages
from spanattn._runtime.modes import needs_operator, requires_gradient
from spanattn._runtime.options import lse_dtype
from spanattn._runtime.placing import place
from spanattn._runtime.records import replaced
from spanattn._runtime.results import Results
from spanattn._runtime.views import need_memory
from spanattn.masks._terms import encode

_ALIGNMENT = 16  # bytes, of a kernel's widest store


def attend_into(call: Call, out: Tensor, need_lse: bool) -> tuple[Tensor, Any]:
    """As `attend`. The kernel writes to `out` itself where it can, and otherwise the result is copied there."""
    call = _fitted_to(call, out)
    q, k, v = call.q, call.k, call.v
    if needs_operator(q, k, v) or needs_operator(out, out, out) or not _kernel_can_write(out, call):
        result, lse = attend(call, need_lse)
        return out.copy_(result), lse
    lse = q.new_empty(q.shape[:-1], dtype=lse_dtype(q.dtype)) if need_lse else None
    passes.forward(place(call._replace(options=seeded(call.options, q))), Results(out, lse))
    torch.autograd.graph.increment_version(out)
    return out, lse


def _fitted_to(call: Call, out: Tensor) -> Call:
    """The call with the dtype of `out`, which must suit it."""
    q, options = call.q, call.options
    if torch.is_grad_enabled() and (learnt := "out" if requires_gradient(out) else first_learnt(call)):
        raise ValueError(
            f"{learnt} requires a gradient, but a call with `out` is forward only; make it under torch.no_grad()"
        )
    shape = (*q.shape[:-1], call.v.shape[-1])
    if out.shape != shape:
        raise ValueError(f"out has shape {list(out.shape)}; it must be {list(shape)}, q's shape with v's head size")
    if out.device != q.device:
        raise ValueError(f"out is on {out.device}; it must be on q's device, {q.device}")
    if options.out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}, but out_dtype is {options.out_dtype}; give only one of them")
    if out.dtype not in (q.dtype, torch.float32):
        raise TypeError(f"out is {out.dtype}; it must have q's dtype, {q.dtype}, or be float32")
    need_memory("out", out)
    return call if out.dtype == q.dtype else replaced(call, options=replaced(options, out_dtype=out.dtype))


def _kernel_can_write(out: Tensor, call: Call) -> bool:
    """Whether it lies as a result of our own would, and apart from all that the kernel reads."""
    if not out.is_contiguous() or out.is_neg() or out.data_ptr() % _ALIGNMENT:
        return False
    pages = call.key_source if isinstance(call.key_source, Pages) else ()
    read = [*call[:3], *call.options, *pages, *(encode(call.mask._terms)[1] if call.mask is not None else ())]
    begin, end = out.data_ptr(), out.data_ptr() + out.nbytes
    storages = [tensor.untyped_storage() for tensor in read if isinstance(tensor, Tensor)]
    return not any(begin - storage.nbytes() < storage.data_ptr() < end for storage in storages)
