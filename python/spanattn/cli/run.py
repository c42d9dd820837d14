"""Run an unchanged Python script with spanattn in place of flash-attn, FlashMLA, SageAttention and MagiAttention.

The script, and every Python process that it starts, imports flash_attn, flash_attn_interface, flash_mla, sageattention
and magi_attention.functional from spanattn.compat. To diffusers and transformers they look installed. PyTorch's flash
attention runs on spanattn's kernels, and so does a model of transformers that is given no attn_implementation.
"""

import argparse
import os
import sys
from typing import NoReturn

from spanattn.cli.common import UsageError
from spanattn.compat import ALIASES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="a script and its arguments")


def run(arguments: argparse.Namespace) -> NoReturn:
    if not arguments.program:
        raise UsageError("name a script, or a module after -m")
    path = os.pathsep.join(filter(None, [str(ALIASES), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *(["-m"] if arguments.is_module else []), *arguments.program]
    os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": path})
