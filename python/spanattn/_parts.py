"""What chunks and rings share: one problem, run as calls on its parts."""

import torch
from torch import Tensor

from spanattn import _dispatch
from spanattn._merge import merge_into
from spanattn._options import Options, lse_dtype
from spanattn.masks import Mask
from spanattn.masks._geometry import Extent, Part
from spanattn.masks._placement import Placement
from spanattn.portable._softmax import head_table

_NO_MASK = Mask(())


def place_whole(mask: Mask | None, whole: Extent, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Placement:
    """Validates the whole problem, of which q, k and v hold some tokens, and places its mask."""
    placement = (_NO_MASK if mask is None else mask)._placement_at(whole, q.device)
    # Broadcast stand-ins: the library reads none of them.
    q, k, v = (
        like.new_empty((), device=q.device).expand(*like.shape[:-3], tokens, *like.shape[-2:])
        for like, tokens in ((q, whole.queries), (k, whole.keys), (v, whole.keys))
    )
    _dispatch.prepare(q, k, v, placement, options)
    return placement


def options_of(part: Part, options: Options, with_sinks: bool = False) -> Options:
    """Sinks belong only in a call that gives its rows their final result."""
    heads = slice(part.heads.start, part.heads.stop)
    return options._replace(
        bias=None if options.bias is None else part.of_cells(options.bias),
        alibi_slopes=None if options.alibi_slopes is None else options.alibi_slopes[..., heads],
        sinks=options.sinks[..., heads] if with_sinks and options.sinks is not None else None,
        out_dtype=None,
    )


class Partial:
    """The wide result that calls merge into, for the rows of `out`."""

    def __init__(self, out: Tensor, dtype: torch.dtype) -> None:
        """`dtype` is the inputs'."""
        self.out = torch.empty_like(out, dtype=lse_dtype(dtype))
        self.lse = self.out.new_full(out.shape[:-1], -torch.inf)

    def finish(self, sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
        """One pass rounds the result, clears the rows that saw no key and adds the sinks, as keys without values."""
        outs, lses = [self.out], [self.lse]
        if sinks is not None:
            outs.append(self.out.new_zeros(self.out.shape[-1]).expand_as(self.out))
            lses.append(torch.where(self.lse == -torch.inf, self.lse, head_table(sinks, lse.dtype).logsumexp(0)))
        merge_into(outs, lses, out, lse)


def sinks_gradient(sinks: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None) -> Tensor:
    """From the final results, whose last two axes are heads and values."""
    row_term = (dout.to(lse.dtype) * out).sum(-1).neg_()
    if dlse is not None:
        row_term += dlse
    terms = (head_table(sinks, lse.dtype) - lse[..., None, :]).exp_().mul_(row_term[..., None, :])
    return (
        terms.masked_fill_(lse[..., None, :] == -torch.inf, 0).flatten(0, -3).sum(0).view(sinks.shape).to(sinks.dtype)
    )
