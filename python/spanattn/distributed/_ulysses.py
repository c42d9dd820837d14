"""Trading tokens for heads inside a team. Tensors are `[tokens, batch, heads, ...]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Team:
    """Every team of the group must trade at once: one all-to-all serves them all, so no subgroup is needed."""

    group: dist.ProcessGroup
    ranks: range
    tokens: Sequence[int]  # of each member
    member: int

    def to_heads(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        """From this member's tokens with all heads, the team's tokens with this member's of `heads`."""
        tokens, batch, _, *tail = tensor.shape
        sizes = [tokens * batch * len(share) * math.prod(tail) for share in heads]
        packed = tensor.new_empty(sum(sizes))
        for parcel, share in zip(packed.split(sizes), heads, strict=True):
            parcel.view(tokens, batch, len(share), *tail).copy_(tensor[:, :, share.start : share.stop])
        row = (batch, len(heads[self.member]), *tail)
        return self._trade(packed, sizes, [n * math.prod(row) for n in self.tokens]).view(sum(self.tokens), *row)

    def to_tokens(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        """The way back. A head that several members hold gets their sum."""
        tokens, (_, batch, _, *tail) = self.tokens[self.member], tensor.shape
        sizes = [tokens * batch * len(share) * math.prod(tail) for share in heads]
        sent = [n * math.prod(tensor.shape[1:]) for n in self.tokens]
        packed = self._trade(tensor.contiguous().view(-1), sent, sizes)
        is_shared = share_heads(heads)
        result = (tensor.new_zeros if is_shared else tensor.new_empty)((tokens, batch, heads[-1].stop, *tail))
        for parcel, share in zip(packed.split(sizes), heads, strict=True):
            target = result[:, :, share.start : share.stop]
            (target.add_ if is_shared else target.copy_)(parcel.view(target.shape))
        return result

    def _trade(self, packed: Tensor, sent: list[int], received: list[int]) -> Tensor:
        before, after = [0] * self.ranks.start, [0] * (self.group.size() - self.ranks.stop)
        result = packed.new_empty(sum(received))
        dist.all_to_all_single(result, packed, before + received + after, before + sent + after, self.group)
        return result


def share_heads(heads: Sequence[range]) -> bool:
    return sum(map(len, heads)) > heads[-1].stop
