"""The rows that time the planner alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import spanattn
from spanattn import masks
from spanattn._runtime.passes import plan_only
from spanattn.cli.bench.patterns import BLOCK, Blocks, Shape
from spanattn.cli.bench.reference import Reference
from spanattn.cli.bench.results import Outcome, Planning
from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns
from spanattn.cli.bench.workloads import WAN_480P, WAN_720P, Workload, neighborhood, shrunk

_MILLION_TOKENS = Shape(1, 1 << 20, 1 << 20, 1, 1)
_LIGHTX2V_COEFFICIENT = [1.0, 0.5, 0.056]


@dataclass(frozen=True)
class PlanningWorkload:
    name: str
    shape: Shape
    measure: Callable[[str, Shape, torch.device, Method], Planning]


def planning_workloads(device: torch.device) -> list[PlanningWorkload]:
    return [
        PlanningWorkload("plan-causal-1m", _MILLION_TOKENS, partial(_plan_alone, masks.causal())),
        PlanningWorkload("plan-window-1m", _MILLION_TOKENS, partial(_plan_alone, masks.window(1023, 0))),
        PlanningWorkload("plan-nbhd-720p", WAN_720P if device.type == "cuda" else shrunk(WAN_720P), _plan_folded_heads),
        PlanningWorkload("top-blocks", WAN_480P if device.type == "cuda" else shrunk(WAN_480P), _choose_top_blocks),
    ]


def folded_spans(blocks: Blocks, shape: Shape) -> tuple[Tensor, Tensor]:
    """One span for each kept block of each head, with the heads laid end to end on the token axis."""
    starts = blocks.keep[0].nonzero() * BLOCK
    ranges = torch.stack([starts, (starts + BLOCK).clamp(max=shape.queries)], -1)
    head_starts = torch.arange(shape.heads, device=starts.device) * shape.queries
    folded = (ranges + head_starts[:, None, None, None]).flatten(0, 1).int()
    return folded[:, 0].contiguous(), folded[:, 1].contiguous()


def _plan_alone(mask: masks.Mask, name: str, shape: Shape, device: torch.device, method: Method) -> Planning:
    tokens = torch.empty(shape.queries, shape.heads, shape.head_size, dtype=torch.bfloat16, device=device)
    plan = partial(plan_only, tokens, tokens, tokens, mask)
    row = Planning(name, Outcome("ok"), str(shape), spanattn.explain(tokens, tokens, tokens, mask).backend)
    row.plan_bytes = _size(plan())
    row.ours.ms = _median_times({"plan": plan}, device, method)["plan"]
    return row


def _plan_folded_heads(name: str, shape: Shape, device: torch.device, method: Method) -> Planning:
    """LightX2V's call: its current neighbourhood rule as spans over one head that holds every head's tokens."""
    blocks = neighborhood(shape, device, _LIGHTX2V_COEFFICIENT)
    problem = replace(Workload(name, shape).build(device), pattern=blocks)
    q, k, v = (t[0].transpose(0, 1).reshape(-1, 1, shape.head_size) for t in (problem.q, problem.k, problem.v))
    q_ranges, k_ranges = folded_spans(blocks, shape)
    mask = masks.spans(q_ranges, k_ranges).frozen()

    def attend() -> Tensor:
        return spanattn.attention(q, k, v, mask)

    reference = Reference(problem)
    error = reference.error([attend().reshape(1, shape.heads, shape.queries, -1).transpose(1, 2)])
    backend = spanattn.explain(q, k, v).backend  # given the mask, it would count the spans' tiles on the host
    row = Planning(name, Outcome.checked(error, reference.tolerance), str(shape), backend, spans=len(q_ranges))
    if row.passed:
        plan = partial(plan_only, q, k, v, mask)
        row.plan_bytes = _size(plan())
        times = _median_times({"plan": plan, "attend": attend}, device, method)
        row.ours.ms, row.attention_ms = times["plan"], times["attend"]
    return row


def _choose_top_blocks(name: str, shape: Shape, device: torch.device, method: Method) -> Planning:
    """Choosing a fifth of the blocks from q and k and planning them, beside the attention under that plan."""
    problem = Workload(name, shape).build(device)
    q, k, v = problem.q, problem.k, problem.v
    keep = torch.ops.spanattn.top_blocks(q, k, 0.2, BLOCK, BLOCK)[0]
    mask = masks.top_blocks(q, k, keep=0.2).frozen()

    def attend() -> Tensor:
        return spanattn.attention(q, k, v, mask)

    reference = Reference(replace(problem, pattern=Blocks(keep)))
    outcome = Outcome.checked(reference.error([attend()]), reference.tolerance)
    row = Planning(name, outcome, str(shape), spanattn.explain(q, k, v).backend)

    def plan() -> Tensor | None:
        return plan_only(q, k, v, masks.top_blocks(q, k, keep=0.2))

    if row.passed:
        row.plan_bytes = _size(plan())
        times = _median_times({"plan": plan, "attend": attend}, device, method)
        row.ours.ms, row.attention_ms = times["plan"], times["attend"]
    return row


def _size(plan: Tensor | None) -> int:
    return 0 if plan is None else plan.nbytes


def _median_times(calls: dict[str, Callable[[], object]], device: torch.device, method: Method) -> dict[str, float]:
    stopwatches = {name: Stopwatch(call, device, method) for name, call in calls.items()}
    for name in shuffled_turns(list(calls), method):
        stopwatches[name].take_turn()
    return {name: stopwatch.median_ms() for name, stopwatch in stopwatches.items()}
