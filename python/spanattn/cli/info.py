"""Show the versions, devices, back ends and benchmark peers found here."""

import argparse
import platform

import torch
from rich.table import Table
from rich.text import Text

import spanattn
from spanattn.cli.bench.peers import PEERS, Peer
from spanattn.cli.common import device_name, make_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    table = Table.grid(padding=(0, 2))

    def section(title: str, rows: list[tuple[str, str | Text]]) -> None:
        for index, (name, value) in enumerate(rows):
            table.add_row(Text("" if index else title, "bold"), name, value)

    torch_build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    section(
        "Versions",
        [
            ("spanattn", spanattn.__version__),
            ("torch", f"{torch.__version__} ({torch_build})"),
            ("Python", platform.python_version()),
        ],
    )
    gpus = [(f"cuda:{index}", _describe_gpu(index)) for index in range(torch.cuda.device_count())]
    section("Devices", [("cpu", device_name(torch.device("cpu"))), *gpus])
    section("Back ends", [(backend.name, _backend_state(backend)) for backend in spanattn.backends()])
    section("Peers", [(peer.name, _peer_state(peer)) for peer in PEERS])
    make_console().print(table)
    return 0


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def _backend_state(backend: spanattn.Backend) -> Text:
    return Text("usable", "green") if backend.usable else Text.assemble(("unusable", "yellow"), f": {backend.reason}")


def _peer_state(peer: Peer) -> Text:
    if reason := peer.missing():
        return Text.assemble(("missing", "yellow"), f": {reason}")
    return Text.assemble(("imports", "green"), f": {peer.title}")
