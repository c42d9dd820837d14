"""A mask as the back ends take it: one way of cutting the batch into sequences, and one expression."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from spanattn.masks._terms import DENSE, LAYOUTS, PACKED, PADDED, Term


class Extent(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int

    @staticmethod
    def of(q: Tensor, k: Tensor) -> "Extent":
        return Extent(q.shape[0] if q.dim() == 4 else 1, q.shape[-3], k.shape[-3], q.shape[-2])


class Part(NamedTuple):
    """Where a call's queries, keys and query heads lie in a larger problem."""

    whole: Extent
    queries: range
    keys: range
    heads: range

    @staticmethod
    def all_of(extent: Extent) -> "Part":
        return Part(extent, range(extent.queries), range(extent.keys), range(extent.heads))

    def of_cells(self, tensor: Tensor) -> Tensor:
        """The part's view of a tensor that broadcasts to the whole problem's `[B, H, Sq, Sk]`."""
        for axis, indices in ((-3, self.heads), (-2, self.queries), (-1, self.keys)):
            if tensor.dim() >= -axis and tensor.shape[axis] != 1:
                tensor = tensor.narrow(axis, indices.start, len(indices))
        return tensor


class Geometry(NamedTuple):
    """Offsets come as a pair and never with lengths. Integer tensors are int32 or int64.

    Values on a GPU are not validated. Every back end reads them alike: offsets, lengths and the ends of ranges are
    clamped to the token axis, an offset below an earlier one is raised to it, and a span's kind is its two lowest bits.
    """

    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    q_lengths: Tensor | None = None
    k_lengths: Tensor | None = None
    program: tuple[Term, ...] = ()  # postfix; empty keeps every cell of every sequence
    part: Part | None = None  # with one, dense masks have the call's shapes and all else is the whole problem's

    @staticmethod
    def of(terms: Sequence[Term]) -> "Geometry":
        """Intersects the terms' layouts, whose tensors lie on one device. A single layout costs no operation."""
        program = tuple([term for term in terms if term.kind not in LAYOUTS])
        if len(terms) == len(program) + 1:  # a decoding step makes one of these for each call
            for kind, _, bounds in terms:
                if kind == PACKED:
                    return Geometry(bounds[0], bounds[1], None, None, program)
                if kind == PADDED:
                    return Geometry(None, None, bounds[0], bounds[1], program)
        paddings = [term.tensors for term in terms if term.kind == PADDED]
        q_lengths, k_lengths = (_shortest([padding[side] for padding in paddings]) for side in (0, 1))
        packings = [[t for t in term.tensors if t is not None] for term in terms if term.kind == PACKED]
        if not packings:
            return Geometry(None, None, q_lengths, k_lengths, program)
        q_offsets, k_offsets = reduce(_common_sequences, packings)
        return Geometry(_shortest([q_offsets, q_lengths]), _shortest([k_offsets, k_lengths]), None, None, program)

    def narrowed(self, part: Part) -> "Geometry":
        def narrow(term: Term) -> Term:
            return term._replace(tensors=tuple(part.of_cells(t) for t in term.tensors if t is not None))

        return self._replace(program=tuple(narrow(t) if t.kind == DENSE else t for t in self.program), part=part)


def _shortest(lengths: Sequence[Tensor | None]) -> Tensor | None:
    given = [tensor for tensor in lengths if tensor is not None]
    return reduce(torch.minimum, given) if given else None


def _common_sequences(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    """The offsets of the sequences that two packings share: each is one's sequence cut by the other's."""
    (q_a, k_a), (q_b, k_b) = ([offsets.long().contiguous() for offsets in packing] for packing in (first, second))
    cuts = torch.cat([q_a, q_b]).clamp(q_a[0].maximum(q_b[0]), q_a[-1].minimum(q_b[-1])).sort().values
    a, b = (torch.searchsorted(q[1:], cuts[:-1], right=True).clamp(max=len(q) - 1) for q in (q_a, q_b))
    k_begin = k_a[a].maximum(k_b[b])
    k_end = k_a[(a + 1).clamp(max=len(k_a) - 1)].minimum(k_b[(b + 1).clamp(max=len(k_b) - 1)])
    # Only the last of several equal cuts has queries; the others must not take its keys.
    k_end = torch.where(cuts[1:] > cuts[:-1], k_end.maximum(k_begin), k_begin)
    # Keys that no query shares fall into the sequences without queries that this puts between the others.
    return [torch.stack(pair, 1).flatten() for pair in ((cuts[:-1], cuts[1:]), (k_begin, k_end))]
