"""Which rank holds which tokens and heads.

The ranks form a grid. Each row is a team of neighbouring ranks that holds one shard of the ring: between calls its
members split the shard's tokens, and during a call its heads. Each column passes keys round the ring.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from spanattn.distributed._ranges import count, even_share, tokens_at, union
from spanattn.distributed._routes import Routes
from spanattn.distributed._work import Work


class Heads(NamedTuple):
    """Some query heads, and the key heads that they read."""

    queries: range
    keys: range


def heads_of(member: int, team_size: int, heads: int, key_heads: int) -> Heads:
    return _reading(even_share(heads, team_size, member), heads // max(key_heads, 1))


def regular_heads(heads: range, group: int) -> list[Heads]:
    """At most three pieces, in each of which every key head serves equally many query heads, as a call needs."""
    if not heads:
        return []
    first = min(heads.stop, -(-heads.start // group) * group)
    cuts = (heads.start, first, max(first, heads.stop // group * group), heads.stop)
    return [_reading(range(*cut), group) for cut in pairwise(cuts) if cut[0] < cut[1]]


def _reading(heads: range, group: int) -> Heads:
    return Heads(heads, range(heads[0] // group, heads[-1] // group + 1) if heads else range(0))


class Layout:
    def __init__(self, work: Work, ranks: int, ring_size: int, stretches: Sequence[range] | None = None) -> None:
        """`stretches` fixes each rank's tokens."""
        self.ring_size, self.team_size = ring_size, ranks // ring_size
        if stretches is None:
            shards = work.deal(ring_size)
            self.tokens = [
                tokens_at(shard, even_share(count(shard), self.team_size, member))
                for shard in shards
                for member in range(self.team_size)
            ]
        else:
            self.tokens = [union([stretch]) for stretch in stretches]
            shards = [union(stretches[rank] for rank in self.team(shard)) for shard in range(ring_size)]
        self.routes = Routes(work, shards)

    @property
    def strategy(self) -> str:
        return "ring" if self.team_size == 1 else "ulysses" if self.ring_size == 1 else "hybrid"

    def team(self, shard: int) -> range:
        return range(shard * self.team_size, (shard + 1) * self.team_size)

    def received_vectors(self, heads: int, key_heads: int) -> tuple[int, int]:
        """The most vectors of a head that a rank receives in a forward pass: from its team, and round the ring."""
        shares = [heads_of(member, self.team_size, heads, key_heads) for member in range(self.team_size)]
        own_heads, own_key_heads = (max(map(len, side)) for side in zip(*shares, strict=True))
        from_team = max(map(count, self.tokens)) * (self.team_size - 1) * 2 * (own_heads + own_key_heads)
        return from_team, max(self.routes.received_keys()) * 2 * own_key_heads


def ring_sizes(strategy: str, ranks: int, ring_size: int | None, heads: int | None) -> list[int]:
    """Those that the arguments leave to choose from, smallest first."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    fixed = {"ring": [ranks], "ulysses": [1], "hybrid": divisors, "auto": divisors}
    if strategy not in fixed:
        raise ValueError(f"strategy is {strategy!r}; it must be one of {', '.join(map(repr, fixed))}")
    if ring_size is not None:
        if ring_size not in fixed[strategy]:
            raise ValueError(
                f"ring_size is {ring_size}; for {strategy!r} on {ranks} ranks it must be in {fixed[strategy]}"
            )
        return [ring_size]
    if strategy == "hybrid":
        return [max(size for size in divisors if size <= math.isqrt(ranks))]
    if strategy == "auto":
        return [ranks] if heads is None else [size for size in divisors if heads % (ranks // size) == 0]
    return fixed[strategy]


def cheapest(layouts: Iterable[Layout], heads: tuple[int, int]) -> Layout:
    """`heads` are those of the queries and of the keys."""
    return min(layouts, key=lambda layout: sum(layout.received_vectors(*heads)))


def stretches_of(shard_sizes: Sequence[int], replicated: range, tokens: int, ranks: int) -> list[range]:
    """Consecutive tokens for each rank. The replicated ones, which the sizes leave out, go to a rank beside them."""
    if len(shard_sizes) != ranks or min(shard_sizes) < 0 or sum(shard_sizes) != tokens - len(replicated):
        raise ValueError(
            f"shard_sizes is {list(shard_sizes)}; it must give each of {ranks} ranks its share of the "
            f"{tokens - len(replicated)} tokens that are not replicated"
        )
    cuts = [cut + len(replicated) * (cut > replicated.start) for cut in accumulate(shard_sizes[:-1])]
    return [range(*cut) for cut in pairwise([0, *cuts, tokens])]
