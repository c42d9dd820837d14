"""The benchmark under torchrun: each strategy of `ContextParallel` on all ranks, beside one device alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.distributed as dist
from rich.table import Table
from torch import Tensor

import spanattn
from spanattn.cli.bench.problem import Problem
from spanattn.cli.bench.reference import Reference
from spanattn.cli.bench.timing import Method, Stopwatch
from spanattn.distributed import ContextParallel

_ALONE = "one device"


@dataclass
class Timing:
    name: str
    direction: str
    strategy: str
    ring_size: int
    error: float
    passed: bool
    ms: float | None = None  # of the slowest rank; None for a wrong result
    tflops: float | None = None  # of all ranks together
    speedup: float | None = None


class _GroupStopwatch(Stopwatch):
    """Every rank reads the slowest one's time, and so makes the same number of calls."""

    def _ms_a_call(self, calls: int) -> float:
        ms = torch.tensor(super()._ms_a_call(calls), dtype=torch.float32, device=self._device)
        dist.all_reduce(ms, dist.ReduceOp.MAX)
        return ms.item()


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def measure(name: str, problem: Problem, method: Method) -> list[Timing]:
    """Every rank has the same whole problem, which it needs for the check."""
    mask, whole, rows = problem.frozen_mask(), (problem.q, problem.k, problem.v), []
    steps = {_ALONE: _step(lambda q, k, v: spanattn.attention(q, k, v, mask), whole)}
    reference = Reference(problem)
    strategies: tuple[Literal["ring", "ulysses", "hybrid"], ...] = ("ring", "ulysses", "hybrid")
    for strategy in strategies:
        cp = ContextParallel(problem.shape.queries, mask, strategy=strategy)
        if strategy == "hybrid" and cp.strategy != "hybrid":
            continue
        local = [cp.shard(tensor.detach()).requires_grad_(problem.backward) for tensor in whole]
        out = cp.attention(*local)
        results = (out,) if reference.dout is None else torch.autograd.grad(out, local, cp.shard(reference.dout))
        error = torch.tensor(reference.error([cp.gather(result) for result in results]), device=out.device)
        dist.all_reduce(error, dist.ReduceOp.MAX)
        direction, passed = "bwd" if problem.backward else "fwd", error.item() <= reference.tolerance
        rows.append(Timing(name, direction, strategy, cp.ring_size, error.item(), passed))
        if passed:
            steps[strategy] = _step(cp.attention, local)

    stopwatches = {who: _GroupStopwatch(step, problem.q.device, method) for who, step in steps.items()}
    for stopwatch in [*stopwatches.values()] * method.turns:
        stopwatch.take_turn()
    for row in rows:
        if row.passed:
            row.ms = stopwatches[row.strategy].median_ms()
            row.tflops, row.speedup = problem.operations() / row.ms / 1e9, stopwatches[_ALONE].median_ms() / row.ms
    return rows


def table(rows: list[Timing]) -> Table:
    result = Table("row", "pass", "strategy", "ring", "error", "ms", "TFLOP/s", f"x {_ALONE}", box=None)
    for row in rows:
        figures = [f"{figure:.4g}" for figure in (row.ms, row.tflops, row.speedup)] if row.passed else ["wrong"]
        result.add_row(row.name, row.direction, row.strategy, str(row.ring_size), f"{row.error:.1e}", *figures)
    return result


def _step(attend: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Callable[[], object]:
    out = attend(*inputs)
    if not out.requires_grad:
        return partial(attend, *inputs)
    return partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
