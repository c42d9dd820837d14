"""Ranks compare their arguments before any of them starts a transfer that the others would not match."""

from __future__ import annotations

import atexit
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from spanattn.distributed._link import store_of

_DIGEST_BYTES, _CLAIMS_BYTES = 16, 8192
_LONGEST_VALUE = 256
_channels: WeakKeyDictionary[dist.ProcessGroup, Any] = WeakKeyDictionary()
# Ends their threads while Python still runs, even if the program keeps its groups.
atexit.register(_channels.clear)


@contextmanager
def agreement(group: dist.ProcessGroup, action: str) -> Iterator[dict[str, object]]:
    """The body checks its arguments and records what must be equal on all ranks. If one rank raises, all do."""
    claims: dict[str, object] = {"the call": action}
    try:
        yield claims
    except Exception as error:
        _differing(group, {"error": f"{type(error).__name__}: {error}"})
        raise
    others = _differing(group, claims)
    for rank, theirs in enumerate(others):
        if "error" in theirs:
            raise ValueError(f"ranks disagree in {action}: rank {rank} refused its arguments with {theirs['error']}")
    for name, first in others[0].items() if others else ():
        for rank, theirs in enumerate(others):
            if theirs[name] != first:
                raise ValueError(
                    f"ranks disagree on {name} in {action}: rank 0 has {first}, rank {rank} has {theirs[name]}"
                )


def _differing(group: dist.ProcessGroup, claims: dict[str, object]) -> list[dict[str, str]]:
    """Each rank's claims, or nothing if they are all the same."""
    text = json.dumps({name: _shortened(str(value)) for name, value in claims.items()}).encode()
    if len(set(_gather(group, hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()))) == 1:
        return []
    return [json.loads(theirs) for theirs in _gather(group, text.ljust(_CLAIMS_BYTES))]


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[:_LONGEST_VALUE]}... ({hashlib.blake2b(text.encode(), digest_size=8).hexdigest()})"


def _gather(group: dist.ProcessGroup, data: bytes) -> list[bytes]:
    """Over gloo whatever the group's back end, so that the host never waits for a GPU."""
    if group not in _channels:
        timeout = group._get_backend(group._device_types[0]).options._timeout
        _channels[group] = dist.ProcessGroupGloo(store_of(group, "claims"), group.rank(), group.size(), timeout)
    channel = _channels[group]  # so that the exit does not wait for a call on another thread
    gathered = torch.empty(group.size(), len(data), dtype=torch.uint8, device="cpu")
    try:
        channel.allgather([list(gathered)], [torch.frombuffer(bytearray(data), dtype=torch.uint8)]).wait()
    except RuntimeError as error:
        raise RuntimeError(f"another rank has died, or has not made this call within the timeout: {error}") from error
    return [bytes(row) for row in gathered.tolist()]
