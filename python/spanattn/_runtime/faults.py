"""Bad values on a GPU, which the host learns of later.

The library keeps a record of what its kernels find. This module keeps those of `portable`, which also serves GPUs that
the library cannot.
"""

import threading
from collections.abc import Sequence
from ctypes import c_int64

import torch

from spanattn._runtime import abi
from spanattn._runtime.library import check, library
from spanattn._runtime.modes import needs_operator
from spanattn._runtime.streams import current_stream
from spanattn._runtime.views import device_code
from spanattn.masks._geometry import Extent, Geometry
from spanattn.portable._audit import Audit
from spanattn.portable._findings import FAULT_SIZE, Finding, describe, first_fault


class _Record:
    """A stream's first fault since the host last took one. Each side writes only its own pinned tensor."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            # A fault, and then how many there have been.
            self._found = torch.zeros(FAULT_SIZE + 1, dtype=torch.int64, device="cpu", pin_memory=True)
            self._taken = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        # Every call compares the two counts, and reading them as tensors would slow a small one.
        self._found_count = c_int64.from_address(self._found.data_ptr() + FAULT_SIZE * self._found.element_size())
        self._taken_count = c_int64.from_address(self._taken.data_ptr())

    def has_fault(self) -> bool:
        return self._found_count.value != self._taken_count.value

    def keep_first(self, fault: torch.Tensor) -> None:
        found, taken = (tensor.to(fault.device, non_blocking=True) for tensor in (self._found, self._taken))
        is_new = (fault[:1] != 0) & (found[-1:] == taken)
        self._found.copy_(torch.where(is_new, torch.cat([fault, taken + 1]), found), non_blocking=True)

    def take(self) -> str | None:
        if not self.has_fault():
            return None
        *fault, self._taken_count.value = self._found.tolist()
        return describe(fault)


# By device and stream. A captured graph may write to one for as long as the process lives.
portable_records: dict[tuple[torch.device, int], _Record] = {}
_lock = threading.Lock()


def raise_earlier(device: torch.device) -> None:
    """Raises the first fault that has been recorded by now, and forgets the device's others."""
    if device.type != "cuda":
        return
    with _lock:
        messages = [record.take() for (own, _), record in portable_records.items() if own == device]
    check(library.spanattn_check_device(abi.Device(*device_code(device))))
    for message in filter(None, messages):
        raise ValueError(f"an earlier call on {device} was at fault, and what that affects is NaN: {message}")


def raise_earlier_portable(device: torch.device) -> None:
    """Comes before a call of the library, which reads only its own record."""
    for record in tuple(portable_records.values()):  # another thread may add one
        if record.has_fault():
            raise_earlier(device)


def report_mask(geometry: Geometry, extent: Extent, device: torch.device) -> None:
    """For a mask that is evaluated without a call."""
    q, k = (torch.empty(extent.batch, tokens, extent.heads, 0, device=device) for tokens in extent[1:3])
    if not needs_operator(q, k, k):
        report(Audit(q, k, geometry).findings)


def report(findings: Sequence[Finding]) -> None:
    """Records the first fault among them, or raises it on a device that has no CUDA streams to do that with."""
    report_fault(first_fault(findings))


def report_fault(fault: torch.Tensor | None) -> None:
    """The same, from `first_fault`."""
    if fault is None:
        return
    if not fault.is_cuda:
        if message := describe(fault.tolist()):
            raise ValueError(message)
        return
    key = (fault.device, current_stream(fault.device))
    with _lock:
        if key not in portable_records:
            portable_records[key] = _Record()
        portable_records[key].keep_first(fault)
