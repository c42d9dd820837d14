"""Where a paged call's keys lie, and what is appended to them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from spanattn.masks._geometry import Extent
from spanattn.masks._terms import PACKED, Term


class Pages(NamedTuple):
    """Integers, int32 or int64."""

    table: Tensor | None  # [sequences, columns]; without one, sequence s has page s alone
    first_slots: Tensor | None  # [sequences]

    def capacity(self, cache: Tensor) -> int:
        """A sequence's slots."""
        count, size = cache.shape[:2]
        return 0 if count == 0 else size if self.table is None else size * self.table.shape[1]

    def keys(self, cache: Tensor, is_packed: bool) -> int:
        """The length of the axis that masks and bias index."""
        rows = self.first_slots if self.table is None else self.table
        assert rows is not None
        return self.capacity(cache) * (rows.shape[0] if is_packed else 1)

    def extent(self, q: Tensor, k: Tensor, terms: Sequence[Term]) -> Extent:
        keys = self.keys(k, PACKED in [term.kind for term in terms])
        return Extent(q.shape[0] if q.dim() == 4 else 1, q.shape[-3], keys, q.shape[-2])


class NewTokens(NamedTuple):
    """What to append. Named as in `spanattn_appending`, in the order of the operator's arguments."""

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor
    cu_seqlens: Tensor | None = None
    page_table: Tensor | None = None
    first_slots: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    positions: Tensor | None = None
    q: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    interleaved: bool = False
    queries_share_position: bool = False

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Those that are given, by name."""
        return [(name, getattr(self, name)) for name in _TENSOR_FIELDS if getattr(self, name) is not None]


# Older compilers can neither slice a named tuple nor read its fields' names.
_TENSOR_FIELDS = NewTokens._fields[:-2]
