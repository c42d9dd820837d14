"""Run a video model's attention, dense and sparse, check it and time it beside PyTorch."""

import argparse
from dataclasses import replace

from spanattn.cli.bench import report
from spanattn.cli.bench.peers import PEERS
from spanattn.cli.bench.race import race
from spanattn.cli.bench.results import Race
from spanattn.cli.bench.timing import Method
from spanattn.cli.bench.workloads import WAN_480P, Workload, neighborhood
from spanattn.cli.common import add_device_argument, chosen_device, device_name, make_console

# Any fewer tokens, and a frame has too few blocks for the mask to hide much.
_CPU_SHAPE = replace(WAN_480P, queries=8190, keys=8190, heads=1, kv_heads=1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    device = chosen_device(arguments.device)
    shape = WAN_480P if device.type == "cuda" else _CPU_SHAPE
    console = make_console()
    console.print(f"Wan 480p self-attention on {device_name(device)}", style="bold")
    console.print(f"{shape}, bfloat16" + ("" if shape is WAN_480P else f" (a GPU runs {WAN_480P})"))

    pattern = neighborhood(shape, device)
    density = pattern.cells(shape) / (shape.heads * shape.queries * shape.keys)
    console.print(f"\nThe neighbourhood mask over 21 frames keeps {density:.0%} of the cells (queries down):\n")
    console.print(pattern.mask().to_text(shape.queries, shape.keys), end="\n\n")

    peers = [peer for peer in PEERS if peer.in_pytorch and peer.missing() is None]
    workloads = [Workload("dense", shape), Workload("neighbourhood", shape, neighborhood)]
    races: list[Race] = []
    with report.Tracker(console, len(workloads)) as tracker:
        for workload in workloads:
            races.append(race(workload.name, workload.build(device), peers, Method(), tracker.begin(workload.name)))
            tracker.end(races[-1])
    report.show(console, races, [])
    if not all(row.passed for row in races):
        console.print("spanattn's result is wrong or missing.", style="bold red")
        return 1
    dense, sparse = (row.ours.ms or 0.0 for row in races)
    console.print(
        f"Both results agree with float64. The mask makes attention {dense / sparse:.2f} times as fast.", style="green"
    )
    return 0
