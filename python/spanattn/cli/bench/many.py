"""`bench` for many devices: measured under torchrun, or estimated with --scaling."""

import argparse
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from spanattn.cli.bench import parallel, record, scaling
from spanattn.cli.bench.timing import Method
from spanattn.cli.bench.workloads import Workload
from spanattn.cli.common import UsageError, device_name, make_console, positive_int, refusals_as_usage_errors

_RANKS = (8, 16, 32, 64, 128, 256)
_LINK_GBS = 50.0  # a 400 Gb/s adapter for each GPU


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many devices (under torchrun, the cp-* rows run on all ranks)")
    group.add_argument("--scaling", action="store_true", help="estimate the cp-* rows on many devices, from this one")
    group.add_argument("--ranks", type=_counts, metavar="N,N", help=f"default: {','.join(map(str, _RANKS))}")
    group.add_argument(
        "--link-gbs", type=_bandwidth, metavar="X", help=f"GB/s each way a device (default: {_LINK_GBS:g})"
    )
    group.add_argument("--tokens", type=positive_int, metavar="N", help="of the cp-* rows (default: 75,600 on a GPU)")


def is_asked_for(arguments: argparse.Namespace) -> bool:
    """Also refuses the options that would go unread."""
    is_launched = dist.is_available() and dist.is_torchelastic_launched()
    is_many = arguments.scaling or is_launched
    for name, is_read, needs in (
        ("ranks", arguments.scaling, "needs --scaling"),
        ("link_gbs", arguments.scaling, "needs --scaling"),
        ("tokens", is_many, "needs --scaling or torchrun"),
        ("scaling", not is_launched, "runs on one device; start it without torchrun"),
        ("scaling", arguments.passes == "fwd", "estimates only --pass fwd"),
        *((name, not is_many, "is for one device") for name in ("peers", "plot", "inputs")),
    ):
        if getattr(arguments, name) and not is_read:
            raise UsageError(f"--{name.replace('_', '-')} {needs}")
    return bool(is_many)


def run(arguments: argparse.Namespace, rows: Sequence[tuple[Workload, bool]], device: torch.device) -> int:
    """Each row is a workload, and whether its pass is the backward one."""
    method, console = Method(arguments.turns, arguments.turn_ms), make_console()
    if arguments.scaling:
        ranks, link_gbs = arguments.ranks or _RANKS, arguments.link_gbs or _LINK_GBS
        console.print(f"An ESTIMATE for {rows[0][0].shape}, made on one {device_name(device)}", style="bold")
        console.print(f"Plans are real and kernels measured. Links are assumed: {link_gbs:g} GB/s, with no latency.\n")
        found = []
        with refusals_as_usage_errors():  # of --tokens or --ranks
            for workload, _ in rows:
                for estimate in scaling.estimates(workload.name, workload.build(device), ranks, link_gbs, method):
                    found.append(estimate)
                    console.print(f"{estimate.name}: {estimate.ranks} ranks, {estimate.strategy}", style="dim")
        console.print(scaling.table(found))
        _write(arguments, device, method, {"link_gbs": link_gbs, "estimates": [*map(asdict, found)]})
        return 0
    with parallel.process_group(device):
        with refusals_as_usage_errors():
            timings = [
                t for w, is_backward in rows for t in parallel.measure(w.name, w.build(device, is_backward), method)
            ]
        if dist.get_rank() == 0:
            console.print(f"{rows[0][0].shape} on {dist.get_world_size()} x {device_name(device)}\n", style="bold")
            console.print(parallel.table(timings))
            _write(arguments, device, method, {"ranks": dist.get_world_size(), "results": [*map(asdict, timings)]})
    return 0 if all(timing.passed for timing in timings) else 1


def _write(arguments: argparse.Namespace, device: torch.device, method: Method, results: dict[str, Any]) -> None:
    if arguments.json:
        record.write_document(arguments.json, record.conditions(device, method, []) | results)


def _counts(text: str) -> list[int]:
    return [positive_int(count.strip()) for count in text.split(",")]


def _bandwidth(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
