"""Device code: a tile's scores and its dropout, as `[own, other]`."""

from typing import Any

import triton.language as tl

from spanattn.triton._jobs import Job, in_reach
from spanattn.triton._launch import jit
from spanattn.triton._records import Cells, Inputs, Scoring

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))
_PHILOX_ROUNDS = tl.constexpr(7)


@jit
def nan_where(condition: tl.tensor, values: tl.tensor) -> Any:
    return tl.where(condition, float("nan"), values)


@jit
def rounded_to(values: tl.tensor, dtype: tl.constexpr) -> Any:
    """Still as float32, and as a cast would but for ties and subnormals. A cast and back costs as much as `exp2`."""
    last_place: tl.constexpr = 1 << 23 - dtype.fp_mantissa_width
    return (values.to(tl.int32, bitcast=True) + last_place // 2 & -last_place).to(tl.float32, bitcast=True)


@jit
def _tanh(x: tl.tensor) -> Any:
    """Triton has none for every target. Near zero the exponential would cancel, so a series takes over."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    return tl.where(square < 1 / 16, tl.fma(series * square, x, x), 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@jit
def cells_at(cells: Cells, job: Job, head: tl.tensor, start: tl.tensor, config: tl.constexpr) -> Any:
    """Pointers, and which of them may be followed."""
    rows = cells.data + job.batch * cells.batch + head * cells.head + job.tokens * cells.own
    pointers = rows[:, None] + ((start + tl.arange(0, config.other)) * cells.other)[None, :]
    return pointers, job.is_inside[:, None] & in_reach(job, start, config)[None, :]


@jit
def _thirds(values: tl.tensor) -> Any:
    """Three bfloat16 numbers whose sum is a float32, the largest first."""
    high = values.to(tl.bfloat16)
    rest = values - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@jit
def _products_of_thirds(own: tl.tensor, other: tl.tensor, owns_keys: tl.constexpr) -> Any:
    """Triton's "bf16x6" orders its terms by operand, so k q^T would not have the bits of q k^T."""
    left, right = _thirds(own), _thirds(other)
    small = tl.dot(left[1], right[1])
    for third in tl.static_range(2, 0, -1):
        if owns_keys:
            small = tl.dot(left[third], right[0], tl.dot(left[0], right[third], small))
        else:
            small = tl.dot(left[0], right[third], tl.dot(left[third], right[0], small))
    return tl.dot(left[0], right[0], tl.where(small != small, 0, small))  # an infinity's lesser thirds are NaN


@jit
def scores_of(
    own: tl.tensor,
    other: tl.tensor,
    scoring: Scoring,
    job: Job,
    head: tl.tensor,
    start: tl.tensor,
    config: tl.constexpr,
) -> Any:
    """The scores, and the softcap's derivative."""
    if config.precision == "bf16x6":
        scores = _products_of_thirds(own, tl.trans(other), config.owns_keys)
    else:
        scores = tl.dot(own, tl.trans(other), input_precision=config.precision)
    derivative = 1.0
    if config.scales_first:
        scores *= scoring.scale
    if scoring.softcap is not None:
        ratio = _tanh(scores / scoring.softcap)
        scores, derivative = ratio * scoring.softcap, 1 - ratio * ratio
    for index in tl.static_range(len(scoring.addends)):
        pointers, is_readable = cells_at(scoring.addends[index], job, head, start, config)
        scores += tl.load(pointers, mask=is_readable, other=0).to(tl.float32)
    if scoring.slopes is not None:
        slope = tl.load(scoring.slopes.data + job.sequence * scoring.slopes.sequence + head * scoring.slopes.column)
        distance = (job.tokens + job.diagonal - start).to(tl.int32)[:, None] - tl.arange(0, config.other)[None, :]
        scores -= slope.to(tl.float32) * tl.abs(distance).to(tl.float32)
    return scores, derivative


@jit
def kept_cells(inputs: Inputs, job: Job, head: tl.tensor, start: tl.tensor, config: tl.constexpr) -> Any:
    """By the rule in docs/api.md. A tile may start anywhere in the rule's blocks, so each cell draws for itself."""
    zeros = tl.zeros((config.own, config.other), tl.uint32)
    own = (job.tokens - job.own_origin).to(tl.uint32)[:, None]
    other = (start - job.other_origin + tl.arange(0, config.other)).to(tl.uint32)[None, :]
    if config.owns_keys:
        i, j = other, own
    else:
        i, j = own, other
    first, second, third, fourth = tl.philox(
        tl.load(inputs.scoring.dropout.seed),
        zeros + (j // 16 * 4 + j % 8 // 2),
        zeros + (i // 16 * 8 + i % 8),
        zeros + (inputs.heads.first + head).to(tl.uint32),
        zeros + job.sequence.to(tl.uint32),
        _PHILOX_ROUNDS,
    )
    word = tl.where(j % 16 < 8, tl.where(i % 16 < 8, first, second), tl.where(i % 16 < 8, third, fourth))
    return (word >> (j % 2 * 16) & 0xFFFF).to(tl.int32) >= inputs.scoring.dropout.threshold.to(tl.int32)
