"""FlashAttention 3's private functions: one pass each, outside autograd, as ring libraries call them.

The positions are those of today's version. Libraries that were written for earlier ones pass `out`, `causal` and
`window_size` by keyword.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn._api.arguments import read_options
from spanattn.compat.flash_attn._passes import backward_pass, flash_keywords
from spanattn.compat.flash_attn_interface._float8 import Descales
from spanattn.compat.flash_attn_interface._functions import attend_as_upstream, copied_to, flash_attn_with_kvcache
from spanattn.compat.flash_attn_interface._sequences import Sequences
from spanattn.masks import Values


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Values | None = None,
    cu_seqlens_k: Values | None = None,
    cu_seqlens_k_new: Values | None = None,
    seqused_q: Values | None = None,
    seqused_k: Values | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Values | None = None,
    kv_batch_idx: Values | None = None,
    leftpad_k: Values | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Values | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    out: Tensor | None = None,
    window_size: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`out`, `lse` with heads before tokens, and two empty tensors in the place of the splits' results.

    Upstream's operator has a gradient too, and so has this unless it is given a cache or `out`.
    """
    window = _window(window_size, window_size_left, window_size_right)
    of_a_cache = (k_new, v_new, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin)
    if any(value is not None for value in of_a_cache) or (cu_seqlens_q is not None and cu_seqlens_k is None):
        if cu_seqlens_k is not None or seqused_q is not None:
            raise NotImplementedError("a call with a cache cannot take cu_seqlens_k or seqused_q")
        result, lse = flash_attn_with_kvcache(
            *(q, k, v, k_new, v_new, qv, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k, page_table),
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k_new=cu_seqlens_k_new,
            rotary_seqlens=seqlens_rotary,
            softmax_scale=softmax_scale,
            causal=causal,
            window_size=window,
            attention_chunk=attention_chunk,
            softcap=softcap,
            rotary_interleaved=rotary_interleaved,
            return_softmax_lse=True,
        )
    else:
        mask = Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k).mask(q, k, causal, window, attention_chunk)
        descales, keywords = (
            Descales(q_descale, k_descale, v_descale),
            flash_keywords(softmax_scale, softcap, None, 0.0),
        )
        result, lse = attend_as_upstream(q, k, v, qv, mask, descales, cu_seqlens_q, keywords, return_lse=True)
    nothing = q.new_empty(0, dtype=torch.float32)
    return copied_to(out if out_ is None else out_, result), lse, nothing, nothing


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Values | None = None,
    cu_seqlens_k: Values | None = None,
    sequed_q: Values | None = None,  # as upstream spells them
    sequed_k: Values | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
) -> Tensor:
    """Overwrites dq, dk and dv, and returns the rows' sums of `dout * out` in `lse`'s layout.

    `out` and `softmax_lse` are trusted, so they may be merged over more keys than `k` holds.
    """
    window = _window(window_size, window_size_left, window_size_right)
    mask = Sequences(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k).mask(q, k, is_causal or causal, window, 0)
    options = read_options(q, flash_keywords(softmax_scale, softcap, None, 0.0, deterministic))
    sums: Tensor = backward_pass(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), mask, options, None)
    return sums


def _window(pair: Sequence[int] | None, left: int, right: int) -> Sequence[int]:
    if pair is not None and (left, right) != (-1, -1):
        raise TypeError("the window is given twice; pass window_size, or window_size_left and window_size_right")
    return (left, right) if pair is None else pair
