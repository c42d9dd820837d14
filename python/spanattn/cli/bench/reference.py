"""Plain float64 attention on some of a problem's rows, sharing no code with what it checks."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn.cli.bench.problem import Problem

_TOLERANCES = {torch.bfloat16: 3.7e-3, torch.float16: 5e-4, torch.float32: 1e-5, torch.float64: 1e-10}
_SAMPLED_ROWS, _SAMPLED_GROUPS = 64, 4
_MOST_SCORES = 1 << 25


class Reference:
    """Samples queries, and groups: a group is a batch row's key head with the query heads that read it.

    For backward, `dout` is zero outside the sample. The sample alone then decides its groups' `dk` and `dv`.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        shape, device = problem.shape, problem.q.device
        self._group_size = shape.heads // shape.kv_heads
        groups, rows = shape.batch * shape.kv_heads, shape.queries
        self.complete = problem.check_all_rows and groups * self._group_size * rows * shape.keys <= _MOST_SCORES
        if not self.complete:
            groups = min(groups, _SAMPLED_GROUPS)
            rows = max(1, min(rows, _SAMPLED_ROWS, _MOST_SCORES // (groups * self._group_size * shape.keys)))
        group = _sample(shape.batch * shape.kv_heads, groups, device)
        self._batch, self._kv_head = group // shape.kv_heads, group % shape.kv_heads
        self._rows = _sample(shape.queries, rows, device)

        self.dout: Tensor | None = None
        if problem.backward:
            self.dout = problem.q.new_zeros(*problem.q.shape[:-1], shape.value_size)
            self._by_group(self.dout)[self._query_index()] = torch.randn_like(self._query_sample(self.dout))
        self._expected = self._compute(torch.float64)
        self.tolerance = _TOLERANCES[problem.q.dtype] * (2 if problem.backward else 1)
        if problem.q.dtype == torch.float32:  # real models' scores can be too large for float32 to do that well
            self.tolerance = max(self.tolerance, 4 * self._largest_error(self._compute(torch.float32)))

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest relative L2 error of `[out]` or `[dq, dk, dv]`; infinite if any element at all is not finite."""
        if not all(bool(result.isfinite().all()) for result in results):
            return math.inf
        return self._largest_error([self._query_sample(results[0]), *map(self._key_sample, results[1:])])

    def _largest_error(self, samples: Sequence[Tensor]) -> float:
        return max(
            float((sample.double() - expected).norm()) / (float(expected.norm()) or 1.0)
            for sample, expected in zip(samples, self._expected, strict=True)
        )

    def _compute(self, dtype: torch.dtype) -> Sequence[Tensor]:
        problem, device = self._problem, self._problem.q.device
        samples = self._query_sample(problem.q), self._key_sample(problem.k), self._key_sample(problem.v)
        q, k, v = (sample.to(dtype).requires_grad_(problem.backward) for sample in samples)
        head = self._kv_head[:, None] * self._group_size + torch.arange(self._group_size, device=device)
        key = torch.arange(k.shape[1], device=device)
        visible = problem.pattern.visible(
            self._batch[:, None, None, None], head[:, None, :, None], self._rows[:, None, None], key
        )
        sees_any = visible.any(-1, keepdim=True)
        scale = q.shape[-1] ** -0.5 if problem.scale is None else problem.scale
        scores = (torch.einsum("gihd,gjd->gihj", q, k) * scale).masked_fill(~visible & sees_any, -math.inf)
        out = torch.einsum("gihj,gjd->gihd", scores.softmax(-1), v) * sees_any
        if self.dout is None:
            return [out]
        return torch.autograd.grad(out, (q, k, v), self._query_sample(self.dout).to(dtype))

    def _by_group(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor.detach(), 2, (-1, self._group_size))

    def _query_index(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._batch[:, None], self._rows, self._kv_head[:, None]

    def _query_sample(self, tensor: Tensor) -> Tensor:
        return self._by_group(tensor)[self._query_index()]

    def _key_sample(self, tensor: Tensor) -> Tensor:
        return tensor.detach()[self._batch, :, self._kv_head]


def _sample(population: int, count: int, device: torch.device) -> Tensor:
    """One from each of `count` equal stretches. The very last is always among them: ragged ends go wrong first."""
    generator = random.Random(0)
    stretches = [range(population * n // count, population * (n + 1) // count) for n in range(count - 1)]
    return torch.tensor([*map(generator.choice, stretches), population - 1], device=device)
