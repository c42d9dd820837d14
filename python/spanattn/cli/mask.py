"""Draw a mask, as text or as a PNG.

Write it as in Python, without the `masks.`:

  spanattn mask causal
  spanattn mask 'packed([0, 300, 700, 1024]) & causal'
  spanattn mask 'causal & (window(128, 0) | spans([[0, 1024]], [[0, 32]]))'
  spanattn mask 'neighborhood(32760, 21)' --png video.png
"""

import argparse

from spanattn.cli.common import positive_int, refusals_as_usage_errors, require_extra
from spanattn.cli.expression import NAMES, parse_mask
from spanattn.cli.files import output_path, writing

_DEFAULT_TOKENS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("expression", help=f"{', '.join(NAMES)}, combined with & and |")
    parser.add_argument(
        "--tokens", type=positive_int, help=f"queries and keys (default: the mask's own size, or {_DEFAULT_TOKENS})"
    )
    parser.add_argument("--keys", type=positive_int, help="keys, where they differ from the queries")
    parser.add_argument("--width", type=positive_int, help="characters (default: 64) or pixels (default: 512)")
    parser.add_argument("--batch", type=int, default=0, help="the batch row to draw")
    parser.add_argument("--head", type=int, default=0, help="the head to draw")
    parser.add_argument("--png", type=output_path, metavar="FILE", help="write a picture in place of the text")


def run(arguments: argparse.Namespace) -> int:
    options = {"batch": arguments.batch, "head": arguments.head}
    if arguments.width:
        options["width"] = arguments.width
    with refusals_as_usage_errors():
        mask, size = parse_mask(arguments.expression)
        queries, keys = size or (_DEFAULT_TOKENS, _DEFAULT_TOKENS)
        queries, keys = arguments.tokens or queries, arguments.keys or arguments.tokens or keys
        caption = f"{queries:,} queries down, {keys:,} keys across"
        if arguments.png:
            require_extra("matplotlib", "--png")
            with writing(arguments.png):
                mask.to_png(arguments.png, queries, keys, **options)
            print(f"Wrote {arguments.png}: {caption}")
        else:
            print(mask.to_text(queries, keys, **options))
            print(f"{caption}; █ visible, ▓▒░ partly, · hidden")
    return 0
