"""Writing new tokens into a cache."""

from typing import overload

import torch
from torch import Tensor

from spanattn._api.arguments import (
    CacheScale,
    need_tensor,
    need_tensors,
    read_each,
    read_offsets,
    read_per_head,
    read_table,
)
from spanattn._ops.append import append_tokens
from spanattn._runtime.modes import requires_gradient
from spanattn._runtime.new_tokens import NewTokens
from spanattn.masks import Values


# fmt: off
@overload
def append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Values | int, *, cu_seqlens: Values | None = None,
    page_table: Values | None = None, first_slots: Values | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, rotary_interleaved: bool = False, positions: Values | int | None = None,
    q: Tensor, k_scale: CacheScale | None = None, v_scale: CacheScale | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Values | int, *, cu_seqlens: Values | None = None,
    page_table: Values | None = None, first_slots: Values | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, rotary_interleaved: bool = False, positions: Values | int | None = None,
    q: None = None, k_scale: CacheScale | None = None, v_scale: CacheScale | None = None,
) -> Tensor: ...
# fmt: on
def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Values | int,
    *,
    cu_seqlens: Values | None = None,
    page_table: Values | None = None,
    first_slots: Values | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    positions: Values | int | None = None,
    q: Tensor | None = None,
    k_scale: CacheScale | None = None,
    v_scale: CacheScale | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Writes token `t` of each sequence into the caches, in place, as its key `lengths + t`.

    Args:
        k_cache: `[pages, page size, Hk, D]`. Without a table, sequence `s` has page `s` alone.
        v_cache: As `k_cache`, with any head size `Dv`.
        k: `[B, S, Hk, D]`, or `[T, Hk, D]`.
        v: As `k`, with head size `Dv`.
        lengths: `[sequences]`, or one number for all: the keys that each has so far. It is not changed.
        cu_seqlens: `[sequences + 1]`, for new tokens that are packed.
        page_table: As in `attention`.
        first_slots: As in `attention`.
        rotary_cos: `[positions, pairs]`; turns the first `2 * pairs` elements of each head of `k` and `q`.
        rotary_sin: As `rotary_cos`.
        rotary_interleaved: Pair `m` is elements `2m` and `2m + 1`; otherwise `m` and `m + pairs`.
        positions: Of each sequence's first new token in the rotary tables; `lengths` by default.
        q: The new tokens' queries, to be turned as well.
        k_scale: For a cache of `float8_e4m3fn`, as in `attention`. The new keys are divided by it, and clamped to 448.
        v_scale: The same for the values.

    Returns:
        The new lengths, on the caches' device; with `q`, those and the turned queries.
    """
    need_tensors(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    offsets = read_offsets("cu_seqlens", cu_seqlens)
    tokens = NewTokens(
        k_cache,
        v_cache,
        k,
        v,
        lengths=read_each("lengths", lengths, k, offsets),
        cu_seqlens=offsets,
        page_table=read_table("page_table", page_table),
        first_slots=None if first_slots is None else read_each("first_slots", first_slots, k, offsets),
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        positions=None if positions is None else read_each("positions", positions, k, offsets),
        q=q,
        cu_seqlens_q=None if q is None else offsets,
        interleaved=bool(rotary_interleaved),
        k_scale=read_per_head("k_scale", k_scale, k),
        v_scale=read_per_head("v_scale", v_scale, k),
    )
    new_lengths, rotated = write(tokens)
    return new_lengths if rotated is None else (new_lengths, rotated)


def write(tokens: NewTokens) -> tuple[Tensor, Tensor | None]:
    """`append` on integers that have been read."""
    is_recording = torch.is_grad_enabled()
    for name, tensor in tokens.tensors():
        need_tensor(name, tensor)
        if is_recording and requires_gradient(tensor):
            raise ValueError(f"{name} requires a gradient, but appending gives none; do it under torch.no_grad()")
    return append_tokens(tokens)
