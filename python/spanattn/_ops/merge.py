"""The operator that merges results, and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spanattn import portable
from spanattn._ops.negation import implement
from spanattn._runtime.merge import merge_into
from spanattn._runtime.options import lse_dtype


def merge_results(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.spanattn.merge(outs, lses)
    return out, lse


def _new_results(outs: Sequence[Tensor], _lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    first = outs[0]
    return first.new_empty(first.shape), first.new_empty(first.shape[:-1], dtype=lse_dtype(first.dtype))


def _merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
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
