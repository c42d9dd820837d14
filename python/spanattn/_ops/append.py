"""An append's way to the runtime, and its operator."""

from typing import Any

import torch
from torch import Tensor

from spanattn._runtime.append import append, new_results
from spanattn._runtime.modes import needs_operator
from spanattn._runtime.new_tokens import NewTokens


def append_tokens(tokens: NewTokens) -> tuple[Tensor, Tensor | None]:
    if not needs_operator(tokens.k_cache, tokens.k, tokens.v):
        return append(tokens)
    new_lengths, rotated = torch.ops.spanattn.append(*tokens)
    return new_lengths, None if tokens.q is None else rotated


def _append(*arguments: Any) -> tuple[Tensor, Tensor]:
    lengths, rotated = append(NewTokens(*arguments))
    return lengths, lengths.new_empty(0) if rotated is None else rotated


def _append_fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    lengths, rotated = new_results(NewTokens(*arguments))
    return lengths, lengths.new_empty(0) if rotated is None else rotated


_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define(
    "append(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor lengths, Tensor? cu_seqlens, "
    "Tensor? page_table, Tensor? first_slots, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? positions, Tensor? q, "
    "Tensor? cu_seqlens_q, bool interleaved, bool queries_share_position, Tensor? k_scale=None, "
    "Tensor? v_scale=None) -> (Tensor, Tensor)"
)
_registry.impl("append", _append, "CompositeExplicitAutograd")
# See negation.py. The runtime resolves what it reads, and refuses a negated cache.
_registry.impl("append", torch.library.fallthrough_kernel, "Negative")
torch.library.register_fake("spanattn::append", _append_fake, lib=_registry)
