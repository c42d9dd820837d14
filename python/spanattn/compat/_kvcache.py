"""What both versions of FlashAttention say about a cache, as an append and a paged call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn._api.append import write
from spanattn._api.arguments import need_tensors, on_device_of, read_each, read_inputs, read_offsets
from spanattn._ops.attention import attend
from spanattn._runtime.calls import Call
from spanattn._runtime.key_sources import CONTIGUOUS, Pages
from spanattn._runtime.new_tokens import NewTokens
from spanattn._runtime.options import Options
from spanattn._runtime.records import replaced
from spanattn.compat._masks import Segments, both, chunks, flagged
from spanattn.compat._qv import check_qv, joined
from spanattn.masks import Mask, Values, _lenient


class Cache(NamedTuple):
    """Under upstream's names, without their `cache_`."""

    k: Tensor
    v: Tensor
    seqlens: Values | int | None
    batch_idx: Values | None
    leftpad: Values | None
    table: Tensor | None


class Step(NamedTuple):
    """The new tokens, likewise."""

    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    rotary_seqlens: Values | None = None
    cu_seqlens_q: Values | None = None
    cu_seqlens_k_new: Values | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


def attend_cache(
    q: Tensor,
    cache: Cache,
    step: Step,
    band: Mask | None,
    options: Options,
    need_lse: bool,
    chunk: int = 0,
    qv: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Appends, and attends. Call it with gradients off."""
    cu_q = read_offsets("cu_seqlens_q", step.cu_seqlens_q)
    _check_dimensions(q, cache, cu_q)
    q, _, _ = read_inputs(q, q, q, None)
    if qv is not None:
        check_qv(qv, q, cache.v)
    k, v, shape = cache.k, cache.v, q.shape[:-1]
    sequences = shape[0] if cu_q is None else cu_q.shape[0] - 1

    def each(name: str, values: "Values | int") -> Tensor:  # torch 2.6 cannot compile the union
        return need_one_each(name, read_each(name, values, q, cu_q), sequences)

    table = cache.table if cache.batch_idx is None else _rows(cache.table, each("cache_batch_idx", cache.batch_idx))
    pages = Pages(table, None if cache.leftpad is None else each("cache_leftpad", cache.leftpad))
    lengths = each("cache_seqlens", pages.capacity(k) if cache.seqlens is None else cache.seqlens)

    new = _new_tokens(q, cache, step, lengths, table, cu_q, shares_position=band is None and not chunk)
    if new is not None:
        lengths = _after_append(q, lengths, new)
    lengths = past_padding(q, lengths, pages.first_slots)

    mask: Mask | None
    if cu_q is None and not chunk:
        mask = _lenient.padded(k_lens=lengths)
        if table is None and k.shape[0] > sequences:
            k, v = k[:sequences], v[:sequences]
    else:
        # Spans hold for every row of a batch, so chunks need packed sequences.
        cu_q = torch.arange(sequences + 1, device=q.device) * shape[1] if cu_q is None else cu_q
        cu_k, q = pad(lengths.cumsum(0), (1, 0)), q.flatten(0, -3)
        mask = _lenient.packed(cu_q, cu_k)
        if table is None and pages.first_slots is None:
            pages = Pages(None, torch.zeros_like(lengths))
        if chunk:
            segments = Segments.of(q, "cu_seqlens_q", cu_q), Segments.of(q, "cache_seqlens", cu_k)
            mask = both(mask, chunks(*segments, pages.keys(k, is_packed=True), chunk))

    keys = None if qv is None else joined(q, k, v, is_cache=True)
    if keys is not None:
        k, options = keys.k, replaced(options, cache_layout=keys.cache_layout)

    def longer(queries: Tensor) -> Tensor:
        return queries if keys is None or qv is None else keys.queries(queries, qv)

    def update() -> tuple[Tensor, Tensor]:
        rotated = None if new is None else write(new)[1]
        return call.q if rotated is None else longer(rotated if rotated.dim() == q.dim() else rotated.flatten(0, 1)), k

    source = CONTIGUOUS if pages.table is None and pages.first_slots is None else pages
    call = Call(longer(q), k, v, both(mask, band), options, source)
    out, lse = attend(call, need_lse, update=None if new is None else update)
    if q.dim() == len(shape) + 1:
        return out, lse
    return out.unflatten(0, shape[:2]), None if lse is None else lse.unflatten(0, shape[:2])


def need_one_each(name: str, tensor: Tensor, sequences: int) -> Tensor:
    if tensor.shape[0] != sequences:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{sequences}], one a sequence")
    return tensor


def past_padding(q: Tensor, lengths: Tensor, leftpad: Tensor | None) -> Tensor:
    """Upstream's lengths count the left padding, and ours do not. A negative one stays so, to be reported."""
    if leftpad is None:
        return lengths
    lengths, leftpad = _together(q, lengths, leftpad)
    return (lengths - leftpad).maximum(lengths.clamp(max=0))


def _after_append(q: Tensor, lengths: Tensor, new: NewTokens) -> Tensor:
    """A bad length or bad offsets give a negative length, to be reported."""
    if new.cu_seqlens is None:
        return lengths.add(lengths >= 0, alpha=new.k.shape[-3])
    lengths, offsets = _together(q, lengths, new.cu_seqlens)
    counts = need_one_each("cu_seqlens_k_new.diff()", offsets.diff(), len(lengths))
    is_bad = (lengths < 0) | (counts < 0).any() | (offsets[0] < 0) | (offsets[-1] > new.k.shape[-3])
    complaint = f"cache_seqlens is negative, or cu_seqlens_k_new does not rise within k's {new.k.shape[-3]} tokens"
    return flagged(lengths + counts, is_bad, complaint)


def _together(q: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """On the host if both are, where their values can be checked."""
    return (first, second) if first.device == second.device else (on_device_of(q, first), on_device_of(q, second))


def _check_dimensions(q: Tensor, cache: Cache, cu_q: Tensor | None) -> None:
    need_tensors(q=q, k_cache=cache.k, v_cache=cache.v)
    if q.dim() != (4 if cu_q is None else 3):
        raise ValueError(f"q has shape {list(q.shape)}; it must be [B, S, H, D], or with cu_seqlens_q [T, H, D]")
    if cu_q is not None and cu_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q is empty; it must be [sequences + 1]")
    for name, tensor in (("k_cache", cache.k), ("v_cache", cache.v)):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [rows or pages, slots, Hk, D]")


def _rows(table: Tensor | None, rows: Tensor) -> Tensor:
    """A row of an unpaged cache is a page. A row that the table lacks has no valid page."""
    if table is None:
        return rows[:, None]
    table, rows = _together(table if rows.is_cpu else rows, table, rows)
    return pad(table, (0, 0, 0, 1), value=-1)[rows.clamp(-1, table.shape[0])]


def _new_tokens(
    q: Tensor,
    cache: Cache,
    step: Step,
    lengths: Tensor,
    table: Tensor | None,
    cu_q: Tensor | None,
    shares_position: bool,
) -> NewTokens | None:
    if step.k is None and step.v is None:
        for name in ("rotary_cos", "rotary_sin"):
            if getattr(step, name) is not None:
                raise ValueError(f"{name} is given, but there are no new k and v")
        return None
    if step.k is None or step.v is None or cache.seqlens is None:
        raise ValueError("k, v and cache_seqlens must all be given to append")
    need_tensors(k=step.k, v=step.v)
    if step.k.dim() not in (3, 4):
        raise ValueError(
            f"k has shape {list(step.k.shape)}; it must be [B, S, Hk, D], or with cu_seqlens_k_new [T, Hk, D]"
        )
    is_turned = step.rotary_cos is not None
    positions = step.rotary_seqlens if is_turned else None
    return NewTokens(
        cache.k,
        cache.v,
        step.k,
        step.v,
        lengths,
        cu_seqlens=read_offsets("cu_seqlens_k_new", step.cu_seqlens_k_new),
        page_table=table,
        rotary_cos=step.rotary_cos,
        rotary_sin=step.rotary_sin,
        positions=None if positions is None else read_each("rotary_seqlens", positions, q, cu_q),
        q=q if is_turned else None,
        cu_seqlens_q=cu_q if is_turned else None,
        interleaved=bool(step.rotary_interleaved),
        queries_share_position=shares_position,
        k_scale=step.k_scale,
        v_scale=step.v_scale,
    )
