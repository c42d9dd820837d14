"""The terms that masks are made of, and their form as the tensors and integers that an operator can take.

This is a stored format. Exported programs hold the integers of `encode`. Pickles hold `Term`s and `Mask`s, by the paths
of their modules and the order of their arguments. No number here may change its value or its meaning. Something new
takes a new kind, or a number that has always been 0, with 0 keeping the old meaning.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

# The kinds of term. All but the layouts and MADE_FOR are those of the C ABI.
BAND = 0  # numbers (lower, upper, align): keeps lower <= j - i - shift <= upper inside each sequence
SPANS = 1  # numbers (0, 0, tokens they were made for or 0); tensors (q_ranges, k_ranges, kinds or None)
BLOCKS = 2  # numbers (block queries, block keys, tokens the map was made for or 0); tensors (keep,)
DENSE = 3  # numbers (OWNED or 0, 0, 0); tensors (mask,)
AND = 4
OR = 5
PACKED = 6  # numbers (LENIENT or STRICT, 0, 0); tensors (q offsets, k offsets)
PADDED = 7  # numbers (LENIENT, STRICT or BOTH_AXES, 0, 0); tensors (q lengths or None, k lengths or None)
INDICES = 8  # numbers (SKIPS_EXCESS or 0, 0, 0); tensors (lists,)
DOCUMENTS = 9  # tensors (ids, the same documents as offsets or None)
BITS = 10  # tensors (regions, records), as spanattn.h describes them
MADE_FOR = 11  # numbers (queries, keys, any of ONE_ROW and ONE_HEAD): hides nothing, but refuses other calls
# These cut the batch into sequences; the others form the expression.
LAYOUTS = (PACKED, PADDED)
# Of the tensors that may differ between heads, counted from their ends.
HEAD_AXES = {BLOCKS: -3, DENSE: -3, INDICES: -2, BITS: -3}

# How a layout was written.
LENIENT = 0  # offsets may start past 0, and the lengths of one axis are never ambiguous
STRICT = 1
BOTH_AXES = 2  # one tensor of lengths, for axes that must be equally long

# Tells an operator that nobody writes to a dense mask, so that the backward pass needs no copy of it.
OWNED = 1

# An entry past the last key is unused, and no bad value.
SKIPS_EXCESS = 1

# A function that reads this index was evaluated only where it is 0.
ONE_ROW = 1
ONE_HEAD = 2

# The sides of a BITS term's regions and squares, and the entries that are no record's index.
REGION = 4096
SQUARE = 128
FULL = -1
HIDDEN = -2

# A band's shift is a sequence's keys less its queries, or zero.
BOTTOM_RIGHT = 0
TOP_LEFT = 1

# Wider than any band over fewer than 2^31 tokens, and still safe to add to.
UNBOUNDED = 1 << 40


class Term(NamedTuple):
    kind: int
    numbers: tuple[int, int, int] = (0, 0, 0)
    tensors: tuple[Tensor | None, ...] = ()


EVERYTHING = Term(BAND, (-UNBOUNDED, UNBOUNDED, TOP_LEFT))


def lists_of(terms: Sequence[Term]) -> Tensor | None:
    for term in terms:
        if term[0] == INDICES:
            return term[2][0]
    return None


def unpackable(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    """Without the offsets of documents, which then never become sequences. The same tuple if it has none."""
    if not any(term[0] == DOCUMENTS and term[2][1] is not None for term in terms):
        return terms
    return tuple([Term(DOCUMENTS, tensors=(t.tensors[0], None)) if t.kind == DOCUMENTS else t for t in terms])


def map_tensors(terms: Sequence[Term], convert: Callable[[int, Tensor], Tensor]) -> tuple[Term, ...]:
    """Calls `convert(kind, tensor)`. What was one tensor stays one, by which kernels know self-attention."""
    done: list[tuple[int, Tensor, Tensor]] = []

    def once(kind: int, tensor: Tensor) -> Tensor:
        for earlier_kind, earlier, result in done:
            if earlier is tensor and earlier_kind == kind:
                return result
        done.append((kind, tensor, convert(kind, tensor)))
        return done[-1][2]

    return tuple(
        [
            Term(term.kind, term.numbers, tuple([None if t is None else once(term.kind, t) for t in term.tensors]))
            for term in terms
        ]
    )


_CODE_WIDTH = 6


def encode(terms: Sequence[Term]) -> tuple[list[int], list[Tensor]]:
    """Each term is its kind, how many tensors it can have, a bit for each that it has, and its three numbers."""
    code: list[int] = []
    tensors: list[Tensor] = []
    for term in terms:
        given = 0
        for bit, tensor in enumerate(term.tensors):
            if tensor is not None:
                given |= 1 << bit
                tensors.append(tensor)
        code += [term.kind, len(term.tensors), given, *term.numbers]
    return code, tensors


def decode(code: Sequence[int], tensors: Sequence[Tensor]) -> tuple[Term, ...]:
    remaining = iter(tensors)
    terms = []
    for start in range(0, len(code), _CODE_WIDTH):
        kind, count, given, a, b, c = code[start : start + _CODE_WIDTH]
        terms.append(Term(kind, (a, b, c), tuple(next(remaining) if given >> n & 1 else None for n in range(count))))
    return tuple(terms)
