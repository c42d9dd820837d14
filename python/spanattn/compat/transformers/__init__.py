"""An attention implementation for Hugging Face transformers. Only `register` needs transformers."""

from typing import Any

from torch import Tensor, nn

from spanattn import attention, masks
from spanattn._modes import is_recorded
from spanattn.compat.transformers._cached_keys import carried_by
from spanattn.compat.transformers._layer_mask import LayerMask, from_flags
from spanattn.compat.transformers._patterns import create_mask

__all__ = ["attention_forward", "register"]

# Keywords by which a few models change the scores, in ways that only their own kernels know.
_REFUSED = frozenset({"block_indices", "head_mask", "indices", "sinks"})


def register() -> None:
    """Makes `attn_implementation="spanattn"` available."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("spanattn", attention_forward)
    AttentionMaskInterface.register("spanattn", create_mask)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `[B, H, S, D]` to `[B, S, H, Dv]`, and no weights.

    The model's own mask says everything, as it does for eager attention. `is_causal` and `sliding_window` apply where
    there is none, or only a `[B, Sk]` one of padding.
    """
    for name in _REFUSED.intersection(kwargs):
        if kwargs[name] is not None:
            raise NotImplementedError(f"{type(module).__name__} passes {name}, which spanattn does not support")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if isinstance(attention_mask, Tensor) and attention_mask.dim() == 2:  # it ends where a static cache's tokens do
        k, v = k[:, : attention_mask.shape[1]], v[:, : attention_mask.shape[1]]
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    options = {"scale": scaling, "softcap": softcap or 0.0, "sinks": s_aux, "deterministic": deterministic}

    cached = carried_by(attention_mask, k)
    # Bias and dropout count keys from a sequence's first.
    if (
        cached is not None
        and position_bias is None
        and not dropout
        and cu_seq_lens_q is None
        and not is_recorded(q, k, v, s_aux)
    ):
        return attention(q, k, v, cached.mask, first_slots=cached.first_slots, return_lse=False, **options), None

    if isinstance(attention_mask, LayerMask):
        layer = attention_mask
    elif attention_mask is None or attention_mask.dim() == 2:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        layer = from_flags(is_causal, sliding_window, attention_mask, queries, keys)
    else:
        layer = LayerMask(None, masks.dense(attention_mask[..., :keys]))

    if cu_seq_lens_q is not None:
        packed = layer.packed_at(cu_seq_lens_q, cu_seq_lens_k)
    else:
        packed = layer.packed_by(position_ids, batch, queries) if queries == keys else None
    if packed is not None and batch > 1:
        if layer.cells is not None or position_bias is not None:
            raise ValueError(f"a batch of {batch} holds packed sequences; that excludes padding and position_bias")
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))

    mask = layer.unpacked if packed is None else packed
    out = attention(q, k, v, mask, bias=position_bias, dropout_p=dropout, return_lse=False, **options)
    return out if out.dim() == 4 else out.unflatten(0, (batch, queries)), None
