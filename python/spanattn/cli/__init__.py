"""The `spanattn` command."""

import argparse
import sys
from collections.abc import Sequence

import spanattn
from spanattn.cli import bench, demo, info, mask, run
from spanattn.cli.common import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="spanattn", description="Exact attention for any mask.")
    parser.add_argument("--version", action="version", version=f"spanattn {spanattn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in (("info", info), ("demo", demo), ("mask", mask), ("bench", bench), ("run", run)):
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except UsageError as error:
        print(f"spanattn {arguments.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
