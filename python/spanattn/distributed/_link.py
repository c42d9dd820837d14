"""A second NCCL communicator for a group's ring, whose kernels fit the multiprocessors that attention leaves free."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

Message = tuple[int, Tensor]  # with the peer's rank in the group

_MOST_BLOCKS = 32  # NCCL's own limit
_links: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, Link]] = weakref.WeakKeyDictionary()


class Link:
    def __init__(self, group: dist.ProcessGroup, device: torch.device, blocks: int) -> None:
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = group._get_backend(device).options._timeout
        options.config.min_ctas, options.config.max_ctas = 1, blocks
        # By default NCCL's blocks come in clusters of four neighbours, and the free multiprocessors lie anywhere.
        options.config.cga_cluster_size = 0
        nccl = cast(Any, dist.ProcessGroupNCCL)(store_of(group, f"ring-{blocks}"), group.rank(), group.size(), options)
        # NCCL's first operation needs every rank, and a rank may have no message to send or receive.
        nccl.allreduce([torch.zeros(1, dtype=torch.float32, device=device)]).wait()
        self._nccl = nccl
        weakref.finalize(group, self._close, weakref.ref(group))

    @staticmethod
    def of(group: dist.ProcessGroup, device: torch.device, spare_processors: int) -> Link | None:
        """By all ranks. None where the group itself is to carry the messages."""
        is_nccl = device.type == "cuda" and torch.version.hip is None and "cuda:nccl" in dist.get_backend_config(group)
        if not (is_nccl and spare_processors):
            return None
        # For messages NCCL rounds its limit up to a power of two.
        blocks = min(1 << spare_processors.bit_length() - 1, _MOST_BLOCKS)
        links = _links.setdefault(group, {})
        if blocks not in links:
            links[blocks] = Link(group, device, blocks)
        return links[blocks]

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> dist.Work:
        self._nccl._start_coalescing()
        for peer, tensor in receives:
            self._nccl.recv([tensor], peer, 0)
        for peer, tensor in sends:
            self._nccl.send([tensor], peer, 0)
        work: dist.Work = self._nccl._end_coalescing()
        return work

    def _close(self, group: weakref.ref[dist.ProcessGroup]) -> None:
        """Closing waits for the other ranks, so a process that exits with its groups still open does not try."""
        if group() is None or not dist.is_initialized():
            (getattr(self._nccl, "shutdown", None) or self._nccl._shutdown)()  # the name in torch 2.6


def store_of(group: dist.ProcessGroup, purpose: str) -> Any:
    """For a communicator of our own. `dist.new_group` would have to be called by every process of the world."""
    return dist.PrefixStore(f"spanattn-{purpose}", dist.distributed_c10d._get_process_group_store(group))  # type: ignore[attr-defined]
