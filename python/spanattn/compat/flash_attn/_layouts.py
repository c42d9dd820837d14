"""FlashAttention 2's layouts of keys and of `lse`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn._api.arguments import PerHead, on_device_of, read_per_head, read_table
from spanattn._runtime.integers import read_integers
from spanattn._runtime.key_sources import Pages
from spanattn.compat._kvcache import need_one_each, past_padding
from spanattn.compat._masks import SEQUENCES_A_SEGMENT, Segments, flagged, gapped
from spanattn.masks import Mask, Values, _lenient


def flash_lse(lse: Tensor) -> Tensor:
    """Heads before tokens, and plus infinity for a query without keys."""
    rows = lse.detach().mT
    return torch.nan_to_num(rows, math.nan, math.inf, math.inf, out=rows.new_empty(rows.shape))


def native_lse(softmax_lse: Tensor, q: Tensor) -> Tensor:
    needed = [*q.shape[:-3], q.shape[-2], q.shape[-3]]
    if list(softmax_lse.shape) != needed:
        raise ValueError(f"softmax_lse has shape {list(softmax_lse.shape)}; it must be {needed}, heads before tokens")
    return softmax_lse.mT.nan_to_num(math.nan, -math.inf, -math.inf)


def unpack(name: str, tensor: Tensor, parts: int) -> Sequence[Tensor]:
    if tensor.dim() < 4 or tensor.shape[-3] != parts:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must end in [{parts}, heads, head size]")
    return tensor.unbind(-3)


def varlen_keys(
    q: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    alibi_slopes: PerHead | None,
    leftpad_k: Values | None,
    seqused_k: Values | None,
) -> tuple[Mask, PerHead | None]:
    """The packing and the ALiBi slopes of a call whose keys may be partly unused."""
    if leftpad_k is None and seqused_k is None:
        return _lenient.packed(cu_seqlens_q, cu_seqlens_k), alibi_slopes
    keys = (
        Segments.of(q, "cu_seqlens_k", cu_seqlens_k)
        .ending_at("seqused_k", seqused_k)
        .beginning_at("leftpad_k", leftpad_k)
    )
    return _partly_used(q, cu_seqlens_q, keys, alibi_slopes)


def paged_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    block_table: Values,
    leftpad_k: Values | None = None,
    seqused_k: Values | None = None,
) -> tuple[Mask, Pages]:
    """The packing and the pages of a call whose keys lie in pages."""
    cu_k = read_integers("cu_seqlens_k", cu_seqlens_k, 1, "[sequences + 1]")
    table = _read_block_table(k, v, block_table, cu_k.shape[0] - 1)
    first, used = (
        None if values is None else need_one_each(name, read_integers(name, values, 1, "[sequences]"), len(table))
        for name, values in (("leftpad_k", leftpad_k), ("seqused_k", seqused_k))
    )
    if first is not None or used is not None:
        cu_k = pad(past_padding(q, cu_k.diff() if used is None else used, first).cumsum(0), (1, 0))
    return _lenient.packed(cu_seqlens_q, cu_k), Pages(table, first)


def gathered_keys(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    alibi_slopes: PerHead | None,
    block_table: Values,
) -> tuple[Tensor, Tensor, Mask, PerHead | None]:
    """Copies every page that the table names, for gradients, which paged calls lack."""
    lengths = Segments.of(q, "cu_seqlens_k", cu_seqlens_k).offsets.diff()
    table = on_device_of(q, _read_block_table(k, v, block_table, len(lengths)))
    # Entries past a sequence's last page may hold anything.
    pages = table.flatten().long().clamp(0, len(k) - 1)
    is_used = torch.arange(table.shape[1], device=k.device) * k.shape[1] < lengths[:, None]
    is_bad = (is_used & (table != pages.view(table.shape))).any(1)
    lengths = flagged(lengths, is_bad, f"block_table names a page that is not among the cache's {len(k)}")
    offsets = torch.arange(len(table) + 1, device=k.device) * (table.shape[1] * k.shape[1])
    k, v = (cache.index_select(0, pages).flatten(0, 1) for cache in (k, v))
    keys = Segments.of(q, "block_table", offsets).ending_at("cu_seqlens_k.diff()", lengths)
    return k, v, *_partly_used(q, cu_seqlens_q, keys, alibi_slopes)


def _partly_used(
    q: Tensor, cu_seqlens_q: Values, keys: Segments, alibi_slopes: PerHead | None
) -> tuple[Mask, PerHead | None]:
    slopes = read_per_head("alibi_slopes", alibi_slopes, q)
    if slopes is not None and slopes.dim() == 2 and len(slopes) > 1:
        slopes = slopes.repeat_interleave(SEQUENCES_A_SEGMENT, 0)
    return gapped(Segments.of(q, "cu_seqlens_q", cu_seqlens_q), keys), slopes


def _read_block_table(k: Tensor, v: Tensor, block_table: Values, sequences: int) -> Tensor:
    table = read_table("block_table", block_table)
    if len(table) != sequences:
        raise ValueError(f"block_table has shape {list(table.shape)}; it must be [{sequences}, pages]")
    if k.dim() != 4 or k.shape[:2] != v.shape[:2]:
        raise ValueError(
            f"k and v have shapes {list(k.shape)} and {list(v.shape)}; "
            "with block_table each must be [pages, page size, heads, head size]"
        )
    return table
