"""spanattn as a provider of PyTorch's flash attention. This file is also run without its package, as torch loads."""

import os
import warnings
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.nn import attention

NAME = "spanattn"
OPERATORS = (
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
)
# Unless this is set, the first call on a recent GPU puts cuDNN before flash attention, whatever the order was.
_KEEPS_ORDER = "TORCH_CUDNN_SDPA_DEPRIORITIZED"


class Provider:
    """Serves the operators until it is removed."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in OPERATORS:
                self._library.impl(name, partial(_serve, name), dispatch_key)
        self._setting, self._order = os.environ.get(_KEEPS_ORDER), torch._C._get_sdp_priority_order()
        os.environ[_KEEPS_ORDER] = "1"
        flash = attention.SDPBackend.FLASH_ATTENTION.value
        torch._C._set_sdp_priority_order(sorted(self._order, key=lambda backend: backend != flash))

    def remove(self) -> None:
        self._library._destroy()
        torch._C._set_sdp_priority_order(self._order)
        os.environ.pop(_KEEPS_ORDER, None)
        if self._setting is not None:
            os.environ[_KEEPS_ORDER] = self._setting


def register(activates: bool = False) -> None:
    """Torch has had providers since 2.10."""
    if hasattr(attention, "register_flash_attention_impl"):
        attention.register_flash_attention_impl(NAME, register_fn=Provider)
        if activates:
            attention.activate_flash_attention_impl(NAME)


def _serve(name: str, *arguments: Any, **keywords: Any) -> Any:
    return getattr(import_module("spanattn.compat._aten_flash"), name)(*arguments, **keywords)
