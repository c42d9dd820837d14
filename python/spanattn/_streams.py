"""Moving tensors between the host and a GPU's streams without waiting."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A captured copy reads its pinned source at every replay, and nothing says when a graph dies.
_captured_sources: list[Tensor] = []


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
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    source = tensor if tensor.requires_grad else unexpanded(tensor)
    pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True).copy_(source)
    if is_capturing(device):
        _captured_sources.append(pinned)
    return pinned.to(device, non_blocking=True).expand(tensor.shape)


class Handoff:
    """Tensors just written on the current stream, for later calls on any stream."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = tensors
        self._device = device
        self._written: tuple[int, torch.cuda.Event] | None = None
        if device.type == "cuda" and not is_capturing(device):
            stream = torch.cuda.current_stream(device)
            self._written = (stream.cuda_stream, stream.record_event())

    def receive(self) -> None:
        if self._written is not None and self._written[0] != current_stream(self._device):
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._written[1])
            for tensor in self.tensors:
                tensor.record_stream(stream)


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
