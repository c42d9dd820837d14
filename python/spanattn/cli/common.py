"""What the commands share: their arguments' types, their console and their way of refusing."""

import argparse
import importlib.util
import os
import platform
import sys
from pathlib import Path

import torch
from rich.console import Console


class UsageError(Exception):
    """The user's mistake: shown as one line, with exit status 2."""


def make_console() -> Console:
    # A pipe has no width to fit, and rich would assume 80 columns.
    return Console(width=None if sys.stdout.isatty() else 200, highlight=False, markup=False, emoji=False)


def require_extra(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{purpose} needs {package}: pip install 'spanattn[bench]'")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def output_path(text: str) -> Path:
    """Refused before a long run rather than after it."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}: it must name a file in a writable folder")
    return path


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: cuda where there is a GPU")


def chosen_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device is cuda, but torch finds no GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} thread{'s' if threads > 1 else ''}"
