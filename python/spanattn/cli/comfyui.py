"""Install spanattn's node in a ComfyUI folder. Run it with the Python that runs ComfyUI."""

import argparse
from pathlib import Path

from spanattn.cli.common import UsageError
from spanattn.cli.files import writing

# It only imports, so upgrading spanattn upgrades the node.
_NODE = "from spanattn.compat.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the one that holds custom_nodes")


def run(arguments: argparse.Namespace) -> int:
    nodes = arguments.folder / "custom_nodes"
    if not nodes.is_dir():
        raise UsageError(f"{arguments.folder} has no custom_nodes; name ComfyUI's own folder")
    path = nodes / "ComfyUI-spanattn" / "__init__.py"
    if path.exists() and path.read_bytes() != _NODE.encode():
        raise UsageError(f"{path} holds something else; move it away first")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(_NODE.encode())
    print(f"Wrote {path}. Restart ComfyUI, and add the node 'spanattn attention' after the model's loader.")
    return 0
