"""The backward kernels. The first owns queries and the second keys, so neither adds to another program's sums."""

from typing import Any, NamedTuple

import triton.language as tl

from spanattn.triton._jobs import Job, Walk, clamp, in_reach, is_spoiled, locate, masked, query_work, start_of, walks
from spanattn.triton._launch import jit
from spanattn.triton._memory import load_keys_and_values, load_own, load_tile, numbers_at, store_own, tile_at
from spanattn.triton._records import Inputs, Outputs, Plan, RowTerms, Sequences, Spoiled, Vectors
from spanattn.triton._scores import INFINITY, LOG2_E, cells_at, kept_cells, nan_where, rounded_to, scores_of

TERMS_A_LOAD = tl.constexpr(4)


class Gradients(NamedTuple):
    dout: Vectors
    dq: Vectors
    dk: Vectors
    dv: Vectors
    dlse: tl.tensor
    daddends: tl.tensor  # float32 `Cells` to add to


class Queries(NamedTuple):
    """A program's own, with their `RowTerms`."""

    q: tl.tensor
    dout: tl.tensor
    peak: tl.tensor
    log_total: tl.tensor
    delta: tl.tensor


@jit
def _first_term(terms: RowTerms, sequences: Sequences, job: Job, head: tl.tensor, anchor: tl.tensor) -> Any:
    """Where query 0 would be. Each packed sequence is moved on so that its tiles, from `anchor`, are aligned."""
    gaps = job.segment * sequences.is_packed * TERMS_A_LOAD + (-anchor & TERMS_A_LOAD - 1)
    return job.batch * terms.batch + head * terms.head + gaps


@jit
def _weights(scores: tl.tensor, peak: tl.tensor, log_total: tl.tensor, inputs: Inputs, config: tl.constexpr) -> Any:
    exponent = tl.fma(scores - peak, inputs.scoring.exponent_scale, -log_total)
    if config.scales_first:  # the peak may come from products that were rounded otherwise
        exponent = tl.where(exponent > 1, 0, exponent)
    return tl.exp2(exponent)


@jit
def _store_gradient(
    target: Vectors,
    job: Job,
    head: tl.tensor,
    gradient: tl.tensor,
    is_bad: tl.tensor,
    size: tl.constexpr,
    config: tl.constexpr,
) -> None:
    gradient = nan_where(is_bad[:, None], tl.where(job.is_inside[:, None], gradient, 0))
    if config.accumulates:
        gradient += load_own(target, job, head, job.is_written, size, gradient.shape[1])
    store_own(target, job, head, job.is_written, gradient, size)


@jit
def queries_kernel(
    inputs: Inputs,
    plan: Plan,
    spoiled: Spoiled,
    outputs: Outputs,
    gradients: Gradients,
    terms: RowTerms,
    config: tl.constexpr,
) -> None:
    """Writes dq, the addends' gradients and the row terms."""
    number, head = query_work(plan.sequences, inputs.heads)
    job = locate(plan.sequences, number, config)
    is_bad = is_spoiled(spoiled, job)
    queries = _load_queries(inputs, job, head, is_bad, outputs, gradients, config)
    anchor = tl.where(plan.sequences.follows_grid != 0, 0, clamp(job.own_origin, 0, plan.sequences.own.tokens))
    rows = _first_term(terms, plan.sequences, job, head, anchor) + job.tokens
    tl.store(terms.peak + rows, queries.peak, mask=job.is_written)
    tl.store(terms.log_total + rows, queries.log_total, mask=job.is_written)
    tl.store(terms.delta + rows, queries.delta, mask=job.is_written)

    dq = tl.zeros((config.own, config.head_width), tl.float32)
    full, partial = walks(plan, job, head, False)
    dq = _sum_over_keys(dq, queries, inputs, gradients, plan, job, head, full, False, config)
    dq = _sum_over_keys(dq, queries, inputs, gradients, plan, job, head, partial, True, config)
    dq = tl.where(queries.peak[:, None] == INFINITY, 0, dq * inputs.scoring.scale)
    _store_gradient(gradients.dq, job, head, dq, is_bad, config.head_size, config)


@jit
def _load_queries(
    inputs: Inputs,
    job: Job,
    head: tl.tensor,
    is_bad: tl.tensor,
    outputs: Outputs,
    gradients: Gradients,
    config: tl.constexpr,
) -> Any:
    log_total = tl.zeros((config.own,), tl.float32)
    if outputs.peak is not None:
        peak = tl.load(numbers_at(outputs.peak, job, head), mask=job.is_inside, other=-INFINITY)
        log_total = tl.load(numbers_at(outputs.log_total, job, head), mask=job.is_inside, other=0)
    else:
        peak = tl.load(numbers_at(outputs.lse, job, head), mask=job.is_inside, other=-INFINITY)
        if outputs.lse_residual is not None:
            log_total = tl.load(numbers_at(outputs.lse_residual, job, head), mask=job.is_inside, other=0) * LOG2_E
    # A query without keys may hold anything, and so may the gradients of its results.
    has_keys = (peak != -INFINITY) | (log_total != log_total)
    q = load_own(inputs.q, job, head, has_keys, config.head_size, config.head_width)
    dout = load_own(gradients.dout, job, head, has_keys, config.value_size, config.value_width)
    out = load_own(outputs.out, job, head, has_keys, config.value_size, config.value_width)

    wide = out.to(tl.float32)
    if outputs.out_residual is not None:
        residual = load_own(outputs.out_residual, job, head, has_keys, config.value_size, config.value_width)
        lost = residual.to(tl.int32) << 15 - out.dtype.fp_mantissa_width
        wide = (wide.to(tl.int32, bitcast=True) + lost).to(tl.float32, bitcast=True)
    delta = tl.sum(dout.to(tl.float32) * wide, 1)
    if outputs.weight_excess is not None:
        delta /= 1 + tl.load(numbers_at(outputs.weight_excess, job, head), mask=has_keys, other=0)
    if gradients.dlse is not None:
        delta -= tl.load(numbers_at(gradients.dlse, job, head), mask=has_keys, other=0)
    # From the weights NaN reaches all that a spoiled query has a part in.
    log_total = tl.where(has_keys, nan_where(is_bad, log_total), 0)
    return Queries(q, dout, tl.where(has_keys, peak, INFINITY), log_total, delta)


@jit
def _sum_over_keys(
    dq: tl.tensor,
    queries: Queries,
    inputs: Inputs,
    gradients: Gradients,
    plan: Plan,
    job: Job,
    head: tl.tensor,
    walk: Walk,
    is_partial: tl.constexpr,
    config: tl.constexpr,
) -> Any:
    start = start_of(job, walk, 0, config)
    for step in range(walk.steps):
        rows = in_reach(job, start, config) if is_partial else None
        k, v = load_keys_and_values(inputs, job, head, start, rows, config)
        scores, derivative = scores_of(queries.q, k, inputs.scoring, job, head, start, config)
        if is_partial:
            scores = masked(scores, plan, job, head, start, config)
        weights = _weights(scores, queries.peak[:, None], queries.log_total[:, None], inputs, config)
        dweights = tl.dot(queries.dout, tl.trans(v), input_precision=config.precision)
        if inputs.scoring.dropout is not None:
            dweights = tl.where(kept_cells(inputs, job, head, start, config), dweights * inputs.scoring.dropout.gain, 0)
        dscores = weights * (dweights - queries.delta[:, None])
        for index in tl.static_range(len(gradients.daddends)):
            pointers, is_writable = cells_at(gradients.daddends[index], job, head, start, config)
            tl.atomic_add(pointers, dscores, mask=is_writable, sem="relaxed")
        if inputs.scoring.softcap is not None:
            dscores *= derivative
        dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision=config.precision)
        start = start_of(job, walk, step + 1, config)
    return dq


@jit
def keys_kernel(
    inputs: Inputs, plan: Plan, spoiled: Spoiled, gradients: Gradients, terms: RowTerms, config: tl.constexpr
) -> None:
    """Writes dk, dv or both. The compiler drops the products that only the other needs."""
    key_head = tl.program_id(0) // plan.sequences.jobs
    job = locate(plan.sequences, tl.program_id(0) % plan.sequences.jobs, config)
    k = load_own(inputs.k, job, key_head, job.is_inside, config.head_size, config.head_width)
    v = load_own(inputs.v, job, key_head, job.is_inside, config.value_size, config.value_width)
    dk = tl.zeros((config.own, config.head_width), tl.float32)
    dv = tl.zeros((config.own, config.value_width), tl.float32)
    # The terms of a sequence's first dk nearly cancel in trained models, and partial tiles sum them more exactly.
    is_careful = (job.start == job.own_origin) & (k.dtype == tl.bfloat16)
    group = inputs.heads.group.to(tl.int32)
    for is_partial in tl.static_range(2):
        for head in range(key_head.to(tl.int32) * group, (key_head.to(tl.int32) + 1) * group):
            walk = walks(plan, job, head, is_careful)[is_partial]
            dk, dv = _sum_over_queries(
                dk, dv, k, v, inputs, gradients, terms, plan, job, head, walk, is_partial, config
            )
    if inputs.scoring.dropout is not None:
        dv *= inputs.scoring.dropout.gain
    is_bad = is_spoiled(spoiled, job)
    if config.writes_dk:
        _store_gradient(gradients.dk, job, key_head, dk * inputs.scoring.scale, is_bad, config.head_size, config)
    if config.writes_dv:
        _store_gradient(gradients.dv, job, key_head, dv, is_bad, config.value_size, config)


@jit
def _load_terms(pointers: tl.tensor, rows: tl.tensor) -> Any:
    """A load with a mask would take one number at a time."""
    terms = tl.load(pointers)
    if rows is not None:
        terms = tl.where(rows, terms, 0)
    return terms[None, :]


@jit
def _sum_over_queries(
    dk: tl.tensor,
    dv: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    inputs: Inputs,
    gradients: Gradients,
    terms: RowTerms,
    plan: Plan,
    job: Job,
    head: tl.tensor,
    walk: Walk,
    is_partial: tl.constexpr,
    config: tl.constexpr,
) -> Any:
    first, start = _first_term(terms, plan.sequences, job, head, job.anchor), start_of(job, walk, 0, config)
    for step in range(walk.steps):
        at = (first + start) // TERMS_A_LOAD * TERMS_A_LOAD + tl.arange(0, config.other)  # shows the alignment
        rows = in_reach(job, start, config) if is_partial else None
        q_tile = tile_at(inputs.q, job.batch, head, start, config.other, config.head_width)
        dout_tile = tile_at(gradients.dout, job.batch, head, start, config.other, config.value_width)
        q, dout = load_tile(q_tile, rows, config.head_size), load_tile(dout_tile, rows, config.value_size)

        scores, derivative = scores_of(k, q, inputs.scoring, job, head, start, config)
        if is_partial:
            scores = masked(scores, plan, job, head, start, config)
        weights = _weights(
            scores, _load_terms(terms.peak + at, rows), _load_terms(terms.log_total + at, rows), inputs, config
        )
        kept_weights = weights
        if inputs.scoring.dropout is not None:
            is_kept = kept_cells(inputs, job, head, start, config)
            kept_weights = tl.where(is_kept, weights, 0)
        dv = tl.dot(kept_weights.to(q.dtype), dout, dv, input_precision=config.precision)

        dweights = tl.dot(v, tl.trans(dout), input_precision=config.precision)
        if inputs.scoring.dropout is not None:
            dweights = tl.where(is_kept, dweights * inputs.scoring.dropout.gain, 0)
        dscores = weights * (dweights - _load_terms(terms.delta + at, rows))
        if inputs.scoring.softcap is not None:
            dscores *= derivative
        if is_partial and q.dtype == tl.bfloat16:
            rounded = rounded_to(dscores, q.dtype)
            dk = tl.dot(rounded.to(q.dtype), q, dk)
            dscores -= rounded
        dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision=config.precision)
        start = start_of(job, walk, step + 1, config)
    return dk, dv
