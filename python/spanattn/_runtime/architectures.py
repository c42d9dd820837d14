"""What Python must know of a device, since the library knows only NVIDIA's."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

INTERPRETER = "interpreter"
_OLDEST_TRITON = (3, 6)
_OLDEST_NVIDIA = 80
_TESTED_ARCHITECTURE, _TESTED_TRITON = "sm_90", (3, 6)


@cache
def architecture_of(device: torch.device) -> str:
    """As "sm_90", "gfx942" or "xpu". It is empty for a device that Triton has no compiler for."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        # ROCm's and DCU's builds of torch also call their devices "cuda".
        return f"sm_{gpu.major}{gpu.minor}" if torch.version.hip is None else str(gpu.gcnArchName).partition(":")[0]
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return INTERPRETER
    return "xpu" if device.type == "xpu" else ""


@cache
def why_no_triton(device: torch.device) -> str:
    """Empty if the `triton` back end can run there. It imports Triton only for a device that could use it."""
    architecture = architecture_of(device)
    if not architecture:
        return "it needs a GPU of NVIDIA, AMD, Hygon or Intel"
    if architecture.startswith("sm_") and int(architecture[3:]) < _OLDEST_NVIDIA:
        return "it needs compute capability 8.0 or later"
    needed = "it needs Triton {}.{} or later, which comes with torch 2.10 or later".format(*_OLDEST_TRITON)
    if find_spec("triton") is None:
        return f"{needed}, and there is none"
    is_too_old = _triton_release() < _OLDEST_TRITON
    return f"{needed}, and this is {import_module('triton').__version__}" if is_too_old else ""


@cache
def has_been_tested(backend: str, architecture: str) -> bool:
    """Whether the tests have run this very code. Each release of Triton compiles its own."""
    if architecture == INTERPRETER:
        return True
    return architecture == _TESTED_ARCHITECTURE and (backend != "triton" or _triton_release() == _TESTED_TRITON)


def _triton_release() -> tuple[int, ...]:
    return tuple(map(int, import_module("triton").__version__.split(".")[:2]))
