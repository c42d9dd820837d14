"""FlashMLA's dense prefill function."""

from collections.abc import Sequence

from torch import Tensor

from spanattn._api.arguments import read_call
from spanattn._ops.attention import attend
from spanattn.compat._masks import NO_WINDOW, flash_packing
from spanattn.masks import Values

__all__ = ["flash_attn_varlen_func"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Values,
    cu_seqlens_kv: Values,
    max_seqlen_qo: int | None,
    max_seqlen_kv: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
    window_size: Sequence[int] = NO_WINDOW,
) -> tuple[Tensor, Tensor]:
    """`out [T, H, Dv]`, and `lse [T, H]` with strides `(1, T)`. The offsets alone say where the sequences lie."""
    mask = flash_packing(cu_seqlens_qo, cu_seqlens_kv, causal, window_size)
    keywords: dict[str, object] = {"scale": softmax_scale, "dropout_p": dropout_p, "deterministic": deterministic}
    out, lse = attend(read_call(q, k, v, mask, None, None, keywords), need_lse=True, lse_by_head=True)
    if lse.requires_grad:
        lse = lse.detach()
    return out, lse if lse.stride() == (1, len(lse)) else lse.mT.contiguous().mT
