"""Attention to keys that come in chunks."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from spanattn._api.arguments import PerHead, read_inputs, read_options, tensors_of
from spanattn._ops.chunked import attend_chunks
from spanattn._runtime.options import Precision
from spanattn.masks import Mask

Chunks = Sequence[Tensor]


# fmt: off
@overload
def chunked_attention(
    q: Tensor, ks: Chunks, vs: Chunks, mask: Mask | None = None, *, scale: float | None = None,
    bias: Tensor | None = None, softcap: float = 0.0, alibi_slopes: PerHead | None = None, sinks: PerHead | None = None,
    dropout_p: float = 0.0, deterministic: bool = False, return_lse: Literal[True],
    out_dtype: torch.dtype | None = None, backend: str | None = None, precision: Precision = "full",
) -> tuple[Tensor, Tensor]: ...
@overload
def chunked_attention(
    q: Tensor, ks: Chunks, vs: Chunks, mask: Mask | None = None, *, scale: float | None = None,
    bias: Tensor | None = None, softcap: float = 0.0, alibi_slopes: PerHead | None = None, sinks: PerHead | None = None,
    dropout_p: float = 0.0, deterministic: bool = False, return_lse: Literal[False] = False,
    out_dtype: torch.dtype | None = None, backend: str | None = None, precision: Precision = "full",
) -> Tensor: ...
# fmt: on
def chunked_attention(
    q: Tensor,
    ks: Chunks,
    vs: Chunks,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    precision: Precision = "full",
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention(q, cat(ks, -3), cat(vs, -3), mask)` with the same keywords, one chunk at a time.

    Chunks may have any lengths. With `q` on a GPU they may lie on the host, and pinned ones are then copied while the
    chunk before them is computed. The mask and `bias` span all keys.
    """
    keywords: dict[str, object] = {
        "scale": scale,
        "bias": bias,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout_p": dropout_p,
        "deterministic": deterministic,
        "out_dtype": out_dtype,
        "backend": backend,
        "precision": precision,
    }
    q, ks, vs = _read_chunks(q, tensors_of("ks", ks), tensors_of("vs", vs), mask)
    out, lse = attend_chunks(q, ks, vs, mask, read_options(q, keywords))
    return (out, lse) if return_lse else out


def _read_chunks(
    q: Tensor, ks: list[Tensor], vs: list[Tensor], mask: Mask | None
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The library checks the first chunk, so the others need only be like it."""
    if len(ks) != len(vs):
        raise ValueError(f"ks has {len(ks)} chunks and vs has {len(vs)}; they must be equally many")
    for n, chunk in enumerate(zip(ks, vs, strict=True)):
        q, ks[n], vs[n] = read_inputs(q, *chunk, mask)
        for name, tensor, first in ((f"ks[{n}]", ks[n], ks[0]), (f"vs[{n}]", vs[n], vs[0])):
            needed = [*first.shape[:-3], ks[n].shape[-3], *first.shape[-2:]]
            if list(tensor.shape) != needed:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; it must be {needed}: "
                    "chunks differ only in their tokens, and a chunk has as many values as keys"
                )
            if tensor.dtype != q.dtype:
                raise TypeError(f"{name} is {tensor.dtype} but q is {q.dtype}; they must have one dtype")
            if tensor.device != q.device and not (tensor.is_cpu and q.is_cuda):
                raise ValueError(
                    f"{name} is on {tensor.device} but q is on {q.device}; it must lie there or on the host"
                )
    return q, ks, vs
