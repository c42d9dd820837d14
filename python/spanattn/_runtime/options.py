"""What a call asks for besides q, k, v and the mask."""

from typing import NamedTuple

import torch
from torch import Tensor


class Options(NamedTuple):
    """The keywords of `attention`, in the order of the operators' arguments."""

    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout_seed: Tensor | None = None  # one int64 on q's device, given whenever dropout_p > 0
    scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    deterministic: bool = False
    out_dtype: torch.dtype | None = None
    backend: str | None = None
    # Compiled code cannot read a tensor, so it passes this one on the host in place of `scale`.
    scale_tensor: Tensor | None = None

    def read_scale(self) -> float | None:
        return self.scale if self.scale_tensor is None else float(self.scale_tensor)


DEFAULT_OPTIONS = Options()


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
