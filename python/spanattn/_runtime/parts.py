"""What chunks and rings share: one problem, run as calls on its parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from spanattn._runtime import passes
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.merge import merge_into
from spanattn._runtime.options import FIELDS, Axes, Options, lse_dtype
from spanattn._runtime.results import Results
from spanattn.masks import Mask
from spanattn.masks._geometry import Extent, Part
from spanattn.masks._placement import Placement
from spanattn.masks._terms import lists_of
from spanattn.portable._residuals import Lse, delta_of
from spanattn.portable._softmax import head_table

_NO_MASK = Mask(())
_SHARES: dict[Axes, Callable[[Part, Any], Tensor]] = {
    Axes.CELLS: Part.of_cells,
    Axes.HEADS: lambda part, tensor: tensor[..., part.heads.start : part.heads.stop],
    Axes.NONE: lambda _, tensor: tensor,
}


def place_whole(
    mask: Mask | None, whole: Extent, q: Tensor, k: Tensor, v: Tensor, options: Options, borrows: bool = False
) -> Placement:
    """Validates the whole problem, of which q, k and v hold some tokens, and places its mask."""
    if mask is not None and lists_of(mask._terms) is not None:
        raise ValueError("the mask holds masks.indices, which only spanattn.attention takes")
    placement = (_NO_MASK if mask is None else mask)._placement_at(whole, q.device, borrows)
    passes.prepare(PlacedCall(*unread(Part.all_of(whole), q, k, v), placement, options))
    return placement


def unread(part: Part, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Broadcast stand-ins with as many tokens as the part, for a call that needs only their shapes."""

    def stand_in(like: Tensor, tokens: range) -> Tensor:
        return like.new_empty(like.shape[-1], device=q.device).expand(*like.shape[:-3], len(tokens), *like.shape[-2:])

    return stand_in(q, part.queries), stand_in(k, part.keys), stand_in(v, part.keys)


def call_on(
    part: Part, q: Tensor, k: Tensor, v: Tensor, placement: Placement, options: Options, with_sinks: bool = False
) -> PlacedCall:
    """q, k and v are the part's own; the placement and the options are the whole problem's."""
    return PlacedCall(q, k, v, placement.narrowed(part), options_of(part, options, with_sinks))


def options_of(part: Part, options: Options, with_sinks: bool = False) -> Options:
    """Sinks belong only in a call that gives its rows their final result."""
    changes: dict[str, Any] = {"out_dtype": None}
    for field, value in zip(FIELDS, options, strict=True):
        if field.axes is not None and value is not None:
            changes[field.name] = _SHARES[field.axes](part, value)
    if not with_sinks:
        changes["sinks"] = None
    return options._replace(**changes)


def new_results(out: Tensor, lse: Tensor, input_dtype: torch.dtype, for_gradients: bool) -> Results:
    """Room for a result that is merged from parts, and for what its gradients need."""
    if not for_gradients:
        return Results(out, lse)
    return Results(out, lse, lse_residual=torch.empty_like(lse)).with_room_for_rounding(input_dtype)


class Partial:
    """The wide result that calls merge into, on its way to `final`."""

    def __init__(self, final: Results, input_dtype: torch.dtype) -> None:
        self._final = final
        out = torch.empty_like(final.out, dtype=lse_dtype(input_dtype))
        self._lse = Lse(out.new_full(out.shape[:-1], -torch.inf), out.new_zeros(out.shape[:-1]))
        excess = None if final.weight_excess is None else final.weight_excess.zero_()
        self.results = Results(out, self._lse.rounded, weight_excess=excess, lse_residual=self._lse.residual)

    def finish(self, sinks: Tensor | None) -> None:
        """One pass rounds the result, clears the rows that saw no key and adds the sinks, as keys without values."""
        final, wide, lse = self._final, self.results.out, self._lse
        assert final.lse is not None
        if sinks is None:
            merge_into([wide], [lse.rounded], final.out, final.lse, final.out_residual)
        else:
            is_keyless = lse.rounded == -torch.inf
            logit = torch.where(is_keyless, lse.rounded, head_table(sinks, wide.dtype).logsumexp(0))
            sink = Lse(logit, torch.zeros_like(logit))
            lead = lse.minus(sink)
            log_shares = [logsigmoid(side).masked_fill_(is_keyless, -torch.inf) for side in (lead, -lead)]
            no_values = wide.new_zeros(wide.shape[-1]).expand_as(wide)
            merge_into([wide, no_values], log_shares, final.out, final.lse, final.out_residual)
            lse = lse.merged_with(sink)
            final.lse.copy_(lse.rounded)
            if final.weight_excess is not None:
                final.weight_excess.mul_(log_shares[0].exp())
        if final.lse_residual is not None:
            final.lse_residual.copy_(lse.residual)


def sinks_gradient(sinks: Tensor, results: Results, dout: Tensor, dlse: Tensor | None) -> Tensor:
    """From the final results, whose last two axes are heads and values."""
    lse = results.lse
    assert lse is not None
    row_term = delta_of(results, dout.to(lse.dtype)).neg_()
    if dlse is not None:
        row_term += dlse
    terms = (head_table(sinks, lse.dtype) - lse[..., None, :]).exp_().mul_(row_term[..., None, :])
    return (
        terms.masked_fill_(lse[..., None, :] == -torch.inf, 0).flatten(0, -3).sum(0).view(sinks.shape).to(sinks.dtype)
    )
