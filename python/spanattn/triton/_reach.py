"""Bounds the other tokens that each stretch of own tokens can see, so that a long pattern is drawn only there."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from spanattn.masks._geometry import Part
from spanattn.masks._raster import evaluate
from spanattn.masks._terms import SPANS, Term
from spanattn.triton import _launch
from spanattn.triton._jobs import locate
from spanattn.triton._launch import jit
from spanattn.triton._records import Config, Sequences


@jit
def reach_kernel(sequences: Sequences, reaches: tl.tensor, config: tl.constexpr) -> None:
    job = locate(sequences, tl.program_id(0), config)
    tl.store(reaches + 3 * job.number, job.start)
    tl.store(reaches + 3 * job.number + 1, job.reach_begin)
    tl.store(reaches + 3 * job.number + 2, job.reach_end)


def reaches_of(
    stretches: Sequence[range], sequences: Sequences, pattern: Sequence[Term], part: Part, config: Config
) -> list[range]:
    """Waits for the device. `sequences` cover all the stretches, and a reach may be empty."""
    jobs = sequences.own.edges.new_empty((sequences.jobs, 3))
    tiles = Config(config.own, config.other, warps=1, stages=1)
    _launch.run(_launch.Launch(reach_kernel, sequences.jobs, (sequences, jobs), tiles), jobs.device)
    of_jobs = _hulls(stretches, torch.stack([jobs[:, 0], jobs[:, 0] + 1], 1), jobs[:, 1:])

    def of_leaf(_index: int, term: Term) -> Tensor:
        q_ranges, k_ranges = term.tensors[:2] if term.kind == SPANS else (None, None)
        if q_ranges is None or k_ranges is None or not len(q_ranges):
            return of_jobs
        queries = q_ranges.long().clamp(0, part.whole.queries) - part.queries.start
        keys = k_ranges.long().clamp(0, part.whole.keys) - part.keys.start
        return _hulls(stretches, *((keys, queries) if config.owns_keys else (queries, keys)))

    hulls = evaluate(pattern, of_leaf, torch.minimum, torch.maximum).minimum(of_jobs)
    return [range(-negated_begin, end) for negated_begin, end in hulls.tolist()]


def _hulls(stretches: Sequence[range], own: Tensor, other: Tensor) -> Tensor:
    """Of the rectangles that meet each stretch. Beginnings are negated, so that the larger is always the wider."""
    nothing = -(1 << 40)
    bounds = torch.stack([-other[:, 0], other[:, 1]], 1).masked_fill_(other[:, :1] >= other[:, 1:], nothing)
    misses = ((own[:, 1:] <= stretch.start) | (own[:, :1] >= stretch.stop) for stretch in stretches)
    return torch.stack([bounds.masked_fill(miss, nothing).amax(0) for miss in misses])
