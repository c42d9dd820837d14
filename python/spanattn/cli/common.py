"""What the commands share: their arguments' types, their console and their way of refusing."""

import argparse
import importlib.util
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from rich.console import Console


class UsageError(Exception):
    """The user's mistake: shown as one line, with exit status 2."""


@contextmanager
def refusals_as_usage_errors() -> Iterator[None]:
    """For calls whose every argument is the user's. torch raises RuntimeError for a size that it cannot allocate."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, MemoryError, RuntimeError) as error:
        raise UsageError(str(error).partition("\n")[0] or "there is not enough memory") from None


def make_console() -> Console:
    # A pipe has no width to fit, and rich would assume 80 columns.
    return Console(width=None if sys.stdout.isatty() else 200, highlight=False, markup=False, emoji=False)


def require_extra(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"{purpose} needs {package}: pip install 'spanattn[bench]'")


def positive_int(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer below 2^31")
    return int(text)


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
