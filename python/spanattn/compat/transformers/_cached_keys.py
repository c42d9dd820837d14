"""A decoding step's mask as first slots and lengths, which the kernels for few queries serve."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn import masks
from spanattn.compat._masks import both
from spanattn.masks import Mask

# Longer steps run the kernels for many queries, which take padding as it is.
MOST_QUERIES = 32


class CachedKeys(NamedTuple):
    mask: Mask | None
    first_slots: Tensor
    keys: int  # that the cache has room for
    version: int | None = None  # of the dense mask that carries this


def cached_keys(valid: Tensor, band: Mask | None, end: int) -> CachedKeys | None:
    """None unless each row's valid keys lie side by side. A band's diagonal ends before key `end`.

    Waits for the device.
    """
    # With version counters, so that the layers share one placement.
    with torch.inference_mode(False):
        seen = (valid if band is None else valid[:, :end]).bool()
        lengths = seen.sum(1)
        first = seen.int().argmax(1) if band is None else end - lengths
        key = torch.arange(seen.shape[1], device=seen.device) - first[:, None]
    if not torch.equal(seen, (key >= 0) & (key < lengths[:, None])):
        return None
    return CachedKeys(both(masks.padded(k_lens=lengths), band), first, valid.shape[1])


def carrying(dense: Tensor, cached: CachedKeys) -> Tensor:
    """The dense mask, for models that read it. Any that they make of it has lost `cached`."""
    with torch.inference_mode(False):
        dense = dense.clone(memory_format=torch.contiguous_format)
    dense.cached_keys = cached._replace(version=dense._version)  # type: ignore[attr-defined]
    return dense


def carried_by(attention_mask: object, k: Tensor) -> CachedKeys | None:
    cached: CachedKeys | None = getattr(attention_mask, "cached_keys", None)
    if cached is None or k.shape[0] != cached.first_slots.shape[0] or k.shape[1] != cached.keys:
        return None
    is_watched = isinstance(attention_mask, Tensor) and not torch.compiler.is_compiling()
    return None if is_watched and attention_mask._version != cached.version else cached  # type: ignore[attr-defined]
