"""Keys and their gradients on their way between the shards of a ring. Tensors here have their tokens first."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from spanattn.distributed._link import Link, Message
from spanattn.distributed._ranges import count, place_in
from spanattn.distributed._schedule import Schedule, Step

Pair = Sequence[Tensor]  # of keys and values, or of their gradients


def post(
    group: dist.ProcessGroup, sends: Sequence[Message], receives: Sequence[Message], link: Link | None = None
) -> Callable[[], None]:
    """Starts the transfers, and returns what waits for them. Messages between two ranks keep their order."""
    sends, receives = ([message for message in side if message[1].numel()] for side in (sends, receives))
    messages = [*receives, *sends]
    if not messages:
        return lambda: None
    # gloo sends only host memory.
    is_staged = messages[0][1].is_cuda and "cuda:gloo" in dist.get_backend_config(group)
    landings = [(peer, torch.empty_like(tensor, device="cpu") if is_staged else tensor) for peer, tensor in receives]
    parcels = [(peer, (tensor.cpu() if is_staged else tensor).contiguous()) for peer, tensor in sends]
    if link is None:
        operations = [
            dist.P2POp(operation, tensor, dist.get_global_rank(group, peer), group)
            for operation, side in ((dist.irecv, landings), (dist.isend, parcels))
            for peer, tensor in side
        ]
        running = dist.batch_isend_irecv(operations)
    else:
        running = [link.start(parcels, landings)]

    def wait() -> None:
        for work in running:
            work.wait()
        parcels.clear()  # held until now, so that no parcel's memory is reused on its way
        for (_, tensor), (_, landing) in zip(receives, landings, strict=True):
            if is_staged:
                tensor.copy_(landing)

    return wait


class Traffic:
    """All ranks must start their exchanges in one order. Each method returns what finishes its exchange."""

    def __init__(self, schedule: Schedule, post: Callable[[Sequence[Message], Sequence[Message]], Callable[[], None]]):
        """`post` takes the peers as shards."""
        self._own, self._index, self.post = schedule.tokens, schedule.index, post

    def fetch(self, step: Step, own: Pair) -> Callable[[], Pair]:
        buffers = self._new_buffers(step, own)
        sends: list[Message] = []
        receives: list[Message] = []
        for tensor, buffer in zip(own, buffers, strict=True):
            for source, _, keys in step.incoming:
                if source == self._index:
                    buffer[place_in(step.keys, keys)].copy_(tensor[place_in(self._own, keys)])
                else:
                    receives.append((source, buffer[place_in(step.keys, keys)]))
            sends += [(to, tensor[place_in(self._own, keys)]) for _, to, keys in step.outgoing if to != self._index]
        wait = self.post(sends, receives)

        def finish() -> Pair:
            wait()
            return buffers

        return finish

    def give_back(self, step: Step, gradients: Pair, sums: Pair) -> Callable[[], None]:
        """Adds the gradients of a step's keys to their owners' `sums`."""
        sends: list[Message] = []
        receives: list[Message] = []
        additions = []
        for gradient, total in zip(gradients, sums, strict=True):
            sends += [(to, gradient[place_in(step.keys, keys)]) for to, _, keys in step.incoming if to != self._index]
            for _, reader, keys in step.outgoing:
                rows = total[place_in(self._own, keys)]
                if reader == self._index:
                    rows.add_(gradient[place_in(step.keys, keys)])
                else:
                    receives.append((reader, rows.new_empty(rows.shape)))
                    additions.append((rows, receives[-1][1]))
        wait = self.post(sends, receives)

        def finish() -> None:
            wait()
            for rows, addend in additions:
                rows.add_(addend)

        return finish

    def _new_buffers(self, step: Step, own: Pair) -> Pair:
        return [tensor.new_empty((count(step.keys), *tensor.shape[1:])) for tensor in own]
