"""Kernel loaders, and the extensions that they list."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import spanattn
from spanattn.compat.colossalai._kernel import kernel


class Extension:
    """The kernel with the back end chosen at each call. Its subclasses force one."""

    name = "spanattn"
    backend: str | None = None
    priority = 20  # ColossalAI gives flash-attn 10
    support_aot = support_jit = False  # there is nothing to build

    def is_available(self) -> bool:
        return True

    def assert_compatible(self) -> None:
        """Only usable back ends are listed."""

    def load(self) -> Callable[..., Tensor]:
        return kernel if self.backend is None else partial(kernel, backend=self.backend)


class _Registry:
    """Fills a loader's list when it is first read: asking about back ends starts CUDA, which an import must not."""

    def __get__(self, _instance: object, loader: Any) -> list[type[Extension]]:
        names = [found.name for found in spanattn.backends() if found.usable and _serves(found.name, loader)]
        forced = [
            type(name, (Extension,), {"name": f"spanattn_{name}", "backend": name, "priority": len(names) - place})
            for place, name in enumerate(names)
        ]
        registry = loader.REGISTRY = [Extension, *forced]
        return registry


class KernelLoader:
    REGISTRY = _Registry()
    dtype = torch.bfloat16
    takes_dense_masks = False

    @classmethod
    def register_extension(cls, extension: type[Any]) -> None:
        cls.REGISTRY.append(extension)

    def load(self, ext_name: str | None = None) -> Callable[..., Tensor]:
        """The kernel of the extension with that name, or else of the available one with the highest priority."""
        available = [extension for kind in self.REGISTRY if (extension := kind()).is_available()]
        candidates = [extension for extension in available if ext_name in (None, extension.name)]
        if not candidates:
            raise ValueError(f"ext_name is {ext_name!r}; it must be one of {[found.name for found in available]}")
        chosen = max(candidates, key=lambda extension: extension.priority)
        chosen.assert_compatible()
        return chosen.load()


class FlashAttentionLoader(KernelLoader):
    pass


class FlashAttentionDaoLoader(KernelLoader):
    pass


class FlashAttentionWithCustomMaskLoader(KernelLoader):
    takes_dense_masks = True


class FlashAttentionForFloatAndCustomMaskLoader(KernelLoader):
    dtype = torch.float32
    takes_dense_masks = True


def register() -> None:
    """Makes ColossalAI's own four loaders, and so its `ColoAttention`, prefer our kernel."""
    loaders = importlib.import_module("colossalai.kernel.kernel_loader")
    for ours in (
        FlashAttentionLoader,
        FlashAttentionDaoLoader,
        FlashAttentionWithCustomMaskLoader,
        FlashAttentionForFloatAndCustomMaskLoader,
    ):
        theirs = getattr(loaders, ours.__name__)
        if Extension not in theirs.REGISTRY:
            theirs.register_extension(Extension)
    # ColoAttention remembers the kernels that it has already loaded.
    if layer := sys.modules.get("colossalai.shardformer.layer.attn"):
        layer.ColoAttention._kernel_dispatch_map = layer.ColoAttention._flash_kernel_dispatch = None


def _serves(backend: str, loader: type[KernelLoader]) -> bool:
    q = torch.zeros(1, 1, 1, 64, dtype=loader.dtype, device="cuda" if torch.cuda.is_available() else "cpu")
    mask = spanattn.masks.dense(q.new_zeros(1, 1)) if loader.takes_dense_masks else None
    try:
        spanattn.explain(q, q, q, mask, backend=backend)
    except ValueError:
        return False
    return True
