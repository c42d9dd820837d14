"""`torch.nn.attention.flex_attention`, with nothing to compile. Its other names are PyTorch's own."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask

from spanattn import attention
from spanattn.compat._block_masks import make_block_mask, under_block_mask
from spanattn.compat.sdpa import in_order_of
from spanattn.masks import Mask, _count
from spanattn.masks._function import Function
from spanattn.masks._geometry import Extent
from spanattn.masks._terms import SQUARE

__all__ = [*flex.__all__]


def __getattr__(name: str) -> Any:
    return getattr(flex, name)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | Mask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Tensors are `[B, H, S, D]`. `block_mask` may also be one of `spanattn.masks`, which never waits for the GPU."""
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; write return_aux=AuxRequest(lse=True)")
    if (score_mod is not None and score_mod is not flex._identity) or (
        return_aux is not None and return_aux.max_scores
    ):
        if isinstance(block_mask, Mask):
            raise TypeError("a score_mod or max_scores runs in PyTorch's FlexAttention, which needs a BlockMask")
        later = {} if return_aux is None else {"return_aux": return_aux}
        return _pytorchs(query)(
            query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, **later
        )

    if not query.dim() == key.dim() == value.dim() == 4:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (query, key, value))
        raise ValueError(f"query, key and value have shapes {shapes}; each must be [batch, heads, tokens, head size]")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}; that needs enable_gqa=True")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if k.shape[0] == v.shape[0] == 1 and q.shape[0] != 1:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)

    def attend(mask: Mask | None) -> tuple[Tensor, Tensor | None]:
        if not wants_lse:
            return attention(q, k, v, mask, scale=scale), None
        out, lse = attention(q, k, v, mask, scale=scale, return_lse=True)
        return out, lse.mT.contiguous()

    if block_mask is None or isinstance(block_mask, Mask):
        out, lse = attend(block_mask)
    else:
        out, lse = under_block_mask(block_mask, Extent.of(q, k), attend)
    out = in_order_of(query, out.transpose(1, 2))
    if return_aux is not None:
        return out, flex.AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


@_disable_dynamo
def create_block_mask(
    mask_mod: Function,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = SQUARE,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """PyTorch's own kind of mask, made without evaluating every cell."""
    device = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    is_usual = separate_full_blocks and not compute_dq_write_order
    if not is_usual or BLOCK_SIZE not in (SQUARE, (SQUARE, SQUARE)):
        # An older torch refuses these itself.
        later: Any = () if is_usual else (separate_full_blocks, compute_dq_write_order, dq_kv_order)
        return flex.create_block_mask(mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, False, *later)
    sizes = {"B": 1 if B is None else B, "Q_LEN": Q_LEN, "KV_LEN": KV_LEN, "H": 1 if H is None else H}
    return make_block_mask(mask_mod, Extent(*[_count(name, size) for name, size in sizes.items()]), device)


def _pytorchs(query: Tensor) -> Callable[..., Any]:
    _warn_once()
    # On a CPU the compiled one has no gradients.
    return flex.flex_attention if query.is_cpu or torch.compiler.is_compiling() else _compiled()


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex.flex_attention)


_warned: set[bool] = set()


# The compiler then runs it, and does not trace it.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_once() -> None:
    if not _warned:
        _warned.add(True)
        warnings.warn(
            "a score_mod, like max_scores, runs in PyTorch's FlexAttention; for spanattn's kernels, call "
            "spanattn.attention with softcap=, alibi_slopes= or bias=",
            stacklevel=4,
        )
