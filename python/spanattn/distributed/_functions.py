"""The collective steps as autograd functions. A tensor that all ranks hold has the sum of their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spanattn._runtime.modes import is_recorded, refuse_second_derivative
from spanattn._runtime.options import lse_dtype
from spanattn._runtime.parts import sinks_gradient
from spanattn._runtime.results import Results
from spanattn.distributed._layout import Heads
from spanattn.distributed._ranges import count, place_in, union, without
from spanattn.distributed._ring import Ring
from spanattn.distributed._ulysses import Team, share_heads
from spanattn.distributed._weak_group import WeakGroup


class Attend(torch.autograd.Function):
    """On a rank's own tokens, `[tokens, batch, heads, size]`. `shares` are the heads of each member of its team."""

    @staticmethod
    def run(ring: Ring, team: Team | None, shares: Sequence[Heads], with_lse: bool, *inputs: Tensor | None) -> Any:
        return Attend.apply(ring, team, shares, with_lse, is_recorded(*inputs), *inputs)  # type: ignore[no-untyped-call]

    @staticmethod
    def forward(
        ctx: Any,
        ring: Ring,
        team: Team | None,
        shares: Sequence[Heads],
        with_lse: bool,
        for_gradients: bool,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        q, k, v, _sinks = inputs
        heads, key_heads = zip(*shares, strict=True)
        if team is not None:
            q = team.to_heads(q, heads)
            if not ring.trades_keys_itself:
                k, v = team.to_heads(k, key_heads), team.to_heads(v, key_heads)
        kept = ring.forward(q, k, v, for_gradients)
        ctx.call = ring, team, heads, key_heads
        ctx.save_for_backward(q, k, v, inputs[3], *kept)
        results = [tensor for tensor in kept[: 1 + with_lse] if tensor is not None]
        return tuple(results) if team is None else tuple(team.to_tokens(result, heads) for result in results)

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("ContextParallel.attention")
        ring, team, heads, key_heads = ctx.call
        q, k, v, sinks, *kept = ctx.saved_tensors
        results = Results(*kept)
        dout, *rest = douts if team is None else (team.to_heads(gradient, heads) for gradient in douts)
        dlse = rest[0] if rest else None
        dsinks = None
        if ctx.needs_input_grad[-1]:
            own, dsinks = slice(ring.heads.queries.start, ring.heads.queries.stop), torch.zeros_like(sinks)
            dsinks[..., own] = sinks_gradient(sinks[..., own], results, dout, dlse)
        gradients = ring.backward(q, k, v, results, dout, dlse, keep_wide=share_heads(key_heads))
        for n, shares in enumerate(() if team is None else (heads, key_heads, key_heads)):
            # Only sums that are still to be added up need to travel wide.
            gradients[n] = team.to_tokens(gradients[n] if share_heads(shares) else gradients[n].to(q.dtype), shares)
        return None, None, None, None, None, *gradients, dsinks


class SumOverRanks(torch.autograd.Function):
    """Its own gradient."""

    @staticmethod
    def forward(ctx: Any, group: WeakGroup, tensor: Tensor) -> Tensor:
        ctx.group = group
        total = tensor.to(lse_dtype(tensor.dtype), memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=group())
        return total.to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, SumOverRanks.apply(ctx.group, gradient)  # type: ignore[no-untyped-call]


class Holding(NamedTuple):
    """The tokens that a rank computes, and those that its tensors hold, which include the replicated ones."""

    owned: Sequence[range]
    held: Sequence[range]

    @staticmethod
    def of(owned: Sequence[range], replicated: range) -> Holding:
        return Holding(owned, union([*owned, replicated]))

    def keep_owned(self, tensor: Tensor) -> Tensor:
        return tensor if self.owned == self.held else select(tensor, self.held, self.owned)


def select(tensor: Tensor, held: Sequence[range], wanted: Sequence[range]) -> Tensor:
    """Along the first axis. It may be a view."""
    pieces = [tensor[place_in(held, tokens)] for tokens in wanted] or [tensor[:0]]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def spread(tensor: Tensor, held: Sequence[range], wanted: Sequence[range]) -> Tensor:
    """The reverse of `select`: zeros stand for the tokens that the tensor lacks."""
    pieces = [(tokens.start, tensor[place_in(held, tokens)]) for tokens in held]
    pieces += [(gap.start, tensor.new_zeros((len(gap), *tensor.shape[1:]))) for gap in without(wanted, held)]
    return torch.cat([tensor[:0], *(piece for _, piece in sorted(pieces, key=lambda piece: piece[0]))])


class Gather(torch.autograd.Function):
    """Along the first axis, from each rank's own tokens. Every rank is taken to compute the same from the result."""

    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, owners: Sequence[Sequence[range]], tensor: Tensor) -> Tensor:
        sizes = [count(owned) for owned in owners]
        padded = tensor
        if len(tensor) < max(sizes) or not tensor.is_contiguous():
            padded = tensor.new_empty((max(sizes), *tensor.shape[1:]))
            padded[: len(tensor)] = tensor
        gathered = [torch.empty_like(padded) for _ in owners]
        dist.all_gather(gathered, padded, group)
        whole = tensor.new_empty((sum(sizes), *tensor.shape[1:]))
        for owned, theirs in zip(owners, gathered, strict=True):
            for tokens in owned:
                whole[tokens.start : tokens.stop] = theirs[place_in(owned, tokens)]
        ctx.owned = owners[group.rank()]
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, select(gradient, [range(len(gradient))], ctx.owned)
