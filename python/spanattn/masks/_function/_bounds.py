"""Decides whole squares of cells without evaluating them, from the lowest and highest that each value can be there.

A value that depends on only the query or only the key is computed exactly, in linear time. Where the two meet, most
operators rise or fall with each operand, and so take their extremes at the operands' own. Any other leaves the square
in doubt, and its cells are evaluated one by one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn.masks._function._cells import Evaluator, Rectangles, is_constant_along_tokens, is_elementwise
from spanattn.masks._function._program import KEY, QUERY, Step, Value, aten

_COMPARISONS = {aten.lt, aten.le, aten.gt, aten.ge}
_SELECTIONS = {aten.minimum, aten.maximum, aten.clamp, aten.clamp_min, aten.clamp_max, aten.where, aten.clone}
_ROUNDINGS = {aten.floor, aten.ceil, aten.trunc, aten.round}
_DIVISIONS = {aten.div, aten.floor_divide}
# These have a third extreme, at zero.
_EVEN = {aten.abs, aten.pow}
_MAY_OVERFLOW = {aten.add, aten.sub, aten.rsub, aten.mul, aten.neg, aten.sqrt, aten._to_copy, *_EVEN, *_DIVISIONS}
_MONOTONE = _COMPARISONS | _SELECTIONS | _ROUNDINGS | _MAY_OVERFLOW
# Far enough inside int64 that float64's rounding cannot hide an overflow.
_SAFE = 1 << 62


class _Bounds(NamedTuple):
    ends: Tensor  # the lowest and the highest, which broadcast to [2, rectangles, rows of squares, columns]
    doubt: Tensor | None = None  # where the ends of a number mean nothing


def decide(evaluator: Evaluator, rectangles: Rectangles, side: int) -> Tensor:
    """Whether each square surely shows all its cells, and whether it may show any. Broadcasts as `_Bounds.ends`."""
    exact = evaluator.start(rectangles)
    bounds: dict[int, _Bounds] = {}

    def bounds_of(value: Value) -> _Bounds:
        if value.number not in bounds:
            bounds[value.number] = _extremes(exact[value.number], side)
        return bounds[value.number]

    for step in evaluator.program.steps:
        if not step.results or not {QUERY, KEY} <= step.results[0].reads:
            evaluator.run(step, exact)
        elif _is_bounded(step):
            bounds[step.results[0].number] = _apply(step, [bounds_of(value) for value in step.operands()])
        else:
            bounds |= {value.number: _unknown(value.dtype, evaluator.device) for value in step.results}
    return bounds_of(evaluator.program.result).ends


def _extremes(values: Tensor, side: int) -> _Bounds:
    axis = 1 if values.shape[1] != 1 else 2
    ends = torch.stack(values.unflatten(axis, (-1, min(side, values.shape[axis]))).aminmax(dim=axis + 1))
    return _Bounds(ends, ~ends.isfinite().all(0) if ends.is_floating_point() else None)


def _unknown(dtype: torch.dtype, device: torch.device) -> _Bounds:
    ends = torch.arange(2, device=device).view(2, 1, 1, 1)
    return _Bounds(ends.to(dtype), None if dtype == torch.bool else ends[1].bool())


def _is_bounded(step: Step) -> bool:
    operator, operands = step.operator.overloadpacket, step.operands()
    if (
        not is_elementwise(step)
        or len(step.results) != 1
        or any(v.dtype.is_complex for v in (*operands, *step.results))
    ):
        return False
    if all(value.dtype == torch.bool for value in operands):  # a boolean has no values but its ends
        return True
    if operator in _DIVISIONS:
        return is_constant_along_tokens(step.arguments[1])
    if operator is aten.pow:
        return not isinstance(step.arguments[1], Value) and step.arguments[1] in (0.5, 2)
    if operator in _MAY_OVERFLOW and step.results[0].dtype == torch.bool:
        return False
    return operator in _MONOTONE or operator in (aten.eq, aten.ne)


def _apply(step: Step, operands: list[_Bounds]) -> _Bounds:
    operator, dtype = step.operator.overloadpacket, step.results[0].dtype
    points = [operand.ends for operand in operands]
    if operator in _EVEN and points[0].dtype != torch.bool:
        points[0] = torch.cat([points[0], points[0][:1].clamp(min=0).minimum(points[0][1:])])
    if operator in (aten.eq, aten.ne):
        (all_above, some_above), (all_below, some_below) = (
            _ends(_at_corners(step._replace(operator=order), points)) for order in (aten.ge, aten.le)
        )
        ends = torch.stack([all_above & all_below, some_above & some_below])
        ends = ends if operator is aten.eq else ~ends.flip(0)
    else:
        ends = _ends(corners := _at_corners(step, points))
    doubts = [operand.doubt for operand in operands if operand.doubt is not None]
    if dtype.is_floating_point:
        doubts.append(~corners.isfinite().all(0))
    elif dtype != torch.bool and operator in _MAY_OVERFLOW:
        wide = [point.double() for point in points]
        true = wide[0] if operator is aten._to_copy else _at_corners(step, wide)
        limits = torch.iinfo(dtype)
        doubts.append((true.clamp(max(limits.min, -_SAFE), min(limits.max, _SAFE)) != true).any(0))
    if not doubts:
        return _Bounds(ends)
    doubt = doubts.pop()
    for other in doubts:
        doubt = doubt | other
    return _Bounds(torch.stack([ends[0] & ~doubt, ends[1] | doubt])) if dtype == torch.bool else _Bounds(ends, doubt)


def _at_corners(step: Step, points: list[Tensor]) -> Tensor:
    """The results for every choice of one point of each operand, along the first axis."""
    count = len(points)
    spread = iter([p.view(*[1] * n, -1, *[1] * (count - 1 - n), *p.shape[1:]) for n, p in enumerate(points)])
    arguments, keywords = step.bound(lambda _: next(spread))
    keywords.pop("device", None)
    corners: Tensor = step.operator(*arguments, **keywords)
    return corners.flatten(0, count - 1)


def _ends(corners: Tensor) -> Tensor:
    return torch.stack(corners.aminmax(dim=0))
