"""Trading tokens for heads inside a team. Tensors are `[tokens, batch, heads, ...]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from spanattn.distributed._link import Message
from spanattn.distributed._traffic import post
from spanattn.distributed._weak_group import WeakGroup


@dataclass(frozen=True)
class Team:
    """Members trade in messages and not in a collective, so a member's own share is copied once and never sent."""

    group: WeakGroup
    ranks: range
    tokens: Sequence[int]  # of each member
    member: int

    def to_heads(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        """From this member's tokens with all heads, the team's tokens with this member's of `heads`."""
        _, batch, _, *tail = tensor.shape
        result = tensor.new_empty((sum(self.tokens), batch, len(heads[self.member]), *tail))
        parcels, landings = _by_heads(tensor, heads), result.split(list(self.tokens))
        wait = self._trade(parcels, landings)
        landings[self.member].copy_(parcels[self.member])
        wait()
        return result

    def to_tokens(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        """The way back. A head that several members hold gets their sum."""
        (_, batch, _, *tail), is_shared = tensor.shape, share_heads(heads)
        shape = (self.tokens[self.member], batch, heads[-1].stop, *tail)
        result = tensor.new_zeros(shape) if is_shared else tensor.new_empty(shape)
        parcels, targets = tensor.split(list(self.tokens)), _by_heads(result, heads)
        landings = [parcels[n] if n == self.member else tensor.new_empty(t.shape) for n, t in enumerate(targets)]
        self._trade(parcels, landings)()
        for target, landing in zip(targets, landings, strict=True):
            (target.add_ if is_shared else target.copy_)(landing)
        return result

    def _trade(self, parcels: Sequence[Tensor], landings: Sequence[Tensor]) -> Callable[[], None]:
        """Each has a tensor for every member."""

        def of_others(tensors: Sequence[Tensor]) -> list[Message]:
            return [(rank, tensors[n]) for n, rank in enumerate(self.ranks) if n != self.member]

        return post(self.group(), of_others(parcels), of_others(landings))


def share_heads(heads: Sequence[range]) -> bool:
    return sum(map(len, heads)) > heads[-1].stop


def _by_heads(tensor: Tensor, heads: Sequence[range]) -> list[Tensor]:
    return [tensor[:, :, share.start : share.stop] for share in heads]
