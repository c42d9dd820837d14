"""The forward kernel. A program owns a tile of one head's queries, and keys stream past it."""

from typing import Any, NamedTuple

import triton.language as tl

from spanattn.triton._jobs import (
    Job,
    Walk,
    clamp,
    in_reach,
    is_spoiled,
    locate,
    masked,
    query_work,
    start_of,
    walks,
)
from spanattn.triton._launch import jit
from spanattn.triton._memory import load_keys_and_values, load_own, numbers_at, store_own
from spanattn.triton._records import Inputs, Outputs, Plan, Spoiled
from spanattn.triton._scores import INFINITY, LN_2, LOG2_E, kept_cells, nan_where, rounded_to, scores_of


class Softmax(NamedTuple):
    """Each row's sums so far, of weights that are relative to its peak."""

    peak: tl.tensor
    total: tl.tensor
    rounded_total: tl.tensor  # of the weights as they were multiplied by V
    weighted_values: tl.tensor


@jit
def forward_kernel(
    inputs: Inputs, plan: Plan, spoiled: Spoiled, sinks: tl.tensor, outputs: Outputs, config: tl.constexpr
) -> None:
    number, head = query_work(plan.sequences, inputs.heads)
    job = locate(plan.sequences, number, config)
    q = load_own(inputs.q, job, head, job.is_inside, config.head_size, config.head_width)
    zeros = tl.zeros((config.own,), tl.float32)
    softmax = Softmax(zeros - INFINITY, zeros, zeros, tl.zeros((config.own, config.value_width), tl.float32))
    full, partial = walks(plan, job, head, False)
    keeps_excess: tl.constexpr = outputs.weight_excess is not None
    softmax = _attend(softmax, q, inputs, plan, job, head, partial, True, keeps_excess, config)
    softmax = _attend(softmax, q, inputs, plan, job, head, full, False, keeps_excess, config)
    _finish(softmax, inputs, job, head, is_spoiled(spoiled, job), sinks, outputs, config)


@jit
def _attend(
    softmax: Softmax,
    q: tl.tensor,
    inputs: Inputs,
    plan: Plan,
    job: Job,
    head: tl.tensor,
    walk: Walk,
    is_partial: tl.constexpr,
    keeps_excess: tl.constexpr,
    config: tl.constexpr,
) -> Any:
    peak, total, rounded_total, values = softmax
    start = start_of(job, walk, 0, config)
    for step in range(walk.steps):
        rows = in_reach(job, start, config) if is_partial else None
        k, v = load_keys_and_values(inputs, job, head, start, rows, config)
        scores = scores_of(q, k, inputs.scoring, job, head, start, config)[0]
        if is_partial:
            scores = masked(scores, plan, job, head, start, config)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        base = tl.where(new_peak == -INFINITY, 0, new_peak)
        decay = tl.exp2((peak - base) * inputs.scoring.exponent_scale)
        weights = tl.exp2((scores - base[:, None]) * inputs.scoring.exponent_scale)
        peak, total = new_peak, tl.fma(total, decay, tl.sum(weights, 1))
        if keeps_excess:
            rounded_total = tl.fma(rounded_total, decay, tl.sum(rounded_to(weights, v.dtype), 1))
        if inputs.scoring.dropout is not None:
            weights = tl.where(kept_cells(inputs, job, head, start, config), weights, 0)
        values = tl.dot(weights.to(v.dtype), v, values * decay[:, None], input_precision=config.precision)
        start = start_of(job, walk, step + 1, config)
    return Softmax(peak, total, rounded_total, values)


@jit
def _shares(peak: tl.tensor, other_peak: tl.tensor) -> Any:
    """The higher of two peaks, and what a sum that is relative to each becomes relative to it."""
    higher = tl.maximum(peak, other_peak)
    base = tl.where(higher == -INFINITY, 0, higher)
    return higher, tl.exp2((peak - base) * LOG2_E), tl.exp2((other_peak - base) * LOG2_E)


@jit
def _finish(
    softmax: Softmax,
    inputs: Inputs,
    job: Job,
    head: tl.tensor,
    is_bad: tl.tensor,
    sinks: tl.tensor,
    outputs: Outputs,
    config: tl.constexpr,
) -> None:
    peak, total, rounded_total, values = softmax
    has_keys = job.is_inside & (total != 0)
    rows = job.is_written
    if config.merges:
        rows &= has_keys | is_bad
    if outputs.max_scores is not None:
        highest = numbers_at(outputs.max_scores, job, head)
        tl.store(highest, tl.maximum(tl.load(highest, mask=has_keys), peak), mask=has_keys)
    if inputs.scoring.dropout is not None:
        values *= inputs.scoring.dropout.gain
    excess = rounded_total - total

    if sinks is not None:
        peak, own_share, sink_share = _shares(peak, tl.load(sinks + head))
        total, excess, values = total * own_share + sink_share, excess * own_share, values * own_share[:, None]
    if config.merges:
        held_lse = tl.load(numbers_at(outputs.lse, job, head), mask=has_keys, other=-INFINITY)
        holds_some = held_lse != -INFINITY
        peak, own_share, held_share = _shares(peak, held_lse)
        if outputs.lse_residual is not None:
            held_share *= tl.exp(tl.load(numbers_at(outputs.lse_residual, job, head), mask=holds_some, other=0))
        held = load_own(outputs.out, job, head, holds_some, config.value_size, config.value_width)
        total, values = total * own_share + held_share, values * own_share[:, None] + held * held_share[:, None]
        if outputs.weight_excess is not None:
            held_excess = tl.load(numbers_at(outputs.weight_excess, job, head), mask=holds_some, other=0)
            excess = excess * own_share + held_excess * held_share

    total = tl.where(has_keys, total, 1)
    inverse = nan_where(is_bad, 1 / total)
    _store_out(outputs, job, head, rows, tl.where(has_keys[:, None], values, 0) * inverse[:, None], config)
    if outputs.weight_excess is not None:
        tl.store(numbers_at(outputs.weight_excess, job, head), tl.where(has_keys, excess / total, 0), mask=rows)

    peak, log_total = tl.where(has_keys, peak, -INFINITY), tl.log2(total)
    if outputs.peak is not None:
        tl.store(numbers_at(outputs.peak, job, head), peak, mask=rows)
        tl.store(numbers_at(outputs.log_total, job, head), log_total, mask=rows)
    if not config.scales_first:
        peak *= inputs.scoring.scale
    lse = peak + log_total * LN_2
    if outputs.lse is not None:
        tl.store(numbers_at(outputs.lse, job, head), nan_where(is_bad, lse), mask=rows)
    if outputs.lse_residual is not None:
        residual = tl.where(has_keys, (peak - lse) + log_total * LN_2, 0)
        tl.store(numbers_at(outputs.lse_residual, job, head), residual, mask=rows)


@jit
def _store_out(
    outputs: Outputs, job: Job, head: tl.tensor, rows: tl.tensor, wide: tl.tensor, config: tl.constexpr
) -> None:
    out = wide.to(outputs.out.data.dtype.element_ty)
    store_own(outputs.out, job, head, rows, out, config.value_size)
    if outputs.out_residual is not None:
        bit: tl.constexpr = 15 - out.dtype.fp_mantissa_width  # of a float32: a 256th of out's last place
        lost = wide.to(tl.int32, bitcast=True) - out.to(tl.float32).to(tl.int32, bitcast=True)
        residual = clamp((lost + (1 << bit - 1)) >> bit, -128, 127)
        store_own(outputs.out_residual, job, head, rows, residual, config.value_size)
