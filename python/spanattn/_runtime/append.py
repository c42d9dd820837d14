"""Appending to a cache in the library, or else in `portable`."""

from ctypes import sizeof

import torch
from torch import Tensor

from spanattn import portable
from spanattn._runtime import abi, faults
from spanattn._runtime.library import check, library
from spanattn._runtime.new_tokens import NewTokens
from spanattn._runtime.streams import current_stream, to_device
from spanattn._runtime.views import set_view
from spanattn.portable._append import findings_of

_SIZE = sizeof(abi.Appending)
_TABLES = ("rotary_cos", "rotary_sin")
_MOVED = ("lengths", "cu_seqlens", "page_table", "first_slots", "cu_seqlens_q", "positions", *_TABLES)


def append(tokens: NewTokens) -> tuple[Tensor, Tensor | None]:
    """The new lengths, and the turned queries."""
    device = tokens.k_cache.device
    new_lengths, rotated = new_results(tokens)
    call = abi.Appending(_SIZE, interleaved=tokens.interleaved, queries_share_position=tokens.queries_share_position)
    # What lies on the host is checked there, and used on the device.
    placed = {}
    for name, tensor in tokens.tensors():
        if tensor.is_cpu and name in _MOVED and device.type != "cpu":
            placed[name] = to_device(tensor, device)
            tensor = placed[name] if name in _TABLES else tensor
        set_view(call, name, tensor)
    set_view(call, "new_lengths", new_lengths)
    if rotated is not None:
        set_view(call, "rotated_q", rotated)
    if placed:
        check(library.spanattn_check_append(call))
    for name, tensor in placed.items():
        set_view(call, name, tensor)

    if tokens.k_cache.is_cuda:
        call.stream = current_stream(device)
        faults.raise_earlier_portable(device)
    else:
        call.threads = torch.get_num_threads()
    if (status := library.spanattn_append(call)) == abi.UNSUPPORTED:
        tokens = tokens._replace(**placed)  # type: ignore[arg-type]
        with torch.no_grad():
            if device.type != "cpu":
                faults.report(findings_of(tokens))
            portable.append(tokens, new_lengths, rotated)
    else:
        check(status)
        torch.autograd.graph.increment_version(tokens[:2])
    return new_lengths, rotated


def new_results(tokens: NewTokens) -> tuple[Tensor, Tensor | None]:
    lengths = torch.empty_like(tokens.lengths, device=tokens.k_cache.device, memory_format=torch.contiguous_format)
    return lengths, None if tokens.q is None else torch.empty_like(tokens.q, memory_format=torch.contiguous_format)
