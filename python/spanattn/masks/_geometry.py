"""A mask as the back ends take it: one way of cutting the batch into sequences, and one expression."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from spanattn.masks._intersection import common_offsets, shortest
from spanattn.masks._terms import (
    DENSE,
    DOCUMENTS,
    EVERYTHING,
    LAYOUTS,
    LENIENT,
    MADE_FOR,
    OR,
    PACKED,
    PADDED,
    STRICT,
    Term,
)


class Extent(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int

    @staticmethod
    def of(q: Tensor, k: Tensor) -> "Extent":
        shape = q.shape
        return Extent(shape[0] if len(shape) == 4 else 1, shape[-3], k.shape[-3], shape[-2])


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

    Bad values on a GPU are reported later. Every back end reads them alike: offsets, lengths and the ends of ranges are
    clamped to the token axis, an offset below an earlier one is raised to it, and a span's kind is its two lowest bits.
    """

    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    q_lengths: Tensor | None = None
    k_lengths: Tensor | None = None
    program: tuple[Term, ...] = ()  # postfix; empty keeps every cell of every sequence
    part: Part | None = None  # with one, dense masks have the call's shapes and all else is the whole problem's
    starts_at_zero: bool = False  # any other first offset is a bad value
    is_validated: bool = False  # the host has checked all offsets, lengths and spans

    @staticmethod
    def of(terms: Sequence[Term], extent: Extent | None = None, is_validated: bool = False) -> "Geometry":
        """Intersects the terms' layouts, whose tensors lie on one device. A single layout costs no operation.

        Given the extent, bad values that have yet to be found outlast the intersection.
        """
        if extent is not None and extent.batch == 1:
            terms = _with_documents_packed(terms)
        program = tuple([EVERYTHING if term.kind == MADE_FOR else term for term in terms if term.kind not in LAYOUTS])
        tokens = None if extent is None or is_validated else (extent.queries, extent.keys)
        paddings = [term.tensors for term in terms if term.kind == PADDED]
        lengths = [
            shortest([t for padding in paddings if (t := padding[side]) is not None], tokens[side] if tokens else None)
            for side in (0, 1)
        ]
        packings = [[t for t in term.tensors if t is not None] for term in terms if term.kind == PACKED]
        if not packings:
            return Geometry(None, None, lengths[0], lengths[1], program, None, False, is_validated)
        from_zero = [term.numbers[0] != LENIENT for term in terms if term.kind == PACKED]
        is_alone = len(packings) == 1 and not paddings
        q_offsets, k_offsets = packings[0] if is_alone else common_offsets(packings, lengths, from_zero, tokens)
        return Geometry(q_offsets, k_offsets, None, None, program, None, any(from_zero), is_validated)

    def narrowed(self, part: Part) -> "Geometry":
        def narrow(term: Term) -> Term:
            return term._replace(tensors=tuple(part.of_cells(t) for t in term.tensors if t is not None))

        return self._replace(program=tuple(narrow(t) if t.kind == DENSE else t for t in self.program), part=part)


def _with_documents_packed(terms: Sequence[Term]) -> Sequence[Term]:
    """Tiles start at a sequence's first token, so short documents have far fewer partial ones as sequences."""
    known = [n for n, term in enumerate(terms) if term.kind == DOCUMENTS and term.tensors[1] is not None]
    if not known or any(term.kind in (OR, *LAYOUTS) for term in terms):
        return terms
    offsets = terms[known[0]].tensors[1]
    return (*terms[: known[0]], EVERYTHING, *terms[known[0] + 1 :], Term(PACKED, (STRICT, 0, 0), (offsets, offsets)))
