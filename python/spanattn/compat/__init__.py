"""Other libraries' attention interfaces, translated into `spanattn.attention`. Import the submodule that you need."""

import sys
from pathlib import Path

__all__ = ["install"]

# Modules named after the libraries that they stand in for. On a search path, unlike in `sys.modules`, they also reach
# child processes.
ALIASES = Path(__file__).resolve().parent / "_aliases"


def install() -> None:
    """Makes FlashAttention, FlashMLA, SageAttention and `magi_attention.functional` import as ours."""
    if sys.path[:1] == [str(ALIASES)]:
        return
    for name in {alias.stem for alias in ALIASES.glob("[!_]*.py")} - {"sitecustomize"}:
        module = sys.modules.get(name)
        if module is not None and not module.__name__.startswith(__name__):
            raise RuntimeError(f"{name} is already imported; call spanattn.compat.install() before that")
    sys.path.insert(0, str(ALIASES))
