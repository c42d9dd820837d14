"""Keeps the latest float64 references. Tests are seeded, so each back end and level asks for the same ones."""

import copy
import hashlib

import torch

MOST_BYTES = 512 << 20

_kept = {}
_kept_bytes = 0


def get(inputs, compute):
    """A copy of `compute()`, a tuple of tensors or None that depends only on the values in the list `inputs`."""
    global _kept_bytes
    if any(isinstance(value, torch.Tensor) and not value.is_cpu for value in inputs):
        return compute()  # which is faster than reading them
    key = tuple(map(_fingerprint, inputs))
    if key not in _kept:
        while _kept_bytes > MOST_BYTES:
            _kept_bytes -= _bytes_of(_kept.pop(next(iter(_kept))))
        _kept[key] = compute()
        _kept_bytes += _bytes_of(_kept[key])
    return copy.deepcopy(_kept[key])


def _fingerprint(value):
    if not isinstance(value, torch.Tensor):
        return value
    dense = torch.empty(value.numel(), dtype=value.dtype)
    dense.view(value.shape).copy_(value.detach())
    return value.dtype, value.shape, hashlib.sha1(dense.view(torch.uint8).numpy()).digest()


def _bytes_of(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
