"""PyTorch's four operators of flash attention. Each result has the strides that the operator's meta function gives."""

from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from spanattn._api.arguments import PerHead, read_options
from spanattn._api.attention import attention_gradients
from spanattn._ops.attention import seeded
from spanattn._runtime import passes
from spanattn._runtime.calls import Call
from spanattn._runtime.key_sources import CONTIGUOUS, KeySource
from spanattn._runtime.placing import place
from spanattn._runtime.results import Results
from spanattn.compat._masks import both, flash_band
from spanattn.compat.flash_attn._layouts import native_lse, paged_keys, varlen_keys
from spanattn.masks import Mask, _lenient


def _flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: PerHead | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Tensors are `[B, S, H, D]`, or `[T, H, D]` with offsets."""
    if return_debug_mask:
        raise NotImplementedError("return_debug_mask is set, but spanattn never stores the attention weights")
    packing: Mask | None = None
    source: KeySource = CONTIGUOUS
    if cum_seq_q is not None and block_table is not None:
        offsets = cum_seq_q if cum_seq_k is None else cum_seq_k  # only their number counts beside seqused_k
        packing, source = paged_keys(query, key, value, cum_seq_q, offsets, block_table, None, seqused_k)
    elif cum_seq_q is not None and cum_seq_k is not None:
        packing, alibi_slopes = varlen_keys(query, cum_seq_q, cum_seq_k, alibi_slopes, None, seqused_k)
    elif any(tensor is not None for tensor in (cum_seq_q, cum_seq_k, seqused_k, block_table)):
        raise ValueError("cum_seq_q and cum_seq_k go together, and seqused_k and block_table need them")
    options = seeded(read_options(query, {"scale": scale, "alibi_slopes": alibi_slopes, "dropout_p": dropout_p}), query)
    mask = both(packing, _band(is_causal, window_size_left, window_size_right))
    out = torch.empty_like(query)
    lse = query.new_empty((*query.shape[:-3], query.shape[-2], query.shape[-3]), dtype=torch.float32)
    passes.forward(place(Call(query, key, value, mask, options, source)), Results(out, lse.mT))
    if packing is not None or query.shape[-3] != key.shape[-3]:  # a query may then be without keys
        lse.nan_to_num_(nan, inf, inf)
    seed = options.dropout_seed
    state = query.new_empty(2, dtype=torch.uint64) if seed is None else seed.repeat(2).view(torch.uint64)
    return out, lse, state, state.new_empty(()), query.new_empty(0)


def _flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    """In a ring, `out` and `logsumexp` are merged over more keys than `key` holds."""
    options = read_options(query, {"scale": scale, "dropout_p": dropout_p})
    if dropout_p > 0:
        options = options._replace(dropout_seed=rng_state.view(torch.int64)[:1])
    packing = None if cum_seq_q is None else _lenient.packed(cum_seq_q, cum_seq_k)
    mask = both(packing, _band(is_causal, window_size_left, window_size_right))
    into = tuple([torch.empty_like(tensor) for tensor in (query, key, value)])
    attention_gradients(grad_out, query, key, value, out, native_lse(logsumexp, query), mask, options, into=into)
    return into


def _scaled_dot_product_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Tensors are `[B, H, S, D]`. Unlike in `scaled_dot_product_attention`, causal is aligned to the bottom right."""
    q, k, v, lengths = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), (query.shape[2], key.shape[2])
    out, lse, *rest = _flash_attention_forward(
        q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def _scaled_dot_product_flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    dout, q, k, v, out = (tensor.transpose(1, 2) for tensor in (grad_out, query, key, value, out))
    gradients = _flash_attention_backward(dout, q, k, v, out, logsumexp, None, None, *rest[2:], scale=scale)
    return tuple([gradient.transpose(1, 2) for gradient in gradients])


def _band(is_causal: bool, left: int | None, right: int | None) -> Mask | None:
    return flash_band(is_causal, [-1 if bound is None or bound < 0 else bound for bound in (left, right)])
