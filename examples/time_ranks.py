"""Times each rank's kernels of a context-parallel layout, one rank after another on one GPU, against the single call.

    python examples/time_ranks.py [--ranks 8] [--tokens 75600] [--backward] [NAME ...]

Keys from other ranks are in place beforehand, so nothing waits for a link. 1.00 means that splitting cost nothing.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import spanattn
from spanattn.cli.bench.problem import Problem
from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns
from spanattn.cli.bench.workloads import parallel_workloads
from spanattn.distributed._functions import select
from spanattn.distributed._layout import Layout
from spanattn.distributed._rehearsal import Rehearsal
from spanattn.distributed._work import Work

METHOD = Method(turns=3, turn_ms=120)
Step = Callable[[], object]


def checked_step(ranks: Sequence[Rehearsal], expected: Tensor, is_backward: bool) -> Step:
    """All ranks' kernels. `expected` is the single call's `out`, with its tokens first."""
    steps: list[Step] = []
    for rank in ranks:
        results = rank.forward(for_gradients=is_backward)
        heads = slice(rank.heads.queries.start, rank.heads.queries.stop)
        own = select(expected, [range(len(expected))], rank.schedule.tokens)[:, :, heads].float()
        if not (results.out - own).norm() <= 5e-3 * own.norm():
            raise SystemExit("a rank's result differs from the single call's")
        steps.append(partial(rank.backward, torch.randn_like(results.out), results) if is_backward else rank.forward)

    def run_all() -> None:
        for step in steps:
            step()

    run_all()
    return run_all


def captured(step: Step) -> Step:
    """Without the host's time, which real ranks would spend side by side."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def report(name: str, problem: Problem, count: int) -> None:
    mask, inputs = problem.frozen_mask(), (problem.q, problem.k, problem.v)
    out = spanattn.attention(*inputs, mask)
    steps: dict[str, Step] = {"single": lambda: spanattn.attention(*inputs, mask)}
    if problem.backward:
        steps["single"] = partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
    steps["single"]()

    work = Work(problem.shape.queries, mask)
    ring, ulysses = Layout(work, count, count), Layout(work, count, 1)
    layouts = {
        "ring": [Rehearsal(ring, rank, *inputs) for rank in range(count)],
        "no spare": [Rehearsal(ring, rank, *inputs, spare_processors=0) for rank in range(count)],
        "ulysses": [Rehearsal(ulysses, rank, *inputs) for rank in range(count)],
    }
    eager = {who: checked_step(ranks, out.detach().transpose(0, 1), problem.backward) for who, ranks in layouts.items()}
    steps |= {who: captured(step) if out.is_cuda else step for who, step in eager.items()} | {"eager": eager["ring"]}
    stopwatches = {who: Stopwatch(step, out.device, METHOD) for who, step in steps.items()}
    for who in shuffled_turns(list(steps), METHOD):
        stopwatches[who].take_turn()

    single = stopwatches.pop("single").median_ms()
    schedules = [rank.schedule for rank in layouts["ring"]]
    cells = [schedule.cells() for schedule in schedules]
    calls = sum(len(step.calls) for schedule in schedules for step in schedule.steps)
    ratios = "".join(f"{stopwatch.median_ms() / single:10.3f}" for stopwatch in stopwatches.values())
    print(f"{name:14}{max(cells) * count / sum(cells):14.3f}{calls:7}{single:11.2f}{ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="rows of `spanattn bench --scaling --list`; default: all with a mask")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--backward", action="store_true")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workloads = {workload.name: workload for workload in parallel_workloads(device, arguments.tokens)}
    if unknown := set(arguments.names) - set(workloads):
        parser.error(f"no row is named {min(unknown)}; there are {', '.join(workloads)}")
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured

    print(f"{workloads['cp-full'].shape} on {arguments.ranks} ranks; times are multiples of the single call")
    print(f"{'':14}{'busiest / mean':>14}{'calls':>7}{'single, ms':>11}", end="")
    print("".join(f"{who:>10}" for who in ("ring", "no spare", "ulysses", "eager")))
    for name in arguments.names or [name for name in workloads if name != "cp-full"]:
        report(name, workloads[name].build(device, arguments.backward), arguments.ranks)


if __name__ == "__main__":
    main()
