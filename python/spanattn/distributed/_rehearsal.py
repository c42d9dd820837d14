"""One rank's kernels on one device, without the other ranks: for measuring a layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn._runtime.options import DEFAULT_OPTIONS
from spanattn._runtime.parts import place_whole
from spanattn._runtime.results import Results
from spanattn.distributed._context import SPARE_PROCESSORS
from spanattn.distributed._functions import select
from spanattn.distributed._layout import Layout, heads_of
from spanattn.distributed._ring import Ring
from spanattn.distributed._schedule import Schedule, Step
from spanattn.distributed._traffic import Pair, Traffic
from spanattn.masks._geometry import Extent


class Rehearsal:
    """Takes the rank's share of the whole `[batch, tokens, heads, size]` tensors."""

    def __init__(
        self, layout: Layout, rank: int, q: Tensor, k: Tensor, v: Tensor, spare_processors: int = SPARE_PROCESSORS
    ) -> None:
        shard, member = divmod(rank, layout.team_size)
        self.schedule, whole = Schedule(layout.routes, shard), Extent.of(q, k)
        self.heads = heads_of(member, layout.team_size, whole.heads, k.shape[2])
        placement = place_whole(layout.routes.work.mask, whole, q, k, v, DEFAULT_OPTIONS)
        shares = ((q, self.heads.queries), (k, self.heads.keys), (v, self.heads.keys))
        own = [tensor.detach().transpose(0, 1)[:, :, heads.start : heads.stop] for tensor, heads in shares]
        self.inputs = [_copy_of(tensor, self.schedule.tokens) for tensor in own]
        traffic, group_size = _Delivered(self.schedule, own[1:]), whole.heads // k.shape[2]
        self.ring = Ring(
            self.schedule, traffic, placement, whole, self.heads, group_size, DEFAULT_OPTIONS, spare_processors
        )

    def forward(self, for_gradients: bool = False) -> Results:
        q, k, v = self.inputs
        return self.ring.forward(q, k, v, for_gradients)

    def backward(self, dout: Tensor, results: Results) -> list[Tensor]:
        q, k, v = self.inputs
        return self.ring.backward(q, k, v, results, dout)


class _Delivered(Traffic):
    """Each step's keys are there already, and nothing is sent. What a rank copies for itself still runs."""

    def __init__(self, schedule: Schedule, whole: Pair) -> None:
        super().__init__(schedule, lambda sends, receives: lambda: None)
        self._buffers = {id(step): [_copy_of(t, step.keys) for t in whole] for step in schedule.steps[1:]}

    def _new_buffers(self, step: Step, own: Pair) -> Pair:
        return self._buffers[id(step)]


def _copy_of(whole: Tensor, tokens: Sequence[range]) -> Tensor:
    return select(whole, [range(len(whole))], tokens).clone(memory_format=torch.contiguous_format)
