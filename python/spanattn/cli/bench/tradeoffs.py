"""What each video mask and precision costs in error, and gains in time, on a user's own q, k and v."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from rich import box
from rich.table import Table
from torch import Tensor

import spanattn
from spanattn._runtime.options import Precision
from spanattn.cli.bench import inputs, record
from spanattn.cli.bench.problem import Problem
from spanattn.cli.bench.reference import Reference
from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns
from spanattn.cli.bench.tradeoff_plot import write_plot
from spanattn.cli.common import UsageError, device_name, make_console, refusals_as_usage_errors, require_extra
from spanattn.compat._video import DENSE, MASKS, Sparsity, Video

_PRECISIONS: tuple[Precision, ...] = ("full", "8bit")


@dataclass
class Tradeoff:
    inputs: str
    mask: str
    precision: str
    error: float  # relative L2, against exact dense attention
    ms: float = math.nan
    speed_up: float = math.nan  # over the dense mask in full precision


def add_arguments(own: argparse._ArgumentGroup) -> None:
    own.add_argument(
        "--mask",
        action="append",
        metavar="MASK",
        help=f"compare video masks and precisions: all, {', '.join(MASKS)}, or as 'top_blocks(keep=0.1)'; repeatable",
    )
    own.add_argument("--grid", type=inputs.grid_of, metavar="F,H,W", help="of the video's tokens; text may follow them")


def _chosen_masks(arguments: argparse.Namespace) -> list[Sparsity]:
    flags = {"causal": arguments.causal, "backend": arguments.backend, "peers": arguments.peers}
    if given := [flag for flag, value in (flags | {"pass": arguments.passes != "fwd"}).items() if value]:
        raise UsageError(f"--mask compares our own forward passes over a video; it takes no --{given[0]}")
    texts = [name for text in arguments.mask for name in (MASKS if text == "all" else [text])]
    with refusals_as_usage_errors():
        return list(dict.fromkeys([DENSE, *map(Sparsity.parse, texts)]))


def run(arguments: argparse.Namespace, groups: Sequence[inputs.Group], device: torch.device) -> int:
    sparsities, method = _chosen_masks(arguments), Method(arguments.turns, arguments.turn_ms)
    videos = [_video_of(group, arguments.grid) for group in groups]
    if arguments.plot:
        require_extra("matplotlib", "--plot")
    rows: list[Tradeoff] = []
    for group, video in zip(groups, videos, strict=True):
        with torch.no_grad(), refusals_as_usage_errors():
            rows += _measure(group.name, group.build(False, arguments.scale, device), video, sparsities, method)
        if arguments.json:
            document = record.conditions(device, method, []) | {"tradeoffs": [asdict(row) for row in rows]}
            record.write_document(arguments.json, document)
    console, title = make_console(), f"spanattn on {device_name(device)}, torch {torch.__version__}"
    console.print(title, style="bold")
    console.print(f"Times are the {method}. They include reordering tokens and choosing blocks.")
    console.print(_table(rows))
    console.print("error: relative L2 against exact dense attention, on every row", style="dim")
    if len(rows) < len(groups) * len(sparsities) * len(_PRECISIONS):
        console.print("8bit is left out where no 8-bit kernel serves the call, or none would be faster", style="dim")
    if arguments.plot:
        write_plot(arguments.plot, rows, title)
    return 0


def _video_of(group: inputs.Group, stated: tuple[int, int, int] | None) -> Video:
    if (grid := stated or group.grid) is None:
        raise UsageError(f"the file does not say what video {group.name} is of; pass --grid FRAMES,HEIGHT,WIDTH")
    return Video(grid)


def _measure(name: str, problem: Problem, video: Video, sparsities: list[Sparsity], method: Method) -> list[Tradeoff]:
    q, k, v = problem.q, problem.k, problem.v
    exact = _exact(problem)
    calls: dict[str, Callable[[], Tensor]] = {}
    rows = []
    for sparsity in sparsities:
        mask = sparsity.arrange(q, k, video).mask
        for precision in _PRECISIONS:
            if spanattn.explain(q, k, v, mask, precision=precision).precision == precision:
                call = partial(sparsity.attend, q, k, v, video, scale=problem.scale, precision=precision)
                error = float((call() - exact).norm()) / (float(exact.norm()) or 1.0)
                calls[f"{sparsity} {precision}"] = call
                rows.append(Tradeoff(name, str(sparsity), precision, error))
    stopwatches = {label: Stopwatch(call, q.device, method) for label, call in calls.items()}
    for label in shuffled_turns(list(calls), method):
        stopwatches[label].take_turn()
    for row, stopwatch in zip(rows, stopwatches.values(), strict=True):
        row.ms = stopwatch.median_ms()
        row.speed_up = rows[0].ms / row.ms
    return rows


def _exact(problem: Problem) -> Tensor:
    """Float64 is too slow for every row, and a sample would miss the rows that a mask harms most."""
    wide = torch.promote_types(problem.q.dtype, torch.float32)
    exact = spanattn.attention(problem.q, problem.k, problem.v, scale=problem.scale, out_dtype=wide)
    reference = Reference(problem)
    if not (error := reference.error([exact])) <= reference.tolerance:
        raise UsageError(f"dense attention is off by {error:.1e} from float64, so nothing can be measured against it")
    return exact


def _table(rows: Sequence[Tradeoff]) -> Table:
    table = Table("inputs", "mask", "precision", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("ms", "x dense", "error"):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(row.inputs, row.mask, row.precision, f"{row.ms:.3g}", f"{row.speed_up:.2f}", f"{row.error:.4f}")
    return table
