"""Ulysses whose keys and values travel in 8 bits. Each member quantises its own tokens for the others' heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spanattn._runtime import passes
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.key_sources import Quantised
from spanattn.distributed._layout import Heads, regular_heads
from spanattn.distributed._link import Message
from spanattn.distributed._quantised import Parcels, QuantisedRing
from spanattn.distributed._ranges import place_in
from spanattn.distributed._ring import Launch
from spanattn.distributed._traffic import post
from spanattn.distributed._ulysses import Team


@dataclass(frozen=True)
class QuantisedTeam(QuantisedRing):
    """Its q has the team's tokens and the member's heads. Its k and v have the member's tokens and all heads."""

    team: Team
    shares: Sequence[Heads]  # of each member, as are the owners
    owners: Sequence[Sequence[range]]

    trades_keys_itself = True

    def _calls(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[int, Launch, PlacedCall]]:
        parcels: Parcels = {}
        sends: list[Message] = []
        receives: list[Message] = []
        own_tokens = self.owners[self.team.member]
        for member, rank in enumerate(self.team.ranks):
            for keys in own_tokens:
                for heads in regular_heads(self.shares[member].queries, self.group_size):
                    index = (place_in(own_tokens, keys), slice(None), slice(heads.keys.start, heads.keys.stop))
                    parcel = self._parcel_of(keys, heads, q, k[index], v[index])
                    if member == self.team.member:
                        parcels[keys, heads.queries] = parcel
                    else:
                        sends.append((rank, parcel.memory))
            for keys in () if member == self.team.member else self.owners[member]:
                for heads in self._head_groups():
                    size = passes.quantised_bytes(self._unread_call(keys, heads, q, k, v))
                    parcels[keys, heads.queries] = parcel = Quantised(q.new_empty(size, dtype=torch.uint8))
                    receives.append((rank, parcel.memory))
        wait = post(self.team.group(), sends, receives)
        yield from self._calls_of_step(0, parcels, q, k, v)
        wait()
        yield from self._calls_of_step(1, parcels, q, k, v)
