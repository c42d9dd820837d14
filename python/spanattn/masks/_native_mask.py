"""A geometry as the library's struct."""

from ctypes import Array, sizeof
from functools import lru_cache

from spanattn._native import abi
from spanattn._native.views import set_view
from spanattn.masks._geometry import Geometry, Part
from spanattn.masks._terms import BAND, BLOCKS, SPANS, Term

_MASK_SIZE = sizeof(abi.Mask)
_LAYOUT_FIELDS = ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "k_lens")


def native_mask(geometry: Geometry) -> abi.Mask:
    """The result points into the geometry's tensors, which the caller keeps alive."""
    mask, program = abi.Mask(_MASK_SIZE), geometry.program
    for field, tensor in zip(_LAYOUT_FIELDS, geometry[:4], strict=True):
        if tensor is not None:
            set_view(mask, field, tensor)
    if program:
        mask.term_count = len(program)
        mask.terms = _native_terms(program) if any(term.tensors for term in program) else _native_bands(program)
    return mask


def _native_terms(program: tuple[Term, ...]) -> "Array[abi.Term]":
    terms = (abi.Term * len(program))()
    for native, term in zip(terms, program, strict=True):
        native.size, native.kind = sizeof(abi.Term), term.kind
        if term.kind == BAND:
            native.lower, native.upper, native.align = term.numbers
        elif term.kind == BLOCKS:
            native.block_queries, native.block_keys, native.tokens = term.numbers
        fields = ("q_ranges", "k_ranges", "kinds") if term.kind == SPANS else ("map",)
        for field, tensor in zip(fields, term.tensors, strict=False):
            if tensor is not None:
                set_view(native, field, tensor)
    return terms


_native_bands = lru_cache(maxsize=64)(_native_terms)


def native_part(part: Part) -> abi.Part:
    return abi.Part(sizeof(abi.Part), part.queries.start, part.keys.start, part.heads.start, *part.whole[1:])
