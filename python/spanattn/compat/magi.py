"""MagiAttention's flexible flash attention."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn import attention, masks
from spanattn.masks import Mask, Values

__all__ = ["flex_flash_attn_func"]

# These tune upstream's kernels, and change no result.
_HINTS = frozenset(
    {
        "auto_range_merge",
        "cat_gqa",
        "disable_bwd_dkv_atomic_reduction",
        "disable_fwd_atomic_reduction",
        "k_block_size",
        "max_seqlen_k",
        "max_seqlen_q",
        "pack_gqa",
        "q_block_size",
        "ref_block_size",
        "sm_margin",
        "sparse_load",
        "swap_ab",
        "swap_bwd_qk_loop",
    }
)
# At this multiple of the scale, lse over the multiple exceeds a row's largest score by under log(keys) / 2^24.
_SHARPENING = 2.0**24


def flex_flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_ranges: Values | None = None,
    k_ranges: Values | None = None,
    attn_type_map: Values | None = None,
    *,
    sink: Tensor | None = None,
    sink_layout: str = "sh",
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    return_max_logits: bool = False,
    index_attn: bool = False,
    index_attn_indices: Tensor | None = None,
    **hints: object,
) -> tuple[Tensor, Tensor]:
    """`out [T, H, Dv]` and `lse [T, H]`, which also has the attributes `lse` and `max_logits` (`[H]` or `None`)."""
    if any(name not in _HINTS for name in hints):
        raise TypeError(f"flex_flash_attn_func() takes no {', '.join(sorted(hints.keys() - _HINTS))}")
    if sink_layout not in ("sh", "ssh"):
        raise ValueError(f"sink_layout is {sink_layout!r}; it must be 'sh' or 'ssh'")

    if index_attn or index_attn_indices is not None:
        if index_attn_indices is None or q_ranges is not None or k_ranges is not None:
            raise TypeError("index_attn needs index_attn_indices, and takes no q_ranges or k_ranges")
        if hints.get("q_block_size", 1) != 1 or hints.get("k_block_size", 1) != 1:
            raise NotImplementedError("with index_attn_indices, q_block_size and k_block_size must be 1")
        mask = masks.indices(index_attn_indices)
    elif q_ranges is None or k_ranges is None:
        raise TypeError("q_ranges and k_ranges are both needed, each [N, 2]")
    else:
        mask = masks.spans(q_ranges, k_ranges, attn_type_map)
    is_by_token = sink_layout == "ssh"
    sinks = None if is_by_token else sink
    out, lse = attention(
        q, k, v, mask, scale=softmax_scale, softcap=softcap, sinks=sinks, deterministic=deterministic, return_lse=True
    )
    if sink is not None and is_by_token:
        out, lse = _with_sinks_by_token(sink, out, lse)

    # Two tensor objects, because one that held itself would keep its memory until a garbage collection.
    meta = lse.detach()
    meta.lse = lse.detach()  # type: ignore[attr-defined]
    largest = _max_logits(q, k, v, mask, softmax_scale, softcap) if return_max_logits else None
    meta.max_logits = largest  # type: ignore[attr-defined]
    return out, meta


def _with_sinks_by_token(sink: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Sinks carry no value, so they only shrink each row. A row without keys stays as it is."""
    if sink.dim() != 3 or (sink.shape[0], sink.shape[2]) != lse.shape:
        raise ValueError(f"sink has shape {list(sink.shape)}; in layout 'ssh' it must be [queries, sinks, heads]")
    keyless = lse == -math.inf
    lse = lse.masked_fill(keyless, 0)
    total = torch.cat([lse[:, None], sink.to(lse)], 1).logsumexp(1)
    return (out * (lse - total).exp()[..., None]).to(out.dtype), total.masked_fill(keyless, -math.inf)


@torch.no_grad()
def _max_logits(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, softcap: float) -> Tensor:
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    _, lse = attention(q, k, v, mask, scale=scale * _SHARPENING, softcap=softcap * _SHARPENING, return_lse=True)
    return pad(lse, (0, 0, 0, 1), value=-math.inf).amax(0) / _SHARPENING  # padded, as there may be no query
