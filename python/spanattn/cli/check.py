"""Test this machine's back ends against the portable one, and print a report that you can send us."""

import argparse
import platform
import time
from collections.abc import Iterator
from importlib import import_module

import torch

import spanattn
from spanattn._runtime import self_check
from spanattn._runtime.architectures import architecture_of, why_no_triton
from spanattn._runtime.self_check import SCORE_OPTIONS, Case
from spanattn.cli.common import add_device_argument, chosen_device, device_name, positive_int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--seconds", type=positive_int, default=60, help="start no case after so long (default: 60)")


def run(arguments: argparse.Namespace) -> int:
    device = torch.empty(0, device=chosen_device(arguments.device)).device
    print(f"spanattn {spanattn.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"{device}: {device_name(device)} {architecture_of(device)}".rstrip())
    if not why_no_triton(device):
        print(f"Triton {import_module('triton').__version__}")
    backends = []
    for backend in spanattn.backends():
        if not backend.usable:
            print(f"{backend.name} is unusable: {backend.reason}")
        elif _runs_on(backend.name, device):
            backends.append(backend.name)

    deadline, counts = time.monotonic() + arguments.seconds, {"passed": 0, "failed": 0, "not run": 0}
    for name, case in _cases(backends, device):
        if time.monotonic() > deadline:
            counts["not run"] += 1
            continue
        print(f"{case.backend:8}{name:44}", end="", flush=True)  # so that a crash leaves its case's name
        error, failure = self_check.check(case)
        print(f"FAILED: {failure}" if failure else f"passed, error {error:.1e}")
        counts["failed" if failure else "passed"] += 1
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    return 1 if counts["failed"] else 0


def _runs_on(backend: str, device: torch.device) -> bool:
    if backend == "triton":
        return not why_no_triton(device)
    return backend != "portable" and (backend == "cpu") == (device.type == "cpu")


def _cases(backends: list[str], device: torch.device) -> Iterator[tuple[str, Case]]:
    """The commonest first, since Triton takes seconds to compile each."""
    usual = Case("", device, torch.bfloat16, 128, 128, has_gradients=True)
    cases = {
        "bfloat16, head size 128": usual,
        "float16, head size 64": usual._replace(dtype=torch.float16, head_size=64, value_size=64),
        "decoding from pages": usual._replace(has_gradients=False, decodes=True, is_paged=True),
        "bias, softcap, ALiBi, sinks and dropout": usual._replace(options=SCORE_OPTIONS),
        "float32, head size 64": usual._replace(dtype=torch.float32, head_size=64, value_size=64),
        "head sizes 192 and 128": usual._replace(head_size=192),
    }
    for name, case in cases.items():
        for backend in backends:
            if case.dtype != torch.float32 or backend in ("cpu", "triton"):
                yield name, case._replace(backend=backend)
