"""FlashAttention 2's private functions: one pass each, outside autograd, as ring libraries call them."""

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from spanattn._api.arguments import PerHead, read_inputs, read_options
from spanattn._api.attention import attention_gradients
from spanattn._ops.attention import attend, seeded
from spanattn._runtime.calls import Call
from spanattn._runtime.key_sources import CONTIGUOUS, KeySource
from spanattn._runtime.options import Options, lse_dtype
from spanattn.compat._masks import both, flash_band, flash_packing
from spanattn.compat.flash_attn._layouts import flash_lse, native_lse, paged_keys, varlen_keys
from spanattn.masks import Mask, Values

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def flash_keywords(
    scale: float | None, softcap: float, alibi_slopes: PerHead | None, dropout_p: float, deterministic: bool = False
) -> dict[str, object]:
    return {
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "dropout_p": dropout_p,
        "deterministic": deterministic,
    }


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: PerHead | None,
    return_softmax: bool,
) -> Results:
    """`out`, `lse [B, H, S]`, an empty `S_dmask`, and the `rng_state` that backward needs after dropout."""
    options = read_options(q, flash_keywords(softmax_scale, softcap, alibi_slopes, dropout_p))
    return _forward(q, k, v, flash_band(causal, (window_size_left, window_size_right)), options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    return_softmax: bool = False,
    block_table: Values | None = None,
    leftpad_k: Values | None = None,
    seqused_k: Values | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> Results:
    """The same for packed sequences, with `lse [H, T]`. Each uses its keys from `leftpad_k` up to `seqused_k`."""
    band = flash_band(causal, (window_size_left, window_size_right))
    source: KeySource = CONTIGUOUS
    if block_table is None:
        packing, alibi_slopes = varlen_keys(q, cu_seqlens_q, cu_seqlens_k, alibi_slopes, leftpad_k, seqused_k)
    else:
        packing, source = paged_keys(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, leftpad_k, seqused_k)
    options = read_options(q, flash_keywords(softmax_scale, softcap, alibi_slopes, dropout_p))
    return _forward(q, k, v, both(packing, band), options, source)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: PerHead | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Overwrites dq, dk and dv, and returns the rows' sums of `dout * out` in `lse`'s layout.

    `out` and `softmax_lse` are trusted, so they may be merged over more keys than `k` holds.
    """
    mask = flash_band(causal, (window_size_left, window_size_right))
    options = read_options(q, flash_keywords(softmax_scale, softcap, alibi_slopes, dropout_p, deterministic))
    return backward_pass(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), mask, options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: PerHead | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same for packed sequences."""
    mask = flash_packing(cu_seqlens_q, cu_seqlens_k, causal, (window_size_left, window_size_right))
    options = read_options(q, flash_keywords(softmax_scale, softcap, alibi_slopes, dropout_p, deterministic))
    return backward_pass(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), mask, options, rng_state)


# The passes are no operators, so they break the graph. The public decorator would load the compiler at import.
@_disable_dynamo
def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, options: Options, source: KeySource = CONTIGUOUS
) -> Results:
    q, k, v = read_inputs(q, k, v, mask)
    options = seeded(options, q)
    with torch.no_grad():
        out, lse = attend(Call(q, k, v, mask, options, source), need_lse=True)
    seed = options.dropout_seed
    rng_state = q.new_empty(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    return out, flash_lse(lse), out.new_empty(0), rng_state


@_disable_dynamo
def backward_pass(
    dout: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    softmax_lse: Tensor,
    gradients: tuple[Tensor | None, ...],
    mask: Mask | None,
    options: Options,
    rng_state: Tensor | None,
) -> Tensor:
    q, k, v = read_inputs(*inputs, mask)
    if options.dropout_p > 0:
        if rng_state is None or rng_state.shape != (2,) or rng_state.dtype != torch.int64:
            raise ValueError(f"dropout_p is {options.dropout_p}, so rng_state must be the one that forward returned")
        options = options._replace(dropout_seed=rng_state[:1].to(q.device))
    into = [t.new_empty(t.shape) if given is None else given for given, t in zip(gradients, (q, k, v), strict=True)]
    with torch.no_grad():
        attention_gradients(dout, q, k, v, out, native_lse(softmax_lse, q), mask, options, into=into)
        return dout.to(lse_dtype(q.dtype), copy=True).mul_(out).sum(-1).mT
