"""Which keys each shard of a ring gets from which, and when. Every rank works out the same routes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from spanattn.distributed._ranges import common, count, overlap, union, without
from spanattn.distributed._work import Work

# Neighbouring shards' keys lie side by side, so taking two at once halves the launches and their merging.
_SHARDS_A_STEP = 2
# A gap below this share of a shard costs less to send and to skip than another launch and message.
_BRIDGED_SHARE = 8


class Transfer(NamedTuple):
    source: int
    target: int  # it may be the source
    keys: range


class Routes:
    """Step 0 reads a shard's own keys, and each later step a buffer that its transfers fill.

    Where few queries look beyond their own stretch, as under a window, those get one step with all their keys, so
    that no result needs merging. Otherwise all queries take every step, with keys from ever more distant shards.
    """

    def __init__(self, work: Work, shards: Sequence[Sequence[range]]) -> None:
        self.work, self.shards, self.unit = work, shards, work.unit_for(len(shards))
        longest = max(map(count, shards))
        self.bridged_gap = longest // _BRIDGED_SHARE
        owners = [(stretch, owner) for owner, shard in enumerate(shards) for stretch in shard]
        self._owners = sorted(owners, key=lambda item: item[0].start)
        self._starts = [stretch.start for stretch, _ in self._owners]
        outward, needed = zip(*map(self._look_beyond, shards), strict=True)
        halos = self._halos(outward, longest)
        if halos is not None:
            # For each shard, the queries of step 0 and those of the later steps.
            self.queries = [(without(shard, far), far) for shard, far in zip(shards, outward, strict=True)]
            self.steps = [[], halos] if halos else [[]]
            return
        self.queries = [(list(shard), far) for shard, far in zip(shards, outward, strict=True)]
        by_distance: dict[int, list[Transfer]] = {}
        for target, shard in enumerate(shards):
            for transfer in self._transfers(target, without(needed[target], shard)):
                distance = (target - transfer.source) % len(shards)
                by_distance.setdefault((distance - 1) // _SHARDS_A_STEP, []).append(transfer)
        self.steps = [[], *(by_distance[step] for step in sorted(by_distance))]

    def transfers_of(self, shard: int) -> list[list[Transfer]]:
        """For each step, those that the shard takes part in."""
        return self._by_shard[shard]

    @cached_property
    def _by_shard(self) -> list[list[list[Transfer]]]:
        by_shard: list[list[list[Transfer]]] = [[[] for _ in self.steps] for _ in self.shards]
        for n, step in enumerate(self.steps):
            for transfer in step:
                for shard in {transfer.source, transfer.target}:
                    by_shard[shard][n].append(transfer)
        return by_shard

    def received_keys(self) -> list[int]:
        """What each shard gets from the others, over all steps."""
        received = [0] * len(self.shards)
        for source, target, keys in (transfer for step in self.steps for transfer in step):
            received[target] += len(keys) * (source != target)
        return received

    def _look_beyond(self, shard: Sequence[range]) -> tuple[list[range], list[range]]:
        """The queries that see keys outside their own stretch, and those keys."""
        sides = [
            self.work.seen(stretch, keys, self.unit)
            for stretch in shard
            for keys in (range(stretch.start), range(stretch.stop, self.work.tokens))
        ]
        queries = common(union((run for side in sides for run in side.queries), self.bridged_gap), shard)
        return queries, union((run for side in sides for run in side.keys), self.bridged_gap)

    def _transfers(self, target: int, needed: Sequence[range]) -> list[Transfer]:
        """By source, and then by keys. The stretches cover the token axis."""
        transfers = [
            Transfer(owner, target, overlap(keys, stretch))
            for keys in needed
            for stretch, owner in self._owners[
                bisect_right(self._starts, keys.start) - 1 : bisect_left(self._starts, keys.stop)
            ]
        ]
        return sorted(transfers, key=attrgetter("source"))

    def _halos(self, outward: Sequence[Sequence[range]], limit: int) -> list[Transfer] | None:
        """Transfers of all the keys that those queries see, unless a shard would get or give more than `limit`."""
        halos: list[Transfer] = []
        given = [0] * len(outward)
        for target, queries in enumerate(outward):
            seen = (self.work.seen(run, range(self.work.tokens), self.unit) for run in queries)
            needed = union((run for each in seen for run in each.keys), self.bridged_gap)
            for transfer in self._transfers(target, needed):
                halos.append(transfer)
                given[transfer.source] += len(transfer.keys)
            if max(count(needed), *given) > limit:
                return None
        return halos
