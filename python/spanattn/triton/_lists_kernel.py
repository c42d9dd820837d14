"""The kernel that lists each job's tiles under a pattern."""

from typing import Any

import triton.language as tl

from spanattn.triton._jobs import Job, locate
from spanattn.triton._launch import jit
from spanattn.triton._records import Cells, Plan

# What a pattern shows of a tile. Their number is that of the true answers to "any cell?" and "every cell?".
_SOME = tl.constexpr(1)
_ALL = tl.constexpr(2)
_TILES_A_STEP = tl.constexpr(256)


@jit
def lists_kernel(plan: Plan, coverage: Cells, config: tl.constexpr) -> None:
    head = tl.program_id(0) // plan.sequences.jobs
    job = locate(plan.sequences, tl.program_id(0) % plan.sequences.jobs, config)
    row = (job.start - plan.sequences.begin) // config.own
    tiles = coverage.data + job.batch * coverage.batch + head * coverage.head + row * coverage.own
    counts = plan.pattern.lists + job.number * plan.pattern.job + head * plan.pattern.head
    full = _append(counts + 2, tiles, coverage.other, job, True)
    tl.store(counts, full)
    tl.store(counts + 1, _append(counts + 2 + full, tiles, coverage.other, job, False))


@jit
def _append(listed: tl.tensor, tiles: tl.tensor, stride: tl.tensor, job: Job, wants_full: tl.constexpr) -> Any:
    count = 0
    for first in range(job.first_tile, job.end_tile, _TILES_A_STEP):
        tile = first + tl.arange(0, _TILES_A_STEP)
        shown = tl.load(tiles + tile * stride, mask=tile < job.end_tile, other=0)
        is_full = (shown == _ALL) & (tile >= job.first_full) & (tile < job.end_full)
        is_wanted = is_full if wants_full else (shown >= _SOME) & ~is_full
        tl.store(listed + count + tl.cumsum(is_wanted.to(tl.int32), 0) - 1, tile, mask=is_wanted)
        count += tl.sum(is_wanted.to(tl.int32))
    return count
