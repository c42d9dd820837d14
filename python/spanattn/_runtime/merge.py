"""Merging results in the library, or else in `portable`."""

from collections.abc import Sequence
from ctypes import sizeof

import torch
from torch import Tensor

from spanattn import portable
from spanattn._runtime import abi
from spanattn._runtime.library import check, library
from spanattn._runtime.results import Results
from spanattn._runtime.streams import current_stream
from spanattn._runtime.views import view_of
from spanattn.portable._residuals import residual_of


def merge_into(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor, out_residual: Tensor | None = None
) -> None:
    """`out` may have another dtype than the `outs`."""
    views = [
        (abi.View * len(tensors))(*(view_of(f"{name}[{n}]", tensor) for n, tensor in enumerate(tensors)))
        for name, tensors in (("outs", outs), ("lses", lses))
    ]
    targets = view_of("out", out), view_of("lse", lse)
    stream = current_stream(out.device) if out.is_cuda else None
    merging = abi.Merging(sizeof(abi.Merging), len(outs), *views, *targets, stream, torch.get_num_threads())
    if out_residual is not None:
        merging.out_residual = view_of("out_residual", out_residual)
    if (status := library.spanattn_merge(merging)) != abi.UNSUPPORTED:
        return check(status)
    with torch.no_grad():
        wide, merged_lse = portable.merge(outs, lses)
        out.copy_(wide)
        lse.copy_(merged_lse)
        if out_residual is not None:
            out_residual.copy_(residual_of(wide, out))


def narrowed(results: Results, dtype: torch.dtype) -> Results:
    """With `out` in the inputs' dtype, as the backward pass reads it. A float32 one leaves its residual."""
    wide, lse = results[:2]
    if wide.dtype == dtype:
        return results
    if dtype.itemsize != 2 or wide.dtype != torch.float32 or lse is None:
        return results._replace(out=wide.to(dtype))
    out, residual = (wide.new_empty(wide.shape, dtype=own) for own in (dtype, torch.int8))
    merge_into([wide], [lse], out, lse.new_empty(lse.shape), residual)
    return results._replace(out=out, out_residual=residual)
