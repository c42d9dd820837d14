"""The ways in which several libraries describe a mask, as masks."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from spanattn import masks
from spanattn._api.arguments import on_device_of
from spanattn._runtime.records import replaced
from spanattn.masks import Mask, Values, _integer, _integers, _lenient

Result = TypeVar("Result")

NO_WINDOW = (-1, -1)


def reused(build: Callable[..., Result]) -> Callable[..., Result]:
    """Keeps the masks that `build` makes, and so their plans. Compiled code traces `build` itself.

    Pass only Python's own numbers: a tensor would be remembered by its identity, whatever is later written to it.
    """
    cached = lru_cache(maxsize=64)(build)
    return lambda *numbers: build(*numbers) if torch.compiler.is_compiling() else cached(*numbers)


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    return second if first is None else first if second is None else first & second


@reused
def band(left: int | None, right: int | None) -> Mask | None:
    return None if left is None and right is None else masks.window(left, right)


def flash_band(causal: bool, window_size: Sequence[int] = NO_WINDOW) -> Mask | None:
    """FlashAttention's flags: aligned to the bottom right, with -1 for unbounded."""
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right)") from None
    left, right = _integer("window_size[0]", left), _integer("window_size[1]", right)
    if left < -1 or right < -1:
        raise ValueError(f"window_size is {(left, right)}; each bound must be at least 0, or -1 for none")
    return band(None if left == -1 else left, 0 if causal else None if right == -1 else right)


def flash_packing(
    cu_seqlens_q: Values, cu_seqlens_k: Values | None, causal: bool, window_size: Sequence[int] = NO_WINDOW
) -> Mask:
    packing, inside = _lenient.packed(cu_seqlens_q, cu_seqlens_k), flash_band(causal, window_size)
    return packing if inside is None else packing & inside


def integers_beside(q: Tensor, name: str, values: Values) -> Tensor:
    """Integers on q's device, with no wait."""
    return on_device_of(q, _integers(name, values))


def flagged(offsets: Tensor, is_bad: Tensor, complaint: str) -> Tensor:
    """Raises where that needs no wait. Elsewhere a bad sequence's offset becomes -1, which the library reports."""
    if is_bad.is_cpu and not torch.compiler.is_compiling() and is_bad.any():
        raise ValueError(f"in sequence {int(is_bad.nonzero()[0])}, {complaint}")
    return offsets.masked_fill(is_bad, -1)


class Segments(NamedTuple):
    """Sequence `s` owns the tokens from `offsets[s]` to `offsets[s + 1]`, and uses `begin[s]` to `end[s]`."""

    offsets: Tensor
    begin: Tensor
    end: Tensor

    @staticmethod
    def of(q: Tensor, name: str, cu_seqlens: Values) -> "Segments":
        offsets = integers_beside(q, name, cu_seqlens).long()
        if offsets.dim() != 1 or len(offsets) == 0:
            raise ValueError(f"{name} has shape {list(offsets.shape)}; it must be [sequences + 1]")
        return Segments(offsets, offsets[:-1], offsets[1:])

    def ending_at(self, name: str, lengths: Values | None) -> "Segments":
        if lengths is None:
            return self
        end = self._position(name, lengths)
        is_bad = (end < self.begin) | (end > self.end)
        return replaced(self, end=flagged(end, is_bad, f"{name} is negative or more than the tokens that it has"))

    def beginning_at(self, name: str, skipped: Values | None) -> "Segments":
        """Skipping more tokens than are used leaves none."""
        if skipped is None:
            return self
        begin = self._position(name, skipped)
        return replaced(self, begin=flagged(begin.minimum(self.end), begin < self.begin, f"{name} is negative"))

    def _position(self, name: str, counts: Values) -> Tensor:
        tensor = integers_beside(self.offsets, name, counts)
        if tensor.shape != self.begin.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{len(self.begin)}], one a sequence")
        return self.offsets[:-1] + tensor


# A used sequence is followed by one of unused queries with no keys, and by one of unused keys with no queries.
SEQUENCES_A_SEGMENT = 3


def gapped(queries: Segments, keys: Segments) -> Mask:
    """The used tokens as packed sequences. Queries must begin where their segments do."""
    if len(queries.begin) != len(keys.begin):
        raise ValueError(f"cu_seqlens_q has {len(queries.begin)} sequences but the keys have {len(keys.begin)}")
    q_offsets = torch.stack([queries.begin, queries.end, queries.offsets[1:]], 1)
    k_offsets = torch.stack([keys.begin, keys.end, keys.end], 1)
    return _lenient.packed(
        torch.cat([q_offsets.flatten(), queries.offsets[-1:]]), torch.cat([k_offsets.flatten(), keys.offsets[-1:]])
    )


def chunks(queries: Segments, keys: Segments, key_tokens: int, size: int) -> Mask:
    """A span for each `size` keys of each sequence. Their number is bounded by the shapes; the spare ones are empty."""
    size = _integer("attention_chunk", size)
    if size < 0:
        raise ValueError(f"attention_chunk is {size}; it must be positive, or 0 for none")
    counts = (keys.end - keys.begin + size - 1) // size
    totals = counts.cumsum(0)
    chunk = torch.arange(min(key_tokens, key_tokens // size + len(counts)) if len(counts) else 0, device=counts.device)
    sequence = torch.searchsorted(totals, chunk, right=True).clamp(max=len(counts) - 1)
    index = chunk - (totals - counts)[sequence]
    q_begin, q_end = queries.begin[sequence, None], queries.end[sequence, None]
    k_begin, k_end = keys.begin[sequence, None], keys.end[sequence, None]
    k_ranges = (k_begin + torch.stack([index, index + 1], 1) * size).minimum(k_end)
    return masks.spans((k_ranges - k_end + q_end).maximum(q_begin), k_ranges)
