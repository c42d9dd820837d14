"""The one call."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from spanattn._api.arguments import CacheScale, PerHead, need_tensor, read_call
from spanattn._api.repeats import repeat
from spanattn._ops.attention import attend
from spanattn._ops.into import attend_into
from spanattn._runtime import passes
from spanattn._runtime.calls import Call
from spanattn._runtime.key_sources import CONTIGUOUS
from spanattn._runtime.options import CacheLayout, Options, Precision
from spanattn._runtime.placing import place
from spanattn._runtime.results import Results
from spanattn.masks import Mask, Values


# fmt: off
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, *, page_table: Values | None = None,
    first_slots: Values | None = None, scale: float | None = None, bias: Tensor | None = None, softcap: float = 0.0,
    alibi_slopes: PerHead | None = None, sinks: PerHead | None = None, dropout_p: float = 0.0,
    deterministic: bool = False, return_lse: Literal[True], out_dtype: torch.dtype | None = None,
    backend: str | None = None, precision: Precision = "full", out: Tensor | None = None,
    k_scale: CacheScale | None = None, v_scale: CacheScale | None = None, cache_layout: CacheLayout = "plain",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, *, page_table: Values | None = None,
    first_slots: Values | None = None, scale: float | None = None, bias: Tensor | None = None, softcap: float = 0.0,
    alibi_slopes: PerHead | None = None, sinks: PerHead | None = None, dropout_p: float = 0.0,
    deterministic: bool = False, return_lse: Literal[False] = False, out_dtype: torch.dtype | None = None,
    backend: str | None = None, precision: Precision = "full", out: Tensor | None = None,
    k_scale: CacheScale | None = None, v_scale: CacheScale | None = None, cache_layout: CacheLayout = "plain",
) -> Tensor: ...
# fmt: on
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    page_table: Values | None = None,
    first_slots: Values | None = None,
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
    out: Tensor | None = None,
    k_scale: CacheScale | None = None,
    v_scale: CacheScale | None = None,
    cache_layout: CacheLayout = "plain",
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention. A query that sees no key gives zeros, an `lse` of minus infinity and zero gradients.

    Args:
        q: `[B, Sq, H, D]` or `[T, H, D]`, with any strides.
        k: `[B, Sk, Hk, D]` or `[Tk, Hk, D]`, where `H` is a multiple of `Hk`.
        v: As `k`, with any head size `Dv`.
        mask: From `spanattn.masks`; `None` shows every key.
        page_table: `[sequences, columns]` page numbers. With this or `first_slots`, `k` and `v` are a cache,
            `[pages, page size, Hk, D]`, the mask gives the lengths, and the call is forward only.
        first_slots: `[sequences]`; key `j` of a sequence lies in slot `first_slots + j` of its pages. Without a table,
            sequence `s` has page `s` alone.
        scale: Multiplies `q . k`; `D ** -0.5` by default.
        bias: Added to the scores after the softcap; broadcasts to `[B, H, Sq, Sk]`.
        softcap: Scores become `softcap * tanh(score / softcap)`; 0 for none.
        alibi_slopes: `[H]` or `[sequences, H]`; adds `-slope * |i + Sk - Sq - j|` inside each sequence.
        sinks: `[H]` or `[n, H]` logits that join the softmax and carry no value.
        dropout_p: The share of probabilities dropped, drawn from torch's generator.
        deterministic: Makes `dq` repeat bit for bit, and a sequence's results independent of the rest of the batch.
        return_lse: Also returns the natural log of each row's sum of exponentials, `q.shape[:-1]`.
        out_dtype: `q`'s dtype, or float32.
        backend: `"sm90"`, `"sm80"`, `"cpu"`, `"triton"` or `"portable"`; raises if that one cannot serve the call.
        precision: `"8bit"` allows faster, approximate 8-bit products, in calls that need no gradients.
        out: Receives the result, in a call that needs no gradients. It has `q`'s dtype, or float32.
        k_scale: Multiplies keys that are `float8_e4m3fn`; broadcasts to `[sequences, Hk]`.
        v_scale: The same for the values.
        cache_layout: `"split"` if each key is its vector in `v` and then that in `k`, or `"flash_mla"` for the bytes
            of FlashMLA's 8-bit caches.

    Returns:
        `out` of shape `q.shape[:-1] + (Dv,)`, or `(out, lse)`.
    """
    # Most calls give no option, and reading each of them would take a tenth of a small call's time.
    keywords: dict[str, object] = {}
    are_none = bias is None and alibi_slopes is None and sinks is None and out_dtype is None
    are_zero = isinstance(softcap, float) and isinstance(dropout_p, float) and softcap == 0.0 and dropout_p == 0.0
    is_plain = k_scale is None and v_scale is None and cache_layout == "plain"
    if not (are_none and are_zero and is_plain and backend is None and precision == "full") or deterministic:
        keywords = {
            "bias": bias,
            "softcap": softcap,
            "alibi_slopes": alibi_slopes,
            "sinks": sinks,
            "dropout_p": dropout_p,
            "deterministic": deterministic,
            "out_dtype": out_dtype,
            "backend": backend,
            "precision": precision,
            "k_scale": k_scale,
            "v_scale": v_scale,
            "cache_layout": cache_layout,
        }
    is_simple = not keywords and page_table is None and first_slots is None and out is None and not return_lse
    if is_simple and (scale is None or type(scale) is float) and (result := repeat(q, k, v, mask, scale)) is not None:
        return result
    if scale is not None:
        keywords["scale"] = scale
    call = read_call(q, k, v, mask, page_table, first_slots, keywords)
    if out is None:
        out, lse = attend(call, return_lse)
    else:
        need_tensor("out", out)
        out, lse = attend_into(call, out, return_lse)
    return (out, lse) if return_lse else out


def attention_gradients(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Mask | None,
    options: Options,
    *,
    dlse: Tensor | None = None,
    into: Sequence[Tensor] | None = None,
    accumulate: bool = False,
) -> list[Tensor]:
    """These keys' part of dq, and their dk and dv, from an `out` and `lse` that may be merged over more keys.

    `into` are three tensors to write to, in q's dtype or float32; with `accumulate`, float32 ones to add to.
    """
    if accumulate and into is None:
        raise ValueError("accumulate needs the tensors to add to; pass them as `into`")
    call = place(Call(q, k, v, mask, options, CONTIGUOUS))
    return passes.backward(call, Results(out, lse), dout, dlse, into=into, accumulate=accumulate)
