"""Where a call finds its keys in `k` and `v`."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from spanattn._runtime.integers import read_integers
from spanattn.masks import Values
from spanattn.masks._geometry import Extent
from spanattn.masks._terms import PACKED, Term


class Contiguous:
    """Key `j` is token `j`."""

    def extent(self, q: Tensor, k: Tensor, terms: Sequence[Term]) -> Extent:
        return Extent.of(q, k)


class Quantised(Contiguous):
    """The same, as `passes.quantise` wrote them into `memory`. `k` and `v` give only their shapes."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory


class Pages(NamedTuple):
    """`k` and `v` are a cache. These are int32 or int64."""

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


KeySource = Contiguous | Pages

CONTIGUOUS = Contiguous()


def read_pages(k: Tensor, page_table: Values | None, first_slots: Values | None) -> Pages:
    """Checks only what the mask's extent follows from, which is needed before the library sees the call."""
    if page_table is None and first_slots is None:
        raise ValueError("page_table and first_slots are both None; a paged call needs either")
    if k.dim() != 4:
        raise ValueError(
            f"k has shape {list(k.shape)}; "
            "with page_table or first_slots it must be [pages, page size, heads, head size]"
        )
    return Pages(
        None if page_table is None else read_integers("page_table", page_table, 2, "[sequences, columns]"),
        None if first_slots is None else read_integers("first_slots", first_slots, 1, "[sequences]"),
    )
