"""FlashAttention 3's functions. They return `out`, or with `return_attn_probs` `(out, lse)`, heads before tokens.

`num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and the maximum lengths only tune upstream's kernels, and
are not read.
"""

from spanattn.compat.flash_attn_interface._functions import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from spanattn.compat.flash_attn_interface._passes import _flash_attn_backward, _flash_attn_forward

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
