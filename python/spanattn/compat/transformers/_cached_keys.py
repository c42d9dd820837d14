"""A decoding step's mask as first slots and lengths, which the kernels for few queries serve."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn.masks import Mask, _lenient

# Longer steps run the kernels for many queries, which take padding as it is.
MOST_QUERIES = 32


class CachedKeys(NamedTuple):
    mask: Mask
    first_slots: Tensor


def cached_keys(valid: Tensor, band: Mask | None, end: int) -> CachedKeys | None:
    """None unless each row's valid keys lie side by side. A band's diagonal ends before key `end`.

    Waits for the device.
    """
    seen = valid if band is None else valid[:, :end]
    lengths = seen.sum(1)
    first = seen.int().argmax(1) if band is None else end - lengths
    key = torch.arange(seen.shape[1], device=seen.device) - first[:, None]
    if not torch.equal(seen, (key >= 0) & (key < lengths[:, None])):
        return None
    mask = _lenient.padded(k_lens=lengths)
    return CachedKeys((mask if band is None else mask & band).frozen(), first)
