"""The caches that spanattn reads in place of a problem's plain k and v."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_E4M3 = torch.float8_e4m3fn


class Stored(NamedTuple):
    k: Tensor
    v: Tensor
    keywords: dict[str, Any]  # of `attention`


def is_latent(k: Tensor, v: Tensor) -> bool:
    return k.data_ptr() == v.data_ptr()


def in_pages(page_size: int, k: Tensor, v: Tensor) -> Stored:
    """A copy, with the pages shuffled."""
    count = -(-k.shape[1] // page_size)
    order = torch.randperm(len(k) * count, device=k.device)

    def shuffled(tensor: Tensor) -> Tensor:
        return pad(tensor, (0, 0, 0, 0, 0, -k.shape[1] % page_size)).view(-1, page_size, *tensor.shape[2:])[order]

    keys = shuffled(k)
    values = keys[..., : v.shape[-1]] if is_latent(k, v) else shuffled(v)
    return Stored(keys, values, {"page_table": order.argsort().int().view(len(k), count)})


# These two also round k and v, in place, to what the cache holds. Their scales are powers of two, so that is exact.


def in_e4m3(k: Tensor, v: Tensor) -> Stored:
    scale = torch.full((len(k), k.shape[2]), 2.0**-6, device=k.device)
    return Stored(_narrowed(k, 2.0**-6), _narrowed(v, 2.0**-6), {"k_scale": scale, "v_scale": scale})


def in_flash_mla_bytes(k: Tensor, v: Tensor) -> Stored:
    scales = torch.full((*k.shape[:3], 4), 2.0**-6, device=k.device)
    parts = (_narrowed(k[..., :512], 2.0**-6), scales, k[..., 512:].contiguous())
    keys = torch.cat([part.view(torch.uint8) for part in parts], -1).view(_E4M3)
    return Stored(keys, keys[..., : v.shape[-1]], {"cache_layout": "flash_mla"})


def _narrowed(tensor: Tensor, scale: float) -> Tensor:
    narrow = (tensor / scale).clamp_(-448, 448).to(_E4M3)
    tensor.copy_(narrow).mul_(scale)
    return narrow
