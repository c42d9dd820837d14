"""Numbers that are kept as a rounded value and its residual; see `spanattn_call`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._runtime.results import Results

# The bit of a float32 that is a 256th of the last place.
_RESIDUAL_BIT = {torch.bfloat16: 8, torch.float16: 5}


class Lse(NamedTuple):
    """Beside a huge score, such as an additive mask gives, only the residual counts the keys."""

    rounded: Tensor
    residual: Tensor

    @staticmethod
    def of(results: Results) -> Lse:
        assert results.lse is not None
        return Lse(results.lse, torch.zeros_like(results.lse) if results.lse_residual is None else results.lse_residual)

    @staticmethod
    def of_sum(large: Tensor, small: Tensor) -> Lse:
        rounded = large + small
        return Lse(rounded, (large - rounded).add_(small).masked_fill_(rounded.isinf(), 0))

    def minus(self, other: Lse) -> Tensor:
        return (self.rounded - other.rounded).add_(self.residual - other.residual)

    def merged_with(self, other: Lse) -> Lse:
        """Where `other` is minus infinity, its residual may be anything."""
        lead = torch.where(other.rounded == -torch.inf, torch.inf, self.minus(other))
        larger, residual = (torch.where(lead > 0, *pair) for pair in zip(self, other, strict=True))
        return Lse.of_sum(larger, residual + (-lead.abs()).exp_().log1p_())


def residual_of(wide: Tensor, out: Tensor) -> Tensor:
    """What rounding the float32 `wide` to `out` lost."""
    bit = _RESIDUAL_BIT[out.dtype]
    lost = wide.view(torch.int32) - out.float().view(torch.int32)
    return ((lost + (1 << bit - 1)) >> bit).clamp_(-128, 127).to(torch.int8)


def delta_of(results: Results, dout: Tensor) -> Tensor:
    """Each row's `sum(P * dP)`, in the dtype of `dout`."""
    out = results.out
    if results.out_residual is not None:
        lost = results.out_residual.int() << _RESIDUAL_BIT[out.dtype]
        out = lost.add_(out.float().view(torch.int32)).view(torch.float32)
    delta = (dout * out).sum(-1)
    return delta if results.weight_excess is None else delta.div_(1 + results.weight_excess)
