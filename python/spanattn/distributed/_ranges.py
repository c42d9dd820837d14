"""Sets of tokens as sorted, disjoint ranges. A tensor that holds such a set has its tokens end to end."""

from collections.abc import Iterable, Sequence
from operator import attrgetter


def count(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def hull(ranges: Sequence[range]) -> range:
    return range(ranges[0].start, ranges[-1].stop)


def union(ranges: Iterable[range], bridged_gap: int = 0) -> list[range]:
    joined: list[range] = []
    for part in sorted(filter(None, ranges), key=attrgetter("start")):
        if joined and part.start <= joined[-1].stop + bridged_gap:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, part.stop))
        else:
            joined.append(part)
    return joined


def common(first: Iterable[range], second: Sequence[range]) -> list[range]:
    return [shared for a in first for b in second if (shared := overlap(a, b))]


def without(ranges: Sequence[range], removed: Sequence[range]) -> list[range]:
    edges = [0, *(edge for part in removed for edge in (part.start, part.stop)), ranges[-1].stop if ranges else 0]
    return common(ranges, [range(*gap) for gap in zip(edges[::2], edges[1::2], strict=True)])


def place_in(held: Sequence[range], tokens: range) -> slice:
    """Where a tensor that holds `held` has `tokens`, which must be among them."""
    start = count(overlap(part, range(tokens.start)) for part in held)
    return slice(start, start + len(tokens))


def tokens_at(held: Sequence[range], places: range) -> list[range]:
    """What a tensor that holds `held` has at `places`."""
    found, start = [], 0
    for part in held:
        found.append(part[max(places.start - start, 0) : max(places.stop - start, 0)])
        start += len(part)
    return union(found)


def even_share(total: int, shares: int, index: int) -> range:
    return range(total * index // shares, total * (index + 1) // shares)
