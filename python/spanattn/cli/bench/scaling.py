"""An estimate of the forward pass on many devices, made on one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich.table import Table

import spanattn
from spanattn.cli.bench.problem import Problem
from spanattn.cli.bench.timing import Method, Stopwatch
from spanattn.distributed._layout import Layout, cheapest, heads_of, ring_sizes
from spanattn.distributed._rehearsal import Rehearsal
from spanattn.distributed._schedule import Schedule
from spanattn.distributed._work import Work


@dataclass(frozen=True)
class Estimate:
    name: str
    ranks: int
    strategy: str
    ring_size: int
    imbalance: float  # the busiest rank's cells over the mean
    received_mb: float  # by the rank that receives the most
    measured_kernels_ms: float  # the busiest rank's
    estimated_ms: float
    estimated_speedup: float


def estimates(name: str, problem: Problem, ranks: Sequence[int], link_gbs: float, method: Method) -> Iterator[Estimate]:
    """For the ring, and for `auto` where that chooses something else."""
    shape, mask, inputs = problem.shape, problem.frozen_mask(), (problem.q, problem.k, problem.v)
    work, heads = Work(shape.queries, mask), (shape.heads, shape.kv_heads)
    alone_ms = _median_ms(lambda: spanattn.attention(*inputs, mask), problem, method)
    vector_bytes = problem.q.element_size() * (shape.head_size + shape.value_size) / 2
    vector_ms = vector_bytes / link_gbs / 1e6
    for count in ranks:
        layouts = {size: Layout(work, count, size) for size in ring_sizes("auto", count, None, shape.heads)}
        for layout in dict.fromkeys((layouts[count], cheapest(layouts.values(), heads))):
            schedules = [Schedule(layout.routes, shard) for shard in range(layout.ring_size)]
            cells = [schedule.cells() for schedule in schedules]
            rehearsal = Rehearsal(layout, layout.team(cells.index(max(cells)))[0], *inputs)
            kernels_ms = _median_ms(rehearsal.forward, problem, method)
            from_team, from_ring = layout.received_vectors(*heads)
            key_ms = 2 * len(heads_of(0, layout.team_size, *heads).keys) * vector_ms
            ms = ring_ms(schedules, kernels_ms / max(cells), key_ms) + from_team * vector_ms
            imbalance, received_mb = max(cells) * len(cells) / sum(cells), (from_team + from_ring) * vector_bytes / 1e6
            yield Estimate(
                name, count, layout.strategy, layout.ring_size, imbalance, received_mb, kernels_ms, ms, alone_ms / ms
            )


def ring_ms(schedules: Sequence[Schedule], cell_ms: float, key_ms: float) -> float:
    """When the last shard ends. A step's transfers start once both sides have begun the step before it."""
    clocks = [0.0] * len(schedules)
    for n in range(len(schedules[0].steps)):
        began = clocks.copy()
        for shard, schedule in enumerate(schedules):
            clocks[shard] += cell_ms * sum(call.cells for call in schedule.steps[n].calls)
            for following in schedule.steps[n + 1 : n + 2]:
                for transfers in (following.incoming, following.outgoing):
                    start, travelling = 0.0, 0
                    for source, target, keys in transfers:
                        if source != target:
                            start, travelling = max(start, began[source], began[target]), travelling + len(keys)
                    clocks[shard] = max(clocks[shard], start + key_ms * travelling)
    return max(clocks)


def table(rows: Sequence[Estimate]) -> Table:
    columns = ("busiest / mean", "MB received", "measured kernels, ms", "estimated ms", "estimated speed-up")
    result = Table("row", "ranks", "strategy", "ring", *columns, box=None)
    for row in rows:
        figures = (row.imbalance, row.received_mb, row.measured_kernels_ms, row.estimated_ms, row.estimated_speedup)
        result.add_row(row.name, str(row.ranks), row.strategy, str(row.ring_size), *(f"{x:.4g}" for x in figures))
    return result


def _median_ms(call: Callable[[], object], problem: Problem, method: Method) -> float:
    call()
    stopwatch = Stopwatch(call, problem.q.device, method)
    for _ in range(method.turns):
        stopwatch.take_turn()
    return stopwatch.median_ms()
