"""Time spanattn beside every peer that imports, after checking each against float64.

spanattn bench 'wan-*' nbhd-480p --json results.json --plot results.png
spanattn bench --pass bwd --peers cudnn,fa2 'gqa*'
spanattn bench --inputs layers.safetensors --causal --precision 8bit
spanattn bench --inputs video.safetensors --mask all --plot choices.png
torchrun --nproc-per-node 8 -m spanattn bench --pass both
spanattn bench --scaling --link-gbs 50
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
from rich.table import Table

import spanattn
from spanattn._runtime.abi import BACKEND_IDS
from spanattn._runtime.options import PRECISIONS
from spanattn.cli.bench import inputs, many, plot, record, report, tradeoffs
from spanattn.cli.bench.peers import PEERS, Peer
from spanattn.cli.bench.planning import PlanningWorkload, planning_workloads
from spanattn.cli.bench.problem import Problem
from spanattn.cli.bench.race import race
from spanattn.cli.bench.results import OURS, Outcome, Planning, Race
from spanattn.cli.bench.timing import Method
from spanattn.cli.bench.workloads import Workload, parallel_workloads, workloads
from spanattn.cli.common import (
    UsageError,
    add_device_argument,
    chosen_device,
    device_name,
    make_console,
    positive_int,
    require_extra,
)
from spanattn.cli.files import output_path, require_distinct


@dataclass(frozen=True)
class _Row:
    name: str
    direction: str
    shape: str
    source: Callable[[], Problem] | PlanningWorkload
    group: inputs.Group | None = None


class _Once(argparse.Action):
    """argparse would forget all but the last input, and an output could then overwrite one of the others."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, *_: object
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "it may be given only once")
        setattr(namespace, self.dest, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="rows to run, as globs (default: all)")
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="rows to leave out; repeatable")
    parser.add_argument("--list", action="store_true", help="show the chosen rows and run nothing")
    parser.add_argument("--pass", dest="passes", choices=["fwd", "bwd", "both"], default="fwd", help="default: fwd")
    parser.add_argument(
        "--peers",
        metavar="A,B",
        help=f"none, or some of {', '.join(peer.name for peer in PEERS)} (default: all that import)",
    )
    add_device_argument(parser)
    parser.add_argument("--backend", choices=list(BACKEND_IDS), help="for attention rows (default: the fastest)")
    parser.add_argument(
        "--precision", choices=list(PRECISIONS), default="full", help="8bit also times the approximate call"
    )
    parser.add_argument("--turns", type=positive_int, default=Method.turns, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--turn-ms",
        type=positive_int,
        default=Method.turn_ms,
        metavar="MS",
        help="a turn runs this long untimed, then this long timed (default: %(default)s)",
    )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the results, after every row")
    parser.add_argument("--plot", type=output_path, metavar="FILE", help="write a chart as PNG")
    own = parser.add_argument_group("your own inputs")
    own.add_argument(
        "--inputs", type=Path, action=_Once, metavar="FILE", help="safetensors with q, k, v or NAME.q, NAME.k, NAME.v"
    )
    own.add_argument("--layout", choices=["bshd", "bhsd"], help="order of batch, tokens (s), heads; default: bshd")
    own.add_argument("--causal", action="store_true", default=None, help="aligned to the bottom right")
    own.add_argument("--scale", type=float, help="default: 1 / sqrt(head size)")
    own.add_argument("--dtype", choices=list(inputs.DTYPES), help="cast to this (default: run as stored)")
    tradeoffs.add_arguments(own)
    many.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    require_distinct({"--inputs": arguments.inputs, "--json": arguments.json, "--plot": arguments.plot})
    device, console = chosen_device(arguments.device), make_console()
    is_many = many.is_asked_for(arguments)
    rows = _chosen_rows(arguments, device, is_many)
    if arguments.list:
        table = Table.grid(padding=(0, 2))
        for row in rows:
            table.add_row(row.name, row.direction, row.shape)
        console.print(table)
        return 0
    if is_many:
        if arguments.backend or arguments.precision != "full":
            raise UsageError(f"--{'backend' if arguments.backend else 'precision'} is for rows on one device")
        by_name = {workload.name: workload for workload in parallel_workloads(device, arguments.tokens)}
        return many.run(arguments, [(by_name[row.name], row.direction == "bwd") for row in rows], device)
    if arguments.mask:
        return tradeoffs.run(arguments, [row.group for row in rows if row.group is not None], device)
    if arguments.grid:
        raise UsageError("--grid is for the video masks; it needs --mask")
    if arguments.backend:
        _check_backend(arguments.backend, device)
    if arguments.plot:
        require_extra("matplotlib", "--plot")
    peers, method = _chosen_peers(arguments.peers), Method(arguments.turns, arguments.turn_ms)
    title = f"spanattn on {device_name(device)}, torch {torch.__version__}"
    if device.type == "cpu" and not arguments.inputs:
        title += ", GPU workloads scaled down"
    console.print(title, style="bold")
    console.print(f"Times are the {method}.\n")

    conditions = record.conditions(device, method, peers)
    races: list[Race] = []
    plannings: list[Planning] = []
    try:
        with report.Tracker(console, len(rows)) as tracker:
            for row in rows:
                result = _measure(row, device, arguments, peers, method, tracker.begin(row.name))
                if isinstance(result, Race):
                    races.append(result)
                else:
                    plannings.append(result)
                tracker.end(result)
                if arguments.json:
                    record.write_json(arguments.json, conditions, races, plannings)
    finally:  # an interrupted run still shows what it has
        report.show(console, races, plannings)
    if arguments.plot:
        if timed := [result for result in races if result.passed]:
            plot.write_plot(arguments.plot, timed, title)
        else:
            console.print(f"No attention row was timed, so {arguments.plot} was not written.", style="yellow")
    return 0 if all(result.passed for results in (races, plannings) for result in results) else 1


def _check_backend(name: str, device: torch.device) -> None:
    q = torch.zeros(1, 1, 64, dtype=torch.bfloat16, device=device)
    try:
        spanattn.explain(q, q, q, backend=name)
    except ValueError as error:
        raise UsageError(f"--backend: {error}") from None


def _measure(
    row: _Row,
    device: torch.device,
    arguments: argparse.Namespace,
    peers: list[Peer],
    method: Method,
    tell: Callable[[str], None],
) -> Race | Planning:
    try:
        if isinstance(row.source, PlanningWorkload):
            return row.source.measure(row.name, row.source.shape, device, method)
        problem = replace(row.source(), backend=arguments.backend, precision=arguments.precision)
        return race(row.name, problem, peers, method, tell)
    except Exception as exception:  # such as a row that is too large for this card
        if isinstance(row.source, PlanningWorkload):
            return Planning(row.name, Outcome.failed(exception), row.shape)
        return Race(row.name, row.direction, row.shape, outcomes={OURS: Outcome.failed(exception)})


def _chosen_rows(arguments: argparse.Namespace, device: torch.device, is_many: bool) -> list[_Row]:
    directions = ["fwd", "bwd"] if arguments.passes == "both" else [arguments.passes]
    if arguments.inputs:
        rows = list(_file_rows(arguments, directions, device))
    elif given := [
        name for name in ("layout", "causal", "scale", "dtype", "mask", "grid") if getattr(arguments, name) is not None
    ]:
        raise UsageError(f"--{given[0]} describes your own inputs; it needs --inputs")
    elif is_many:
        rows = list(_workload_rows(parallel_workloads(device, arguments.tokens), directions, device))
    else:
        rows = list(_built_in_rows(directions, device))
    for glob in arguments.names:
        if not any(fnmatchcase(row.name, glob) for row in rows):
            raise UsageError(f"no row of --pass {arguments.passes} matches {glob!r}; --list shows the names")

    def matches(row: _Row, globs: list[str]) -> bool:
        return any(fnmatchcase(row.name, glob) for glob in globs)

    chosen = [row for row in rows if matches(row, arguments.names or ["*"]) and not matches(row, arguments.skip)]
    if not chosen:
        raise UsageError("--skip leaves no row to run")
    return chosen


def _workload_rows(listed: list[Workload], directions: list[str], device: torch.device) -> Iterator[_Row]:
    for workload in listed:
        for direction in directions:
            if direction in workload.passes:
                build = partial(workload.build, device, direction == "bwd")
                yield _Row(workload.name, direction, str(workload.shape), build)


def _built_in_rows(directions: list[str], device: torch.device) -> Iterator[_Row]:
    yield from _workload_rows(workloads(device), directions, device)
    if "fwd" in directions:
        for planning in planning_workloads(device):
            yield _Row(planning.name, "plan", str(planning.shape), planning)


def _file_rows(arguments: argparse.Namespace, directions: list[str], device: torch.device) -> Iterator[_Row]:
    if arguments.scale is not None and not abs(arguments.scale) <= torch.finfo(torch.float32).max:
        raise UsageError(f"--scale is {arguments.scale}; it must be finite in float32")
    for group in inputs.read_groups(arguments.inputs, arguments.layout, inputs.DTYPES.get(arguments.dtype)):
        build = partial(group.build, bool(arguments.causal), arguments.scale)
        shape = str(build(torch.device("cpu")).shape)
        for direction in directions:
            yield _Row(group.name, direction, shape, partial(build, device, direction == "bwd"), group)


def _chosen_peers(names: str | None) -> list[Peer]:
    if names is None:
        return [peer for peer in PEERS if peer.missing() is None]
    known = {peer.name: peer for peer in PEERS}
    chosen = [] if names == "none" else list(dict.fromkeys(name.strip() for name in names.split(",")))
    for name in chosen:
        if name not in known:
            raise UsageError(f"--peers names {name!r}; it takes none, or some of {', '.join(known)}")
        if reason := known[name].missing():
            raise UsageError(f"--peers names {name}, which does not import: {reason}")
    return [known[name] for name in chosen]
