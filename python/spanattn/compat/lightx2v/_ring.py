"""The pieces of LightX2V's ring attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from spanattn import attention, merge
from spanattn._api.arguments import PerHead
from spanattn._runtime.options import lse_dtype
from spanattn.compat._masks import NO_WINDOW, flash_band
from spanattn.distributed._weak_group import WeakGroup, read_group


def ring_attn_sub(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    return_softmax: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attention to one shard of keys: `out [B, S, H, Dv]` and `lse [B, H, S]`, which is all that upstream returns."""
    mask = flash_band(causal, window_size)
    out, lse = attention(
        q,
        k,
        v,
        mask,
        scale=softmax_scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        dropout_p=dropout_p,
        return_lse=True,
    )
    return out, lse.mT.contiguous()


def update_out_and_lse(
    out: Tensor | None, lse: Tensor | None, block_out: Tensor, block_lse: Tensor, slice_: Any = None
) -> tuple[Tensor, Tensor]:
    """Merges a shard's results into float32 `out [B, S, H, Dv]` and `lse [B, S, H, 1]`, which begin as `None`.

    A row whose `lse` is infinite, of either sign, has seen no key. `slice_` updates that index in place.
    """
    if block_lse.dim() < 2 or block_lse.mT.shape != block_out.shape[:-1]:
        raise ValueError(
            f"block_lse has shape {list(block_lse.shape)} and block_out {list(block_out.shape)}; "
            "they must be [B, H, S] and [B, S, H, Dv]"
        )
    block_lse = block_lse.mT[..., None].float().nan_to_num(math.nan, -math.inf, -math.inf)
    if out is None or lse is None:
        if slice_ is not None:
            raise RuntimeError("slice_ is given, but there is no out and lse to update yet")
        return block_out.to(torch.float32, copy=True), block_lse
    if slice_ is None:
        return _merge(out, lse, block_out, block_lse)
    out[slice_], lse[slice_] = _merge(out[slice_], lse[slice_], block_out, block_lse)
    return out, lse


def _merge(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> tuple[Tensor, Tensor]:
    outs = [out, block_out.to(out.dtype)]
    lses = [lse.nan_to_num(math.nan, -math.inf, -math.inf), block_lse]
    merged, merged_lse = merge(outs, [each[..., 0].to(lse_dtype(out.dtype)) for each in lses])
    return merged, merged_lse[..., None]


class RingComm:
    """Passes tensors to the next rank of a group while receiving from the previous one."""

    @_disable_dynamo
    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        self._group = WeakGroup(read_group(process_group))
        self.rank, self.world_size = dist.get_rank(process_group), dist.get_world_size(process_group)
        members = dist.get_process_group_ranks(self._group())
        self.send_rank, self.recv_rank = members[(self.rank + 1) % self.world_size], members[self.rank - 1]
        self._queued: list[dist.P2POp] = []
        self._running: list[dist.Work] | None = None

    def send_recv(self, to_send: Tensor, recv_tensor: Tensor | None = None) -> Tensor:
        """Queues an exchange, and returns the tensor that holds what was received once `wait` returns."""
        to_send = to_send.contiguous()
        received = torch.empty_like(to_send) if recv_tensor is None else recv_tensor
        if self.world_size == 1:
            return received.copy_(to_send)
        self._queued.append(dist.P2POp(dist.isend, to_send, self.send_rank, self._group()))
        self._queued.append(dist.P2POp(dist.irecv, received, self.recv_rank, self._group()))
        return received

    enqueue_send_recv = send_recv

    def commit(self) -> None:
        if self._running is not None:
            raise RuntimeError("commit was called again before wait")
        self._running = dist.batch_isend_irecv(self._queued) if self._queued else []

    def wait(self) -> None:
        if self._running is None:
            raise RuntimeError("wait was called before commit")
        for work in self._running:
            work.wait()
        self._queued, self._running = [], None
