"""transformers 4.57, which describes a mask's queries by their positions in the cache."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanattn.compat.transformers._layer_mask import LayerMask
from spanattn.compat.transformers._patterns import create_mask
from spanattn.compat.transformers._sight import can_read


def create_mask_at(cache_position: Tensor, **keywords: Any) -> LayerMask | Tensor | None:
    """Only consecutive positions make a band. Looking at them waits for the device."""
    from transformers.masking_utils import eager_mask

    queries, device = len(cache_position), cache_position.device
    offsets = cache_position - torch.arange(queries, device=device)
    offset: int | Tensor = offsets[0]
    if can_read(device):
        offset, highest = torch.stack(offsets.aminmax()).tolist()
        if offset != highest:
            return eager_mask(cache_position=cache_position, **keywords)
    elif queries == keywords["kv_length"] and keywords["kv_offset"] == 0:
        offset = 0
        torch._assert_async((offsets == 0).all(), "with no cached tokens, cache_position must count from 0")
    if queries > 1 and _is_unchanged(keywords["mask_function"]):
        keywords["allow_is_causal_skip"] = True  # as version 5 says of a static cache's prompt
    return create_mask(q_length=queries, q_offset=offset, device=device, cache_position=cache_position, **keywords)


def _is_unchanged(function: Callable[..., Any]) -> bool:
    """Whether it is causal, perhaps in windows or chunks. A model's own rules would come after the causal one."""
    from transformers.masking_utils import causal_mask_function

    if function is causal_mask_function or torch.compiler.is_compiling():
        return function is causal_mask_function
    is_conjunction = getattr(function, "__qualname__", "").startswith("and_masks.")
    return is_conjunction and inspect.getclosurevars(function).nonlocals["mask_functions"][-1] is causal_mask_function
