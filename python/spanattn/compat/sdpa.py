"""PyTorch's `scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from spanattn import attention, masks
from spanattn._runtime.modes import is_dtensor
from spanattn._runtime.options import Precision
from spanattn.compat._jagged import attend_jagged
from spanattn.compat._masks import both
from spanattn.masks import Mask

__all__ = ["scaled_dot_product_attention"]

# By the names of torch.nn.attention.bias.CausalVariant, a module that is slow to import.
_CAUSAL = {"UPPER_LEFT": masks.causal("top_left"), "LOWER_RIGHT": masks.causal()}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Tensors are `[..., H, S, D]`, and their leading axes broadcast. `is_causal` is aligned to the top left."""
    refuse_shards()  # `attention` takes DTensors
    return attend_as_pytorch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, "full")


def attend_as_pytorch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    precision: Precision,
) -> Tensor:
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None and not hasattr(attn_mask, "variant"):
            raise ValueError("attn_mask is given with nested tensors, whose sequences have no common shape")
        band = sdpa_mask(attn_mask, is_causal)
        return attend_jagged(query, key, value, band, dropout_p, scale, enable_gqa, precision)
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    is_usual = (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    )
    given_query = query
    if not is_usual:
        leading, query, key, value, attn_mask = _with_one_batch_axis(query, key, value, attn_mask, enable_gqa)
    mask = sdpa_mask(attn_mask, is_causal)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = attention(q, k, v, mask, scale=scale, dropout_p=dropout_p, precision=precision).transpose(1, 2)
    return in_order_of(given_query, out if is_usual else out.reshape(*leading, *out.shape[2:]))


def sdpa_mask(attn_mask: Tensor | None, is_causal: bool) -> Mask | None:
    causal = _CAUSAL["UPPER_LEFT"] if is_causal else None
    if attn_mask is None:
        return causal
    variant = getattr(attn_mask, "variant", None)
    return both(masks.dense(attn_mask) if variant is None else _CAUSAL[variant.name], causal)


def is_sharded(*tensors: Tensor) -> bool:
    """torch's `context_parallel` shards the tokens, and replaces torch's own function by one that exchanges them."""
    is_replaced = getattr(functional.scaled_dot_product_attention, "__module__", "").startswith("torch.distributed")
    return is_replaced or any(is_dtensor(tensor) for tensor in tensors)


def refuse_shards(*tensors: Tensor) -> None:
    if is_sharded(*tensors):
        raise NotImplementedError(
            "inside torch's context_parallel, or on a DTensor, this function would see only one rank's shard; "
            "use spanattn.distributed.ContextParallel, or to_local() where only the batch or the heads are sharded"
        )


def in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """Lays the axes out in memory as the query's are, with those that it broadcasts outermost."""
    strides = query.expand(*out.shape[:-1], -1).stride()[:-1]
    order: list[int] = []
    for axis, stride in enumerate(strides):  # the compiler cannot sort symbolic strides
        outer = [other for other in order if strides[other] == 0 or 0 < stride <= strides[other]]
        order.insert(len(outer), axis)
    permuted = out.permute(*order, -1)
    if permuted.is_contiguous():
        return out
    return permuted.contiguous().permute(*[order.index(axis) for axis in range(len(order))], -1)


def _with_one_batch_axis(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, enable_gqa: bool
) -> tuple[list[int], Tensor, Tensor, Tensor, Tensor | None]:
    """The result's leading axes, and the tensors with four axes each."""
    shapes = ", ".join(str(list(tensor.shape)) for tensor in (query, key, value))
    dimensions = [tensor.dim() for tensor in (query, key, value)]
    if min(dimensions) < 2:
        raise ValueError(f"query, key and value have shapes {shapes}; each must end in [tokens, head size]")
    query, key, value = (tensor[None] if tensor.dim() == 2 else tensor for tensor in (query, key, value))
    try:
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
        if enable_gqa:
            heads, key_heads = query.shape[-3], math.lcm(key.shape[-3], value.shape[-3])
            key, value = (_repeated(tensor, key_heads) for tensor in (key, value))
        else:
            (key_heads,) = torch.broadcast_shapes(key.shape[-3:-2], value.shape[-3:-2])
            (heads,) = torch.broadcast_shapes(query.shape[-3:-2], (key_heads,))
    except RuntimeError:
        raise ValueError(
            f"query, key and value have shapes {shapes}; their leading axes must broadcast, "
            "and fewer key heads need enable_gqa=True"
        ) from None

    def fold(tensor: Tensor, head_count: int) -> Tensor:
        tail = (head_count, *tensor.shape[-2:])
        return tensor.expand(*batch, *tail).reshape(math.prod(batch), *tail)

    if attn_mask is not None and len(batch) > 1 and not hasattr(attn_mask, "variant") and attn_mask.dim() > 3:
        attn_mask = fold(attn_mask, attn_mask.shape[-3])
    leading = [*batch, heads] if max(dimensions) > 2 else []
    return leading, fold(query, heads), fold(key, key_heads), fold(value, key_heads), attn_mask


def _repeated(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[-3] == heads else tensor.repeat_interleave(heads // tensor.shape[-3], -3)
