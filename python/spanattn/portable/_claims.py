"""What this back end computes. Whatever is not listed here is refused, so that nothing new is silently ignored."""

import torch
from torch import Tensor

from spanattn._runtime.options import Options

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_OPTIONS = {
    "alibi_slopes",
    "backend",
    "bias",
    "deterministic",
    "dropout_p",
    "dropout_seed",
    "out_dtype",
    "precision",  # eight bits are allowed, not demanded
    "scale",
    "scale_tensor",
    "sinks",
    "softcap",
}


def need_dtypes(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}; portable supports only {', '.join(map(str, _DTYPES))}")


def need_options(options: Options) -> None:
    if unknown := options.in_use() - _OPTIONS:
        raise ValueError(f"portable does not support {', '.join(sorted(unknown))}")
