"""Moving tensors between the host and a GPU's streams without waiting."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from spanattn._runtime.views import need_memory

# What graphs read at every replay, by id. Nothing says when a graph dies.
_read_by_graphs: dict[int, Tensor] = {}


def current_stream(device: torch.device) -> int:
    """The raw handle: torch's public way builds a stream object, which costs a tenth of a small call."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def unexpanded(tensor: Tensor) -> Tensor:
    """One slice of each broadcast axis: copying this and expanding it keeps a shared map shared, and planned once."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor itself if it lies there. Compiled code moves it as torch does."""
    if torch.compiler.is_compiling() or tensor.device == device:
        return tensor.to(device)
    need_memory("a tensor to be moved", tensor)
    source = tensor if tensor.requires_grad else unexpanded(tensor)
    if not (tensor.is_cpu and device.type == "cuda"):
        moved = source.to(device)
        return tensor if moved is source else moved.expand(tensor.shape)
    pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True).copy_(source)
    if is_capturing(device):
        _read_by_graphs[id(pinned)] = pinned
    return pinned.to(device, non_blocking=True).expand(tensor.shape)


class Handoff:
    """Tensors just written on the current stream, for later calls on any stream."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = tensors
        self._device = device
        self._written: tuple[int, torch.cuda.Event] | None = None
        self.is_captured = is_capturing(device)
        if device.type == "cuda" and not self.is_captured:
            stream = torch.cuda.current_stream(device)
            self._written = (stream.cuda_stream, stream.record_event())

    def receive(self) -> None:
        if self._written is not None and self._written[0] != current_stream(self._device):
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._written[1])
            for tensor in self.tensors:
                tensor.record_stream(stream)

    def receive_in_any_mode(self) -> None:
        """A graph can wait for nothing outside it, and reads the tensors for as long as it lives."""
        if not is_capturing(self._device):
            self.receive()
        elif not self.is_captured:
            _read_by_graphs.update((id(tensor), tensor) for tensor in self.tensors)


def visit_on_device(groups: Sequence[Sequence[Tensor]], device: torch.device, visit: Callable[..., None]) -> None:
    """Calls `visit(n, *group n on the device)`. A group on the host is copied while the one before it is visited."""
    if all(tensor.device == device for group in groups for tensor in group):
        for n, group in enumerate(groups):
            visit(n, *group)
        return
    computing, copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)

    def fetch(source: Tensor) -> Tensor:
        if source.device == device:
            return source
        need_memory("a chunk", source)
        # The memory belongs to the computing stream, which may only now be done with its last contents.
        copy = torch.empty(source.shape, dtype=source.dtype, device=device)
        copying.wait_stream(computing)
        with torch.cuda.stream(copying):
            # Of a slice of tokens only each batch row is contiguous, and torch would gather it in unpinned memory.
            by_rows = source.dim() == 4 and not source.is_contiguous()
            for target, row in zip(copy, source, strict=True) if by_rows else [(copy, source)]:
                target.copy_(row, non_blocking=True)
        return copy

    arriving = [*map(fetch, groups[0])]
    for n in range(len(groups)):
        computing.wait_stream(copying)
        arrived = arriving
        arriving = [*map(fetch, groups[n + 1])] if n + 1 < len(groups) else []
        visit(n, *arrived)
