"""What the forward pass gives, and the backward pass reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Results(NamedTuple):
    """Named as in `spanattn_call`, which says what each means. All have the axes of `out` up to its heads."""

    out: Tensor
    lse: Tensor | None = None
    lse_parts: Tensor | None = None  # without them, the others may be merged over more keys than a call has
    out_residual: Tensor | None = None
    weight_excess: Tensor | None = None
    lse_residual: Tensor | None = None
    max_scores: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Results:
        return Results(function(self.out), *(None if tensor is None else function(tensor) for tensor in self[1:]))

    def with_room_for_rounding(self, input_dtype: torch.dtype) -> Results:
        """Adds the tensors that keep the gradients of 16-bit inputs accurate."""
        out = self.out
        return self._replace(
            out_residual=torch.empty_like(out, dtype=torch.int8) if out.itemsize == 2 else None,
            weight_excess=out.new_empty(out.shape[:-1], dtype=torch.float32) if input_dtype.itemsize == 2 else None,
        )


class Wanted(NamedTuple):
    """Which results to allocate besides `out`. Each but the wish for a layout needs those before it."""

    lse: bool = False
    lse_by_head: bool = False  # a wish that its tokens be contiguous, which `portable` does not heed
    lse_parts: bool = False
    rounding: bool = False  # see `Results.with_room_for_rounding`; `portable` has no use for it
