"""One shard's calls and messages, step by step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from spanattn.distributed._ranges import count, hull, overlap, union, without
from spanattn.distributed._routes import Routes, Transfer


class Call(NamedTuple):
    queries: range
    keys: range
    cells: float


class Step(NamedTuple):
    keys: Sequence[range]  # that the step's k and v hold
    incoming: list[Transfer]
    outgoing: list[Transfer]
    calls: list[Call]


class Schedule:
    def __init__(self, routes: Routes, index: int, by_transfer: bool = False) -> None:
        """With `by_transfer`, a call's keys are all those of one transfer, or of one of the shard's own stretches."""
        self.index, self.tokens = index, routes.shards[index]
        self.steps: list[Step] = []
        for n, transfers in enumerate(routes.transfers_of(index)):
            incoming = [transfer for transfer in transfers if transfer.target == index]
            outgoing = [transfer for transfer in transfers if transfer.source == index]
            keys = union(transfer.keys for transfer in incoming) if n else self.tokens
            if n and by_transfer:
                keys = sorted((transfer.keys for transfer in incoming), key=attrgetter("start"))
            calls = list(_calls(routes, routes.queries[index][n > 0], keys, by_transfer))
            self.steps.append(Step(keys, incoming, outgoing, calls))
        self._sort_rows()

    @staticmethod
    def of_team(routes: Routes, owners: Sequence[Sequence[range]], member: int) -> "Schedule":
        """For a team that is the whole ring: a step for the member's own keys, and one for the others'."""
        schedule = Schedule(routes, 0)
        transfers = [Transfer(other, member, keys) for other, owned in enumerate(owners) for keys in owned]
        schedule.steps = []
        for is_own in (True, False):
            incoming = [transfer for transfer in transfers if (transfer.source == member) == is_own]
            calls = _calls(routes, schedule.tokens, [transfer.keys for transfer in incoming], keeps_keys=True)
            schedule.steps.append(Step(schedule.tokens, incoming, [], list(calls)))
        schedule._sort_rows()
        return schedule

    def _sort_rows(self) -> None:
        rows = Counter(call.queries for step in self.steps for call in step.calls)
        # Queries of a single call get their final result from it. The others, keyless ones too, are merged.
        once = [queries for queries, calls in rows.items() if calls == 1]
        alone = [queries for queries in once if count(overlap(queries, other) for other in rows) == len(queries)]
        self.final = set(alone)
        self.merged = without(self.tokens, union(alone))

    def cells(self) -> float:
        return sum(call.cells for step in self.steps for call in step.calls)


def _calls(routes: Routes, queries: Sequence[range], keys: Sequence[range], keeps_keys: bool) -> Iterator[Call]:
    """For each pair of ranges, the smallest rectangle that holds its visible cells."""
    for rows in queries:
        for columns in keys:
            seen = routes.work.seen(rows, columns, routes.unit)
            if seen.cells:
                yield Call(hull(seen.queries), columns if keeps_keys else hull(seen.keys), seen.cells)
