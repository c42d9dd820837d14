"""The `spanattn` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import spanattn
from spanattn.cli import bench, check, comfyui, demo, info, mask, run
from spanattn.cli.common import UsageError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = argparse.Namespace(command=None)
    try:
        _parser().parse_args(argv, arguments)
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as into `head`
        _discard_unwritten_output()
        return 141
    except (UsageError, OSError) as error:
        _discard_unwritten_output()
        program = " ".join(filter(None, ["spanattn", arguments.command]))
        print(f"{program}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _discard_unwritten_output() -> None:
    """Python flushes once more on its way out, and would complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="spanattn", description="Exact attention for any mask.")
    parser.add_argument("--version", action="version", version=f"spanattn {spanattn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (info, check, demo, mask, bench, run, comfyui):
        name = module.__name__.rpartition(".")[2]
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
