"""An attention implementation for Hugging Face transformers. Only `register` needs transformers."""

import inspect
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from spanattn import attention
from spanattn._runtime.modes import is_recorded
from spanattn._runtime.options import Precision
from spanattn.compat.sdpa import refuse_shards
from spanattn.compat.transformers._batching import admit, is_batching, requests_mask
from spanattn.compat.transformers._cache_positions import create_mask_at
from spanattn.compat.transformers._documents import joins_two_texts, reads_text
from spanattn.compat.transformers._layer_mask import LayerMask
from spanattn.compat.transformers._patterns import create_mask
from spanattn.compat.transformers._selection import keep_padding_in_blocks, selected_keys, within
from spanattn.compat.transformers._sight import Call, Sight, UnclearOffsets, from_flags, layout_of

__all__ = ["attention_forward", "register"]

_PRECISIONS: dict[str, Precision] = {"spanattn": "full", "spanattn_8bit": "8bit"}
# Keywords by which a few models change the scores, in ways that only their own kernels know.
_REFUSED = frozenset({"head_mask", "sinks"})


class _Keywords(TypedDict):
    scale: float | None
    softcap: float
    sinks: Tensor | None
    deterministic: bool
    precision: Precision


def register() -> None:
    """Makes `attn_implementation="spanattn"` available, and the approximate `"spanattn_8bit"`."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    has_offsets = "q_offset" in inspect.signature(sdpa_mask).parameters
    for name in _PRECISIONS:
        AttentionInterface.register(name, attention_forward)
        AttentionMaskInterface.register(name, create_mask if has_offsets else create_mask_at)
    admit(_PRECISIONS)
    keep_padding_in_blocks(_PRECISIONS)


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
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `[B, H, S, D]` to `[B, S, H, Dv]`, and no weights.

    In a model that runs `attn_implementation="spanattn"` the mask says everything, as it does for eager attention, and
    none shows every key. For other callers, `is_causal` and `sliding_window` apply where there is none, or only a
    `[B, Sk]` one of padding.
    """
    layer = type(module).__name__
    for name in _REFUSED.intersection(kwargs):
        if kwargs[name] is not None:
            raise NotImplementedError(f"{layer} passes {name}, which spanattn does not support")
    refuse_shards(query, key, value)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", "")
    is_in_model = implementation in _PRECISIONS
    if is_in_model and not module.training:  # some layers leave this to eager attention
        dropout = 0.0
    is_padding = not is_in_model and isinstance(attention_mask, Tensor) and attention_mask.dim() == 2
    if is_padding and attention_mask is not None:  # it ends where a static cache's tokens do
        k, v = k[:, : attention_mask.shape[1]], v[:, : attention_mask.shape[1]]
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    options: _Keywords = {
        "scale": scaling,
        "softcap": softcap or 0.0,
        "sinks": s_aux,
        "deterministic": bool(deterministic),
        "precision": _PRECISIONS.get(implementation, "full"),
    }

    if (selected := selected_keys(module, q, keys, indices, block_indices, attention_mask is not None)) is not None:
        if not is_in_model:
            raise NotImplementedError(f'{layer} passes indices, which need a model with attn_implementation="spanattn"')
        attention_mask = within(selected, attention_mask)
    if is_in_model and is_batching(kwargs):
        requests = requests_mask(module, attention_mask, cu_seq_lens_q, cu_seq_lens_k, kwargs.get("cache"))
        return attention(q, k, v, requests, bias=position_bias, **options), None
    if is_in_model and (cu_seq_lens_q is not None or (position_ids is not None and queries > 1)):
        if not reads_text(module):
            position_ids = cu_seq_lens_q = cu_seq_lens_k = None
        elif joins_two_texts(module):
            if cu_seq_lens_q is not None:
                raise _unclear(layer, "in a model that attends from one sequence to another")
            position_ids = None
    if isinstance(attention_mask, LayerMask) and attention_mask.shape != (batch, 1, queries, keys):
        attention_mask = attention_mask.tensor()  # to be broadcast or cropped
    if isinstance(attention_mask, Tensor) and not is_padding:  # whoever built it has dealt with the positions
        position_ids = None
    documents = (position_ids, cu_seq_lens_q, cu_seq_lens_k)
    call = Call(batch, queries, keys, position_bias is not None, *documents, layer if is_in_model else None)

    try:
        if isinstance(attention_mask, LayerMask):
            cached = attention_mask.cached_keys if attention_mask.built is None else None
            # Bias and dropout count keys from a sequence's first.
            is_plain = position_bias is None and not dropout and cu_seq_lens_q is None
            if cached is not None and is_plain and not is_recorded(q, k, v, s_aux):
                out = attention(q, k, v, cached.mask, first_slots=cached.first_slots, **options)
                return out, None
            mask, is_flat = attention_mask.layout(module, call)
        elif attention_mask is not None and not is_padding:
            sight = Sight(
                dense=_added(layer, attention_mask, (batch, q.shape[2], queries, keys)), is_first=queries == keys
            )
            mask, is_flat = layout_of(sight, call)
        elif is_in_model:
            mask, is_flat = layout_of(Sight(is_first=queries == keys, is_last=queries == keys), call)
        else:
            is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            mask, is_flat = layout_of(from_flags(is_causal, sliding_window, attention_mask, queries, keys), call)
    except UnclearOffsets as error:
        raise _unclear(layer, str(error)) from None

    if is_flat:
        q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
    out = attention(q, k, v, mask, bias=position_bias, dropout_p=dropout, **options)
    return out.unflatten(0, (batch, queries)) if is_flat else out, None


def _added(layer: str, mask: Tensor, scores: tuple[int, int, int, int]) -> Tensor:
    """A mask that eager attention would add to scores of that shape, or a 4-D boolean one, cropped to the keys."""
    if not (mask.is_floating_point() or (mask.dtype == torch.bool and mask.dim() == 4)):
        raise ValueError(
            f"{layer} passes a {mask.dim()}-D {mask.dtype} mask, which may hide keys or be added to the scores; "
            'use attn_implementation="eager"'
        )
    cropped = mask[..., : scores[-1]]
    sizes = zip(reversed(cropped.shape), reversed(scores), strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"{layer} passes a mask of shape {list(mask.shape)} for [batch, heads, queries, keys] = {list(scores)}; "
            'if the model built that mask, use attn_implementation="eager"'
        )
    return cropped


def _unclear(layer: str, where: str) -> ValueError:
    return ValueError(f"{layer} got cu_seq_lens_q {where}; leave the offsets out, and give each document a row")
