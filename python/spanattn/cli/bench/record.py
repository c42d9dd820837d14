"""The benchmark as JSON."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

import spanattn
from spanattn.cli.bench.peers import Peer
from spanattn.cli.bench.results import Planning, Race
from spanattn.cli.bench.timing import Method
from spanattn.cli.common import device_name
from spanattn.cli.files import writing


def conditions(device: torch.device, method: Method, peers: Sequence[Peer]) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "device": device_name(device),
        "versions": {
            "spanattn": spanattn.__version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda if on_gpu else None,
            "cudnn": torch.backends.cudnn.version() if on_gpu else None,
            "python": platform.python_version(),
        },
        "method": asdict(method) | {"clock": "CUDA events" if on_gpu else "host", "description": str(method)},
        "peers": {peer.name: peer.title for peer in peers},
    }


def write_json(path: Path, header: dict[str, Any], races: Sequence[Race], plannings: Sequence[Planning]) -> None:
    results = [
        asdict(row) | {"ratio_to_pytorch": _ratio(row, pytorch_only=True), "ratio_to_best": _ratio(row)}
        for row in races
    ]
    planning = [asdict(row) | {"share_of_attention": row.share_of_attention} for row in plannings]
    write_document(path, header | {"results": results, "planning": planning})


def write_document(path: Path, document: dict[str, Any]) -> None:
    with writing(path):
        path.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _ratio(row: Race, pytorch_only: bool = False) -> float | None:
    best = row.best_peer(pytorch_only)
    return best[1] if best else None
