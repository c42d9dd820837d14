"""Merging partial results, and the gradients of any back end's merge."""

from collections.abc import Sequence

import torch
from torch import Tensor


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Both results have the dtype of the `lses`."""
    weights, keyless = _weights(lses)
    out = torch.zeros_like(outs[0], dtype=weights.dtype)
    for part, weight, is_keyless in zip(outs, weights, keyless, strict=True):
        out.addcmul_(part.masked_fill(is_keyless, 0), weight)
    return out, torch.stack(list(lses)).logsumexp(0)


def merge_backward(
    dout: Tensor, dlse: Tensor, outs: Sequence[Tensor], lses: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    weights, keyless = _weights(lses)
    dout = dout.to(weights.dtype)
    dweights = torch.stack([(dout * part).sum(-1, keepdim=True) for part in outs]).masked_fill(keyless, 0)
    dlses = weights * (dweights - (weights * dweights).sum(0) + dlse[..., None])
    douts = [
        (dout * weight).masked_fill(is_keyless, 0).to(outs[0].dtype)
        for weight, is_keyless in zip(weights, keyless, strict=True)
    ]
    return douts, list(dlses.masked_fill(keyless, 0)[..., 0])


def _weights(lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each result's share of each row, and the rows in which it saw no key. Both have a last size of 1."""
    stacked = torch.stack(list(lses))[..., None]
    keyless = stacked == -torch.inf
    return stacked.masked_fill(keyless.all(0), 0).softmax(0).masked_fill(keyless, 0), keyless
