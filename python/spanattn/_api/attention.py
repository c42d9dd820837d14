"""The one call."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from spanattn._api.arguments import PerHead, read_inputs, read_options, seeded
from spanattn._ops import paged
from spanattn._ops.attention import eager_attention
from spanattn._ops.modes import is_recorded, needs_operator
from spanattn._runtime import passes
from spanattn._runtime.keys import Pages
from spanattn._runtime.options import Options
from spanattn._runtime.results import Results
from spanattn.masks import Mask, Values


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
def attention(  # type: ignore[misc]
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
        backend: `"sm90"`, `"sm80"`, `"cpu"` or `"portable"`; raises if that one cannot serve the call.

    Returns:
        `out` of shape `q.shape[:-1] + (Dv,)`, or `(out, lse)`.
    """
    q, k, v = read_inputs(q, k, v, mask)
    options = read_options(q, scale, bias, softcap, alibi_slopes, sinks, dropout_p, deterministic, out_dtype, backend)
    if page_table is None and first_slots is None:
        out, lse = attend(q, k, v, mask, options, return_lse)
    else:
        out, lse = attend_pages(q, k, v, mask, options, return_lse, paged.read_pages(k, page_table, first_slots))
    return (out, lse) if return_lse else out


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, options: Options, need_lse: bool, lse_by_head: bool = False
) -> tuple[Tensor, Any]:
    """`attention` on arguments that have been read. `lse_by_head` is a wish; see `passes.forward`."""
    options = seeded(options, q)
    if needs_operator(q, k, v):
        out, lse, _ = torch.ops.spanattn.attention(q, k, v, *_encoded(mask), *options)
    elif _is_recorded(q, k, v, mask, options):
        out, lse = eager_attention(q, k, v, None if mask is None else mask._placement(q, k), options, lse_by_head)
    else:
        placement = None if mask is None else mask._placement(q, k, borrows=True)
        out, lse = passes.forward(q, k, v, placement, options, need_lse, lse_by_head=lse_by_head)[:2]
    return out, lse


def attend_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    options: Options,
    need_lse: bool,
    pages: Pages | None,
    update: Callable[[], tuple[Tensor, Tensor]] | None = None,
) -> tuple[Tensor, Any]:
    """The same for a cache, forward only.

    `update` may write to the cache, and gives the q and k to use. An eager call that is refused does not reach it.
    """
    if _is_recorded(q, k, v, mask, options):
        paged.refuse_gradients(q, k, v, mask, options)
    options = seeded(options, q)

    if needs_operator(q, k, v):
        code = _encoded(mask)
        q, k = (q, k) if update is None else update()
        if pages is None:
            out, lse, _ = torch.ops.spanattn.attention(q, k, v, *code, *options)
        else:
            out, lse = torch.ops.spanattn.paged_attention(q, k, v, *pages, *code, *options)
        return out, lse

    if pages is None:
        placement = None if mask is None else mask._placement(q, k, borrows=True)
    else:
        placement, pages = paged.place(q, k, mask, pages)
    if update is not None:
        passes.prepare(q, k, v, placement, options, pages)
        q, k = update()
    return passes.forward(q, k, v, placement, options, need_lse, pages=pages)[:2]


def _encoded(mask: Mask | None) -> tuple[list[int], list[Tensor]]:
    return ([], []) if mask is None else mask._encoded()


def _is_recorded(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, options: Options) -> bool:
    if not torch.is_grad_enabled():
        return False
    return is_recorded(q, k, v, options.bias, options.sinks) or (mask is not None and mask._is_learnt())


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
    placement = None if mask is None else mask._placement(q, k, borrows=True)
    wanted = [False] * len(passes.learnable_tensors(options, () if mask is None else mask._terms))
    saved = passes.Saved(q, k, v, Results(out, lse))
    return passes.backward((dout, dlse), saved, placement, options, wanted, into, accumulate)
