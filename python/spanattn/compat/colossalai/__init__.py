"""ColossalAI's `ColoAttention` and kernel loaders. Only `register` needs ColossalAI."""

from spanattn.compat.colossalai._attention import AttnMaskType, ColoAttention, invert_mask
from spanattn.compat.colossalai._loaders import (
    FlashAttentionDaoLoader,
    FlashAttentionForFloatAndCustomMaskLoader,
    FlashAttentionLoader,
    FlashAttentionWithCustomMaskLoader,
    register,
)

__all__ = [
    "AttnMaskType",
    "ColoAttention",
    "FlashAttentionDaoLoader",
    "FlashAttentionForFloatAndCustomMaskLoader",
    "FlashAttentionLoader",
    "FlashAttentionWithCustomMaskLoader",
    "invert_mask",
    "register",
]
