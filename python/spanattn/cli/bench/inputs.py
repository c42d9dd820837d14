"""A user's own q, k and v, from a safetensors file."""

import argparse
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from spanattn.cli.bench.patterns import Band
from spanattn.cli.bench.problem import Problem
from spanattn.cli.common import UsageError, refusals_as_usage_errors, require_extra

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "float64": torch.float64}


@dataclass(frozen=True)
class Group:
    name: str
    q: Tensor  # [batch, tokens, heads, head size] on the host, as are k and v
    k: Tensor
    v: Tensor
    grid: tuple[int, int, int] | None = None  # of a video's tokens, from the file's metadata

    def build(self, causal: bool, scale: float | None, device: torch.device, backward: bool = False) -> Problem:
        q, k, v = (t.to(device).detach().requires_grad_(backward) for t in (self.q, self.k, self.v))
        band = Band(q.shape[1], k.shape[1], causal)
        return Problem(q, k, v, band, backward, scale, check_all_rows=True, eight_bit_tolerance=math.inf)


def grid_of(text: str) -> tuple[int, int, int]:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*,\s*([1-9]\d*)\s*,\s*([1-9]\d*)\s*", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not three positive numbers, as in 21,30,52")
    return int(match[1]), int(match[2]), int(match[3])


def read_groups(path: Path, stated_layout: str | None, dtype: torch.dtype | None) -> list[Group]:
    """The tensors named `q`, `k` and `v`, and every `NAME.q`, `NAME.k` and `NAME.v`, all checked at once."""
    require_extra("safetensors", "--inputs")
    from safetensors import safe_open
    from safetensors.torch import load_file

    if not os.path.isfile(path):
        raise UsageError(f"cannot read {path}: {'it is not a file' if os.path.exists(path) else 'no such file'}")
    try:
        tensors = load_file(path)
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        grids = {
            key[:-4]: grid_of(text)
            for key, text in metadata.items()
            if key[:-4] + "q" in tensors and key.endswith("grid")
        }
    except Exception as error:  # what a damaged file raises depends on where the damage is
        raise UsageError(f"cannot read {path} as safetensors: {error}") from None
    prefixes = {key[:-1] for key in tensors if key.rpartition(".")[2] in ("q", "k", "v")}
    if not prefixes:
        held = ", ".join(sorted(tensors)[:6]) + (", ..." if len(tensors) > 6 else "")
        raise UsageError(f"{path} holds {held or 'no tensors'}; it needs q, k and v, or NAME.q, NAME.k and NAME.v")
    groups, layout = [], stated_layout or "bshd"
    for prefix in sorted(prefixes, key=_natural_order):
        keys = [prefix + role for role in "qkv"]
        if missing := [key for key in keys if key not in tensors]:
            raise UsageError(f"{path} lacks {' and '.join(missing)}; each group needs its q, k and v")
        q, k, v = (_arranged(key, tensors[key], layout, dtype) for key in keys)
        described = ", ".join(f"{key} is {list(tensors[key].shape)}" for key in keys)
        if not q.dtype == k.dtype == v.dtype:
            raise UsageError(f"{', '.join(keys)} are {q.dtype}, {k.dtype}, {v.dtype}; choose one with --dtype")
        if doubt := _more_heads_than_tokens(q, k):
            if stated_layout is None:
                raise UsageError(
                    f"{described}; read as [B, S, H, D], {doubt}. "
                    "Pass --layout bhsd if heads come before tokens, or --layout bshd if this is right"
                )
            print(f"note: {described}; read with --layout {layout}, {doubt}", file=sys.stderr)
        if problem := _mismatch(q, k, v):
            raise UsageError(f"{described}; read with --layout {layout}, {problem}")
        groups.append(Group(prefix.removesuffix(".") or path.stem, q, k, v, grids.get(prefix)))
    return groups


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _arranged(key: str, tensor: Tensor, layout: str, dtype: torch.dtype | None) -> Tensor:
    if tensor.dim() not in (3, 4) or tensor.numel() == 0:
        axes = "tokens, heads" if layout == "bshd" else "heads, tokens"
        raise UsageError(f"{key} is {list(tensor.shape)}; it must be [(batch), {axes}, head size], with no size of 0")
    if not tensor.is_floating_point() or (dtype or tensor.dtype) not in DTYPES.values():
        raise UsageError(f"{key} is {tensor.dtype}; it must be one of {', '.join(DTYPES)}")
    with refusals_as_usage_errors():  # torch cannot cast its packed types
        tensor = tensor.to(dtype or tensor.dtype)
    if not tensor.isfinite().all():
        raise UsageError(f"{key} holds NaN or infinity as {tensor.dtype}; only finite inputs can be checked")
    tensor = tensor if tensor.dim() == 4 else tensor[None]
    return tensor if layout == "bshd" else tensor.transpose(1, 2)


def _more_heads_than_tokens(q: Tensor, k: Tensor) -> str | None:
    """The sign of the wrong layout. A decoding step has few queries, so q's heads are held against the keys too."""
    for heads, tokens in ((k.shape[2], k.shape[1]), (q.shape[2], max(q.shape[1], k.shape[1]))):
        if heads > tokens:
            return f"its {heads:,} heads outnumber its {tokens:,} tokens"
    return None


def _mismatch(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if k.shape[:3] != v.shape[:3]:
        return "k and v must have the same batch, tokens and heads"
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        return "q and k must have the same batch and head size"
    if q.shape[2] % k.shape[2]:
        return f"q's {q.shape[2]} heads must be a multiple of k's {k.shape[2]}"
    return None
