"""FlashAttention 2's layouts of keys and of `lse`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn._arguments import PerHead, _per_head
from spanattn.compat._masks import SEQUENCES_A_SLOT, Slots, both, flash_band, flash_packing, gapped, integers_beside
from spanattn.masks import Mask, Values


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
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Values,
    cu_seqlens_k: Values,
    causal: bool,
    window_size: Sequence[int],
    alibi_slopes: PerHead | None,
    block_table: Values | None,
    leftpad_k: Values | None = None,
    seqused_k: Values | None = None,
) -> tuple[Tensor, Tensor, Mask | None, PerHead | None]:
    """k, v, the mask and the slopes of a packed call whose keys may be paged or partly unused."""
    if block_table is None and leftpad_k is None and seqused_k is None:
        return k, v, flash_packing(cu_seqlens_q, cu_seqlens_k, causal, window_size), alibi_slopes
    keys = Slots.of(q, "cu_seqlens_k", cu_seqlens_k)
    if block_table is not None:
        seqused_k = keys.end - keys.begin if seqused_k is None else seqused_k
        k, v, keys = _gather_pages(k, v, integers_beside(q, "block_table", block_table), len(keys.begin))
    keys = keys.ending_at("seqused_k", seqused_k).beginning_at("leftpad_k", leftpad_k)
    slopes = _per_head("alibi_slopes", alibi_slopes, q)
    if slopes is not None and slopes.dim() == 2 and len(slopes) > 1:
        slopes = slopes.repeat_interleave(SEQUENCES_A_SLOT, 0)
    packing = gapped(Slots.of(q, "cu_seqlens_q", cu_seqlens_q), keys)
    return k, v, both(packing, flash_band(causal, window_size)), slopes


def _gather_pages(k: Tensor, v: Tensor, table: Tensor, sequences: int) -> tuple[Tensor, Tensor, Slots]:
    if table.dim() != 2 or len(table) != sequences:
        raise ValueError(f"block_table has shape {list(table.shape)}; it must be [{sequences}, pages]")
    if k.dim() != 4 or k.shape[:2] != v.shape[:2]:
        raise ValueError(
            f"k and v have shapes {list(k.shape)} and {list(v.shape)}; "
            "with block_table each must be [pages, page size, heads, head size]"
        )
    # Entries past a sequence's last page may hold anything.
    pages = table.flatten().long().clamp(0, len(k) - 1)
    offsets = torch.arange(sequences + 1, device=k.device) * (table.shape[1] * k.shape[1])
    k, v = (cache.index_select(0, pages).flatten(0, 1) for cache in (k, v))
    return k, v, Slots.of(k, "block_table", offsets)
