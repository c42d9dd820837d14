"""`ColoAttention` and its masks."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from spanattn.compat.colossalai._kernel import kernel
from spanattn.compat.flash_attn.bert_padding import describe_padding

# From this many bytes for one batch row, upstream puts an empty tensor in a dense mask's place.
_LARGEST_MASK = 10**10


class AttnMaskType(Enum):
    CUSTOM = 0
    PADDED = 1
    CAUSAL = 2
    PADDED_CAUSAL = 3


_TYPE_NAMES = tuple(AttnMaskType.__members__)


def invert_mask(mask: Tensor) -> Tensor:
    """An additive mask: 0 where `mask` is 1, and the dtype's lowest value elsewhere."""
    return torch.zeros_like(mask).masked_fill_(mask != 1, torch.finfo(mask.dtype).min)


class ColoAttention:
    @staticmethod
    def prepare_attn_kwargs(
        shape_4d: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
        q_padding_mask: Tensor | None = None,
        kv_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        invert: bool = True,
    ) -> dict[str, Any]:
        """`attention`'s keywords for the shape `(B, 1, Sq, Sk)`. In the `[B, S]` padding masks, nonzero is valid."""
        if len(shape_4d) != 4 or shape_4d[1] != 1:
            raise ValueError(f"shape_4d is {tuple(shape_4d)}; it must be (batch, 1, queries, keys)")
        batch, _, queries, keys = shape_4d
        kv_padding_mask = q_padding_mask if kv_padding_mask is None else kv_padding_mask
        is_padded = any(mask is not None and not mask.all() for mask in (q_padding_mask, kv_padding_mask))
        if not (is_padded or is_causal):
            return {}

        kwargs: dict[str, Any] = {"attention_mask_type": AttnMaskType.CAUSAL}
        valid_keys = _valid("kv_padding_mask", kv_padding_mask if is_padded else None, (batch, keys), device)
        if is_padded:
            kwargs["attention_mask_type"] = AttnMaskType.PADDED_CAUSAL if is_causal else AttnMaskType.PADDED
            valid_queries = _valid("q_padding_mask", q_padding_mask, (batch, queries), device)
            for side, valid in (("q", valid_queries), ("kv", valid_keys)):
                names = (f"{side}_indices", f"cu_seqlens_{side}", f"max_seqlen_{side}")
                kwargs.update(zip(names, describe_padding(valid, valid.sum(1)), strict=True))

        if queries * keys * dtype.itemsize >= _LARGEST_MASK:
            visible = torch.empty(0, dtype=dtype, device=device)
        else:
            visible = valid_keys[:, None].to(dtype).expand(batch, queries, keys)
            visible = visible.tril() if is_causal and queries > 1 else visible
        return {**kwargs, "attention_mask": invert_mask(visible).unsqueeze(1) if invert else visible}

    @staticmethod
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None = None,
        attention_mask_type: Enum = AttnMaskType.CUSTOM,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        q_indices: Tensor | None = None,
        kv_indices: Tensor | None = None,
        dropout_p: float = 0.0,
        scale: float | None = None,
        **kwargs: object,
    ) -> Tensor:
        """`[B, H, S, D]` in and out. The mask's type may also be a member of ColossalAI's own `AttnMaskType`."""
        kind = getattr(attention_mask_type, "name", None)
        if kind not in _TYPE_NAMES:
            raise TypeError(f"attention_mask_type is {attention_mask_type!r}; it must be an AttnMaskType")
        if attention_mask is not None and not attention_mask.is_floating_point():
            raise TypeError(f"attention_mask is {attention_mask.dtype}; it must be floating, as it is added")
        if (kind in ("PADDED", "PADDED_CAUSAL")) != (cu_seqlens_q is not None):
            raise ValueError(
                f"attention_mask_type is {kind} and cu_seqlens_q is {'missing' if cu_seqlens_q is None else 'given'}; "
                "the padded types need the offsets and indices, and the others take none"
            )
        padding = (cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, q_indices, kv_indices)
        return kernel(q, k, v, dropout_p, scale, attention_mask, kind in ("CAUSAL", "PADDED_CAUSAL"), *padding)


def _valid(name: str, padding_mask: Tensor | None, shape: tuple[int, int], device: torch.device | str) -> Tensor:
    if padding_mask is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    if padding_mask.shape != shape:
        raise ValueError(f"{name} has shape {list(padding_mask.shape)}; shape_4d needs {list(shape)}")
    return padding_mask.to(device, torch.bool)
