"""Merging partial results over disjoint keys."""

from collections.abc import Sequence
from ctypes import sizeof
from typing import Any

import torch
from torch import Tensor

from spanattn import portable
from spanattn._api.arguments import need_tensor
from spanattn._ops.negation import implement
from spanattn._runtime import abi
from spanattn._runtime.library import check, library
from spanattn._runtime.options import lse_dtype
from spanattn._runtime.results import Results
from spanattn._runtime.streams import current_stream
from spanattn._runtime.views import dtype_code, view_of
from spanattn.portable._residuals import residual_of


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The `out` and `lse` over all keys, from those over disjoint sets of them. Differentiable.

    Args:
        outs: Tensors `[(B), S, H, Dv]` of one dtype, or one tensor that stacks them.
        lses: As many tensors `[(B), S, H]`, float32 or float64 as `attention` returns them. A row whose `lse` is minus
            infinity adds nothing, whatever its `out` holds.
    """
    outs, lses = tensors_of("outs", outs), tensors_of("lses", lses)
    if len(outs) != len(lses):
        raise ValueError(f"there are {len(outs)} outs and {len(lses)} lses; they must be equally many")
    out, lse = torch.ops.spanattn.merge(outs, lses)
    return out, lse


def tensors_of(name: str, values: Sequence[Tensor] | Tensor) -> list[Tensor]:
    try:
        tensors = list(values)
    except TypeError:
        raise TypeError(f"{name} is a {type(values).__name__}; it must be a sequence of tensors") from None
    if not tensors:
        raise ValueError(f"{name} is empty; it needs at least one tensor")
    for n, tensor in enumerate(tensors):
        need_tensor(f"{name}[{n}]", tensor)
    return tensors


def merge_into(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor, out_residual: Tensor | None = None
) -> None:
    """`out` may have another dtype than the `outs`."""
    views = [(abi.View * len(tensors))(*map(view_of, tensors)) for tensors in (outs, lses)]
    stream = current_stream(out.device) if out.is_cuda else None
    merging = abi.Merging(
        sizeof(abi.Merging), len(outs), *views, view_of(out), view_of(lse), stream, torch.get_num_threads()
    )
    if out_residual is not None:
        merging.out_residual = view_of(out_residual)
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


def _new_results(outs: Sequence[Tensor], _lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    first = outs[0]
    return first.new_empty(first.shape), first.new_empty(first.shape[:-1], dtype=lse_dtype(first.dtype))


def _merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    for name, tensors in (("outs", outs), ("lses", lses)):
        for n, tensor in enumerate(tensors):
            dtype_code(f"{name}[{n}]", tensor.dtype)
    results = _new_results(outs, lses)
    merge_into(outs, lses, *results)
    return results


def _save(ctx: Any, inputs: Sequence[Sequence[Tensor]], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    saved = ctx.saved_tensors
    return portable.merge_backward(dout, dlse, saved[: len(saved) // 2], saved[len(saved) // 2 :])


_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define("merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)")
implement(_registry, "merge", _merge)
torch.library.register_fake("spanattn::merge", _new_results, lib=_registry)
torch.library.register_autograd("spanattn::merge", _backward, setup_context=_save, lib=_registry)
