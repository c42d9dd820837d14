"""Asking for the bad values that a GPU has met."""

import torch

from spanattn._runtime.faults import raise_earlier


def check(device: torch.device | str | int | None = None) -> None:
    """Waits for the GPU, and raises `ValueError` if a call has met a bad length, offset, span, page or position there.

    A fault is raised once: here, or by the first call on its device that starts after the faulty one has run.

    Args:
        device: The one to wait for. By default, every GPU that this process uses.
    """
    if device is None:
        # Waiting for any other would make a context on it.
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        indices = [n for n in devices if torch._C._cuda_hasPrimaryContext(n)]  # type: ignore[attr-defined]
    elif (device := torch.device(device)).type == "cuda":
        indices = [torch.cuda.current_device() if device.index is None else device.index]
    else:
        indices = []
    for index in indices:
        torch.cuda.synchronize(index)
        raise_earlier(torch.device("cuda", index))
