"""A ring whose keys and values travel in 8 bits, as the kernels read them. Each rank quantises only its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from spanattn._runtime import passes
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.key_sources import Quantised
from spanattn._runtime.options import Options
from spanattn._runtime.parts import call_on, options_of, unread
from spanattn.distributed._layout import Heads, regular_heads
from spanattn.distributed._link import Message
from spanattn.distributed._ranges import place_in
from spanattn.distributed._ring import Launch, Ring
from spanattn.distributed._schedule import Step
from spanattn.masks._geometry import Part
from spanattn.masks._placement import Placement

# By the keys and the query heads that read them.
Parcels = dict[tuple[range, range], Quantised]


def travels_quantised(
    queries: int, keys: int, q: Tensor, k: Tensor, v: Tensor, placement: Placement, whole: Part, options: Options
) -> bool:
    """Whether attention to a parcel of so many keys takes K and V in 8 bits. All ranks ask about the same call."""
    if options.precision != "8bit":
        return False
    part = whole._replace(queries=range(queries), keys=range(keys))
    call = call_on(part, *unread(part, q, k, v), placement, options, with_sinks=True)
    return bool(passes.prepare(call).quantised_bytes)


@dataclass(frozen=True)
class QuantisedRing(Ring):
    """Forward only. Its schedule must have a call for each transfer, since a parcel cannot be cut or joined."""

    def _calls(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[int, Launch, PlacedCall]]:
        kept = {
            (keys, heads.queries): self._quantise(keys, heads, q, k, v)
            for keys in self.schedule.tokens
            for heads in self._head_groups()
        }
        parcels, steps = kept, self.schedule.steps
        for n in range(len(steps)):
            arriving = self._fetch(steps[n + 1], kept, q, k, v) if n + 1 < len(steps) else dict
            yield from self._calls_of_step(n, parcels, q, k, v)
            parcels = arriving()

    def _calls_of_step(
        self, n: int, parcels: Parcels, q: Tensor, k: Tensor, v: Tensor
    ) -> Iterator[tuple[int, Launch, PlacedCall]]:
        for launch in self._launches(n):
            part, key_heads = launch.part, launch.key_heads
            _, *keys = unread(part, launch.of_query(q), *(t[:, :, key_heads].transpose(0, 1) for t in (k, v)))
            yield n, launch, self._call_on(launch, q, keys)._replace(key_source=parcels[part.keys, part.heads])

    def _fetch(self, step: Step, kept: Parcels, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Parcels]:
        parcels: Parcels = {}
        sends: list[Message] = []
        receives: list[Message] = []
        for heads in self._head_groups():
            for _, target, keys in step.outgoing:
                parcel = kept.get((keys, heads.queries)) or self._quantise(keys, heads, q, k, v)
                if target == self.schedule.index:
                    parcels[keys, heads.queries] = parcel
                else:
                    sends.append((target, parcel.memory))
            for source, _, keys in step.incoming:
                if source != self.schedule.index:
                    size = passes.quantised_bytes(self._unread_call(keys, heads, q, k, v))
                    parcels[keys, heads.queries] = parcel = Quantised(q.new_empty(size, dtype=torch.uint8))
                    receives.append((source, parcel.memory))
        wait = self.traffic.post(sends, receives)

        def finish() -> Parcels:
            wait()
            return parcels

        return finish

    def _quantise(self, keys: range, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Quantised:
        tokens, key_heads = place_in(self.schedule.tokens, keys), place_in([self.heads.keys], heads.keys)
        return self._parcel_of(keys, heads, q, k[tokens, :, key_heads], v[tokens, :, key_heads])

    def _parcel_of(self, keys: range, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Quantised:
        """k and v have just those keys and heads."""
        call = self._unread_call(keys, heads, q, k, v)
        return passes.quantise(call._replace(k=k.transpose(0, 1), v=v.transpose(0, 1)))

    def _unread_call(self, keys: range, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> PlacedCall:
        """With one query, since a parcel is the same for all."""
        part = Part(self.whole, keys[:1], keys, heads.queries)
        shares = ((q, heads.queries), (k, heads.keys), (v, heads.keys))
        likes = (t.new_empty(()).expand(t.shape[1], 1, len(own), t.shape[3]) for t, own in shares)
        return PlacedCall(*unread(part, *likes), self.placement.narrowed(part), options_of(part, self.options))

    def _head_groups(self) -> list[Heads]:
        return regular_heads(self.heads.queries, self.group_size)
