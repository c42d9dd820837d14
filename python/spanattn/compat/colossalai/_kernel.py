"""The function that ColossalAI's loaders return."""

from torch import Tensor

from spanattn import attention, masks
from spanattn.compat._masks import flash_band, flash_packing, integers_beside
from spanattn.compat.flash_attn.bert_padding import index_first_axis, pad_input


def kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    is_causal: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    q_indices: Tensor | None = None,
    kv_indices: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`[B, H, S, D]` in and out. Padding and `is_causal` apply together; the dense mask is read only without them."""
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ValueError(f"q, k and v have {q.dim()}, {k.dim()} and {v.dim()} axes; each must be [B, H, S, D]")
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cu_seqlens_q is None and cu_seqlens_kv is None and q_indices is None and kv_indices is None:
        mask = flash_band(is_causal) if is_causal or attention_mask is None else masks.dense(attention_mask)
        return attention(q, k, v, mask, scale=scale, dropout_p=dropout_p, backend=backend).transpose(1, 2)
    if cu_seqlens_q is None or cu_seqlens_kv is None or q_indices is None or kv_indices is None:
        raise ValueError("padding needs all of cu_seqlens_q, cu_seqlens_kv, q_indices and kv_indices")

    batch, queries = q.shape[:2]
    q_indices, kv_indices = integers_beside(q, "q_indices", q_indices), integers_beside(q, "kv_indices", kv_indices)
    q, k, v = (index_first_axis(t.flatten(0, 1), at) for t, at in ((q, q_indices), (k, kv_indices), (v, kv_indices)))
    mask = flash_packing(cu_seqlens_q, cu_seqlens_kv, is_causal)
    out = attention(q, k, v, mask, scale=scale, dropout_p=dropout_p, backend=backend)
    return pad_input(out, q_indices, batch, queries).transpose(1, 2)
