"""Scores as trained models have them, made by changing unit-normal q and k in place.

A kernel that guesses each row's largest score is fastest on noise, so these time its worst cases.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Scores = Callable[[Tensor, Tensor], None]  # of q and k, each [batch, tokens, heads, head size]


def spread(gain: float, q: Tensor, k: Tensor, *, one_head_in: int = 1) -> None:
    q[:, :, ::one_head_in] *= gain


def one_key_higher(key: int, height: float, q: Tensor, k: Tensor) -> None:
    _add_to_each_key(height * (torch.arange(k.shape[1]) == key), q, k)


def own_key_higher(height: float, q: Tensor, k: Tensor) -> None:
    k += q * (height * q.shape[-1] ** 0.5 / q.float().square().sum(-1, keepdim=True))


def rising(height: float, q: Tensor, k: Tensor) -> None:
    _add_to_each_key(torch.linspace(0, height, k.shape[1]), q, k)


def shifted(height: float, q: Tensor, k: Tensor) -> None:
    _add_to_each_key(torch.full(k.shape[1:2], height), q, k)


def _add_to_each_key(heights: Tensor, q: Tensor, k: Tensor) -> None:
    """The first channel is given over to the heights."""
    q[..., 0] = q.shape[-1] ** 0.5
    k[..., 0] = heights[:, None].to(k)
