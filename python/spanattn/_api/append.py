"""Writing new tokens into a cache."""

from ctypes import sizeof
from typing import Any, overload

import torch
from torch import Tensor

from spanattn import portable
from spanattn._api.arguments import need_tensor, need_tensors, read_each, read_offsets, read_table
from spanattn._ops.modes import needs_operator
from spanattn._runtime import abi, faults
from spanattn._runtime.keys import NewTokens
from spanattn._runtime.library import check, library
from spanattn._runtime.streams import current_stream, to_device
from spanattn._runtime.views import set_view
from spanattn.masks import Values
from spanattn.portable._append import findings_of

_SIZE = sizeof(abi.Appending)
_TABLES = ("rotary_cos", "rotary_sin")
_MOVED = ("lengths", "cu_seqlens", "page_table", "first_slots", "cu_seqlens_q", "positions", *_TABLES)


@overload
def append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Values | int, *, q: Tensor, **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Values | int, *, q: None = None, **options: Any
) -> Tensor: ...
def append(  # type: ignore[misc]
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
    )
    new_lengths, rotated = write(tokens)
    return new_lengths if rotated is None else (new_lengths, rotated)


def write(tokens: NewTokens) -> tuple[Tensor, Tensor | None]:
    """`append` on integers that have been read."""
    is_recording = torch.is_grad_enabled()
    for name, tensor in tokens.tensors():
        need_tensor(name, tensor)
        if is_recording and tensor.requires_grad:
            raise ValueError(f"{name} requires a gradient, but appending gives none; do it under torch.no_grad()")
    if not needs_operator(tokens.k_cache, tokens.k, tokens.v):
        return _run(tokens)
    new_lengths, rotated = torch.ops.spanattn.append(*tokens)
    return new_lengths, None if tokens.q is None else rotated


def _run(tokens: NewTokens) -> tuple[Tensor, Tensor | None]:
    device = tokens.k_cache.device
    new_lengths, rotated = _new_results(tokens)
    call = abi.Appending(_SIZE, interleaved=tokens.interleaved, queries_share_position=tokens.queries_share_position)
    # What lies on the host is checked there, and used on the device.
    placed = {}
    for name, tensor in tokens.tensors():
        if tensor.is_cpu and name in _MOVED and device.type != "cpu":
            placed[name] = to_device(tensor, device)
            tensor = placed[name] if name in _TABLES else tensor
        set_view(call, name, tensor)
    set_view(call, "new_lengths", new_lengths)
    if rotated is not None:
        set_view(call, "rotated_q", rotated)
    if placed:
        check(library.spanattn_check_append(call))
    for name, tensor in placed.items():
        set_view(call, name, tensor)

    if tokens.k_cache.is_cuda:
        call.stream = current_stream(device)
        if faults.portable_records:
            faults.raise_earlier(device)
    else:
        call.threads = torch.get_num_threads()
    if (status := library.spanattn_append(call)) == abi.UNSUPPORTED:
        tokens = tokens._replace(**placed)  # type: ignore[arg-type]
        with torch.no_grad():
            if device.type != "cpu":
                faults.report(findings_of(tokens))
            portable.append(tokens, new_lengths, rotated)
    else:
        check(status)
        torch.autograd.graph.increment_version(tokens[:2])
    return new_lengths, rotated


def _new_results(tokens: NewTokens) -> tuple[Tensor, Tensor | None]:
    lengths = torch.empty_like(tokens.lengths, device=tokens.k_cache.device, memory_format=torch.contiguous_format)
    return lengths, None if tokens.q is None else torch.empty_like(tokens.q, memory_format=torch.contiguous_format)


def _append(*arguments: Any) -> tuple[Tensor, Tensor]:
    lengths, rotated = _run(NewTokens(*arguments))
    return lengths, lengths.new_empty(0) if rotated is None else rotated


def _append_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    lengths, rotated = _new_results(NewTokens(*arguments))
    return lengths, lengths.new_empty(0) if rotated is None else rotated


_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define(
    "append(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor lengths, Tensor? cu_seqlens, "
    "Tensor? page_table, Tensor? first_slots, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? positions, Tensor? q, "
    "Tensor? cu_seqlens_q, bool interleaved, bool queries_share_position) -> (Tensor, Tensor)"
)
_registry.impl("append", _append, "CompositeExplicitAutograd")
torch.library.register_fake("spanattn::append", _append_fake, lib=_registry)
