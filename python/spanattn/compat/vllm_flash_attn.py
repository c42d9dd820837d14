"""vLLM's form of FlashAttention. Its arguments stand in another order than flash-attn's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn._api.arguments import PerHead, need_tensors, read_call
from spanattn._ops.attention import attend
from spanattn._ops.into import attend_into
from spanattn._runtime.integers import read_integers
from spanattn.compat._kvcache import need_one_each
from spanattn.compat._masks import NO_WINDOW, flash_band, flash_packing
from spanattn.compat._qv import check_qv, joined
from spanattn.compat.flash_attn._layouts import flash_lse
from spanattn.compat.flash_attn._passes import flash_keywords
from spanattn.compat.flash_attn_interface._float8 import Descales, for_cache, is_float8
from spanattn.compat.flash_attn_interface._functions import attend_as_upstream, copied_to, get_scheduler_metadata
from spanattn.masks import Values

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]


def fa_version_unsupported_reason(fa_version: int, device: object = None) -> str | None:
    """Both versions run on every device."""
    return None if fa_version in (2, 3) else f"fa_version is {fa_version}; spanattn stands in for 2 and 3"


def is_fa_version_supported(fa_version: int, device: object = None) -> bool:
    return fa_version_unsupported_reason(fa_version) is None


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int | None,
    cu_seqlens_q: Values,
    max_seqlen_k: int | None,
    cu_seqlens_k: Values | None = None,
    seqused_k: Values | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Values | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Values | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`out [T, H, Dv]`, or `(out, lse [H, T])`. It has no gradients.

    The keys are packed by `cu_seqlens_k`, or they are a cache of which each sequence uses `seqused_k`.
    """
    need_tensors(q=q, k=k, v=v, **({} if out is None else {"out": out}))
    if reason := fa_version_unsupported_reason(fa_version):
        raise ValueError(reason)
    window = NO_WINDOW if window_size is None else window_size
    if cp_world_size != 1 and (flash_band(causal, window) is not None or alibi_slopes is not None):
        raise NotImplementedError(
            f"cp_world_size is {cp_world_size}, so each rank holds interleaved keys; "
            "spanattn takes those only without causal, window_size and alibi_slopes"
        )
    first_slots, descales = None, Descales(q_descale, k_descale, v_descale)
    keywords = {**flash_keywords(softmax_scale, softcap, alibi_slopes, dropout_p, deterministic), "sinks": s_aux}
    if seqused_k is not None and cu_seqlens_k is None:
        q, scales = for_cache(q, k, descales, q_v is not None)
        keywords.update(scales)
        sequences = len(read_integers("cu_seqlens_q", cu_seqlens_q, 1, "[sequences + 1]")) - 1
        lengths = need_one_each("seqused_k", read_integers("seqused_k", seqused_k, 1, "[sequences]"), sequences)
        cu_seqlens_k = pad(lengths.cumsum(0), (1, 0))
        if block_table is None:  # each sequence has a row of the cache
            first_slots = torch.zeros_like(lengths)
    elif cu_seqlens_k is None or seqused_k is not None or block_table is not None:
        raise ValueError("pass either cu_seqlens_k for packed keys, or seqused_k for a cache; block_table needs that")
    mask = flash_packing(cu_seqlens_q, cu_seqlens_k, causal, window)

    with torch.no_grad():
        if seqused_k is None and (is_float8(q) or is_float8(k) or is_float8(v)):
            result, by_head = attend_as_upstream(q, k, v, q_v, mask, descales, cu_seqlens_q, keywords, return_lse=True)
            out, lse = copied_to(out, result), by_head.mT
        else:
            if q_v is not None:
                check_qv(q_v, q, v)
                keys = joined(q, k, v, is_cache=seqused_k is not None)
                q, k, keywords["cache_layout"] = keys.queries(q, q_v), keys.k, keys.cache_layout
            call = read_call(q, k, v, mask, block_table, first_slots, keywords)
            out, lse = attend(call, return_softmax_lse) if out is None else attend_into(call, out, return_softmax_lse)
    if not return_softmax_lse:
        return out
    return out, flash_lse(lse) if fa_version == 2 else lse.mT.contiguous()
