"""The files that the commands write: checked before a long run, and never one that it reads."""

import argparse
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

from spanattn.cli.common import UsageError


def output_path(text: str) -> Path:
    path = Path(text)
    try:
        path.stat()
        is_writable = not path.is_dir() and os.access(path, os.W_OK)
    except FileNotFoundError:
        is_writable = os.access(path.resolve().parent, os.W_OK)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text}: {error.strerror}") from None
    if not is_writable or text.endswith(os.sep):
        raise argparse.ArgumentTypeError(f"cannot write {text}: it must name a writable file in a folder that exists")
    return path


def require_distinct(paths: Mapping[str, Path | None]) -> None:
    """Refuses two flags that reach one file, by any spelling or link."""
    given = {flag: path for flag, path in paths.items() if path is not None}
    for first, second in combinations(given, 2):
        if _identity(given[first]) == _identity(given[second]):
            raise UsageError(f"{second} {given[second]} would overwrite {first} {given[first]}; name another file")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # such as a full disk
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def _identity(path: Path) -> tuple[int, int] | str:
    if not os.path.exists(path):
        return os.path.realpath(path)
    status = path.stat()
    return status.st_dev, status.st_ino
