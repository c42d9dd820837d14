"""Watching, fencing and denying the memory that a call takes."""

import math
from contextlib import contextmanager
from itertools import accumulate
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

_FENCE_BYTES = 1 << 16
# Every byte of it: NaN in each floating type, and -1 in each integer.
_POISON = 0xFF


def peak_bytes(device, function):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


@contextmanager
def allocations_through(replace):
    """Passes each result, plan and workspace through `replace`, which sees it before anything is written."""

    def patch(owner, name):
        allocate = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *arguments, **keywords: replace(allocate(*arguments, **keywords)))

    with patch(torch, "empty_like"), patch(torch.Tensor, "new_empty"):
        yield


@contextmanager
def fenced_allocations():
    """Each allocation starts as poison, between two stretches of it that the body must leave alone."""
    blocks = []

    def fenced(tensor):
        blocks.append(torch.full((tensor.nbytes + 2 * _FENCE_BYTES,), _POISON, dtype=torch.uint8, device=tensor.device))
        return tensor.set_(blocks[-1].untyped_storage(), _FENCE_BYTES // tensor.itemsize, tensor.shape, tensor.stride())

    with allocations_through(fenced):
        yield
    assert len(blocks) >= 5, "out, lse and the gradients were allocated in some other way"
    fences = torch.stack([fence for block in blocks for fence in (block[:_FENCE_BYTES], block[-_FENCE_BYTES:])])
    assert (fences == _POISON).all(), "a call wrote outside its tensors"


def among_nan(tensor):
    """A copy with NaN before and after it, which a stray read would bring into the results."""
    margin = _FENCE_BYTES // tensor.itemsize
    return tensor.new_full((tensor.numel() + 2 * margin,), math.nan)[margin:-margin].view_as(tensor).copy_(tensor)
