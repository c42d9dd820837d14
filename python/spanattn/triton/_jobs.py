"""Device code: a program's job, the tiles that it visits, and their visible cells. It serves either axis."""

from typing import Any, NamedTuple

import triton.language as tl

from spanattn.triton._launch import jit
from spanattn.triton._records import Axis, Heads, Plan, Sequences, Spoiled


class Job(NamedTuple):
    """One tile of a sequence's own tokens. Tokens count from the call's first."""

    number: tl.tensor
    batch: tl.tensor
    segment: tl.tensor
    sequence: tl.tensor
    start: tl.tensor
    tokens: tl.tensor  # [own]
    is_written: tl.tensor  # [own]
    is_inside: tl.tensor  # [own]: and no padding
    own_origin: tl.tensor  # the sequence's first tokens, which may lie outside a call that is a part
    other_origin: tl.tensor
    diagonal: tl.tensor  # other - own where the sequence's two ends line up
    lower: tl.tensor  # the band's bounds on other - own
    upper: tl.tensor
    reach_begin: tl.tensor  # what the sequence, the band and the documents show to any token
    reach_end: tl.tensor
    anchor: tl.tensor  # the first token of tile 0
    first_tile: tl.tensor
    first_full: tl.tensor
    end_full: tl.tensor
    end_tile: tl.tensor


class Walk(NamedTuple):
    """Tiles to visit: those of a list, or else consecutive ones with one gap."""

    steps: tl.tensor
    is_listed: tl.tensor
    listed: tl.tensor
    first: tl.tensor
    gap_step: tl.tensor
    gap: tl.tensor


@jit
def clamp(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(value, lowest), highest)


@jit
def query_work(sequences: Sequences, heads: Heads) -> Any:
    """The program's job and query head. Heads that share keys run together, and a causal mask's long jobs first."""
    turn = tl.program_id(0) // heads.group
    head = turn // sequences.jobs * heads.group + tl.program_id(0) % heads.group
    return sequences.jobs - 1 - turn % sequences.jobs, head


@jit
def _bounds(sequences: Sequences, axis: Axis, segment: tl.tensor) -> Any:
    is_packed = sequences.is_packed != 0
    begin = tl.load(axis.edges + segment, mask=is_packed, other=0)
    end = tl.load(axis.edges + segment + sequences.is_packed, mask=is_packed | (sequences.is_padded != 0), other=0)
    return begin - axis.first, tl.where(is_packed | (sequences.is_padded != 0), end, axis.total) - axis.first


@jit
def _document_of(sequences: Sequences, batch: tl.tensor, tokens: tl.tensor, exist: tl.tensor) -> Any:
    documents, is_read = sequences.documents, exist & (sequences.has_documents != 0)
    ends = documents.data + batch * documents.sequence + 2 * tokens
    return tl.load(ends, mask=is_read, other=0), tl.load(ends + 1, mask=is_read, other=sequences.other.tokens)


@jit
def _seen_by(
    sequences: Sequences, batch: tl.tensor, token: tl.tensor, exists: tl.tensor, lower: tl.tensor, upper: tl.tensor
) -> Any:
    begin, end = _document_of(sequences, batch, token, exists)
    return tl.maximum(token + lower, begin), tl.minimum(token + upper + 1, end)


@jit
def locate(sequences: Sequences, number: tl.tensor, config: tl.constexpr) -> Any:
    is_packed, follows_grid = sequences.is_packed != 0, sequences.follows_grid != 0
    batch = number // sequences.jobs_a_row
    segment = tl.where(is_packed, tl.load(sequences.segment_of_job + number, mask=is_packed, other=0), batch)
    tile = number % sequences.jobs_a_row - tl.load(sequences.first_job + segment, mask=is_packed, other=0)
    own_origin, own_end = _bounds(sequences, sequences.own, segment)
    other_origin, other_end = _bounds(sequences, sequences.other, segment)

    begin = clamp(own_origin, sequences.begin, sequences.end)
    end = tl.where(is_packed, clamp(own_end, sequences.begin, sequences.end), sequences.end)
    corner = tl.where(follows_grid, begin // config.own * config.own, begin) + tile * config.own
    start = clamp(corner, begin, end)
    stop = tl.minimum(corner + config.own, end)
    is_sequence = ~is_packed | ((segment > 0) & (segment < sequences.segments - 1))
    inside_stop = tl.where(is_sequence, tl.minimum(stop, own_end), start)

    from_begin, from_end = other_origin - own_origin, other_end - own_end
    lower = tl.maximum(from_begin + sequences.lower_from_begin, from_end + sequences.lower_from_end)
    upper = tl.minimum(from_begin + sequences.upper_from_begin, from_end + sequences.upper_from_end)
    left = clamp(other_origin, 0, sequences.other.tokens)
    right = tl.where((start < inside_stop) & (lower <= upper), clamp(other_end, left, sequences.other.tokens), left)
    top_begin, top_end = _seen_by(sequences, batch, start, start < inside_stop, lower, upper)
    bottom_begin, bottom_end = _seen_by(sequences, batch, inside_stop - 1, start < inside_stop, lower, upper)
    reach_begin, reach_end = clamp(top_begin, left, right), clamp(bottom_end, left, right)
    common_begin, common_end = clamp(bottom_begin, left, right), clamp(top_end, left, right)

    anchor = tl.where(follows_grid, 0, left)
    first_tile = (reach_begin - anchor) // config.other
    end_tile = tl.where(reach_begin < reach_end, tl.cdiv(reach_end - anchor, config.other), first_tile)
    first_full = tl.minimum(tl.cdiv(common_begin - anchor, config.other), end_tile)
    end_full = clamp((common_end - anchor) // config.other, first_full, end_tile)

    row = tl.arange(0, config.own)
    return Job(
        number,
        batch,
        segment,
        tl.where(is_sequence, segment - sequences.is_packed, 0),
        start,
        start + row,
        row < tl.maximum(stop - start, 0).to(tl.int32),
        row < tl.maximum(inside_stop - start, 0).to(tl.int32),
        own_origin,
        other_origin,
        from_end,
        lower,
        upper,
        reach_begin.to(tl.int32),
        reach_end.to(tl.int32),
        anchor.to(tl.int32),
        first_tile.to(tl.int32),
        first_full.to(tl.int32),
        end_full.to(tl.int32),
        end_tile.to(tl.int32),
    )


@jit
def walks(plan: Plan, job: Job, head: tl.tensor, masks_all: tl.tensor) -> Any:
    """The full tiles and the partial ones. With `masks_all` every tile counts as partial."""
    is_listed = plan.sequences.follows_grid != 0
    counts = plan.pattern.lists + job.number * plan.pattern.job + head * plan.pattern.head
    unlisted_full = job.end_full - job.first_full
    full = tl.load(counts, mask=is_listed, other=unlisted_full)
    visited = full + tl.load(counts + 1, mask=is_listed, other=job.end_tile - job.first_tile - unlisted_full)
    full = tl.where(masks_all, 0, full)
    return (
        Walk(full, is_listed, counts + 2, job.first_full, full, full),
        Walk(visited - full, is_listed, counts + 2 + full, job.first_tile, job.first_full - job.first_tile, full),
    )


@jit
def start_of(job: Job, walk: Walk, step: tl.tensor, config: tl.constexpr) -> Any:
    """The first token of a step's tile. Loops ask a step ahead, so that Triton does not spend a stage on this load."""
    unlisted = walk.first + step + tl.where(step >= walk.gap_step, walk.gap, 0)
    tile = tl.load(walk.listed + step, mask=walk.is_listed & (step < walk.steps), other=unlisted)
    return job.anchor + tile * config.other


@jit
def in_reach(job: Job, start: tl.tensor, config: tl.constexpr) -> Any:
    """Which of a tile's other tokens may be read. The rest can hold NaN, or lie outside the tensor."""
    place = tl.arange(0, config.other)
    return (place >= job.reach_begin - start) & (place < job.reach_end - start)


@jit
def _pattern_cells(plan: Plan, job: Job, head: tl.tensor, start: tl.tensor, config: tl.constexpr) -> Any:
    bits, place = plan.pattern.bits, tl.arange(0, config.other)[None, :]
    row = ((job.start - plan.sequences.begin).to(tl.int32) + tl.arange(0, config.own)) // plan.pattern.grain.to(
        tl.int32
    )
    first_words = bits.data + job.batch * bits.batch + head * bits.head + start // 32 + row * bits.own
    words = tl.load(first_words, mask=job.is_inside, other=0)[:, None] >> start % 32
    for index in tl.static_range(1, config.other // 32):
        words = tl.where(place < 32 * index, words, tl.load(first_words + index, mask=job.is_inside, other=0)[:, None])
    return (words & 1 << place % 32) != 0


@jit
def masked(scores: tl.tensor, plan: Plan, job: Job, head: tl.tensor, start: tl.tensor, config: tl.constexpr) -> Any:
    """With minus infinity in a partial tile's hidden cells. Rows outside the sequence may hold anything."""
    row, place = tl.arange(0, config.own), tl.arange(0, config.other)[None, :]
    lower = clamp(job.start + job.lower - start, -config.own, config.other).to(tl.int32)
    upper = clamp(job.start + job.upper - start, -config.own, config.other).to(tl.int32)
    begin, end = tl.maximum(row + lower, job.reach_begin - start), tl.minimum(row + upper + 1, job.reach_end - start)
    if plan.sequences.has_documents != 0:
        first, stop = _document_of(plan.sequences, job.batch, job.tokens, job.is_inside)
        begin, end = tl.maximum(begin, (first - start).to(tl.int32)), tl.minimum(end, (stop - start).to(tl.int32))
    scores = tl.where((place >= begin[:, None]) & (place < end[:, None]), scores, float("-inf"))
    if plan.pattern.has_bits != 0:
        scores = tl.where(_pattern_cells(plan, job, head, start, config), scores, float("-inf"))
    return scores


@jit
def is_spoiled(spoiled: Spoiled, job: Job) -> Any:
    flags = spoiled.flags.data + job.batch * spoiled.flags.sequence + job.tokens * spoiled.flags.column
    return tl.load(flags, mask=job.is_written & (spoiled.is_audited != 0), other=0) != 0
