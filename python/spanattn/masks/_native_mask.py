"""A geometry as the library's struct."""

from array import array
from collections.abc import Sequence
from ctypes import Array, sizeof, string_at
from functools import lru_cache
from typing import NamedTuple

import torch

from spanattn._runtime import abi
from spanattn._runtime.views import SURELY_MEMORY, has_memory, set_view
from spanattn.masks._geometry import Geometry, Part
from spanattn.masks._terms import BAND, BITS, BLOCKS, DENSE, DOCUMENTS, INDICES, LAYOUTS, PACKED, PADDED, SPANS, Term

INDEX_DTYPES = (torch.int32, torch.int64)

_MASK_SIZE = sizeof(abi.Mask)
_TERM_SIZE = sizeof(abi.Term)
_WORD = 8
_TERMS_WORD = abi.Mask.terms.offset // _WORD
_FIELDS = {
    PACKED: ("cu_seqlens_q", "cu_seqlens_k"),
    PADDED: ("q_lens", "k_lens"),
    SPANS: ("q_ranges", "k_ranges", "kinds"),
    BLOCKS: ("map",),
    DENSE: ("map",),
    INDICES: ("map",),
    DOCUMENTS: ("map", ""),  # the library does not read the offsets
    BITS: ("map", "records"),
}
_KEPT_FORMS = 1024


class _Form(NamedTuple):
    """The mask's struct followed by those of its terms, and which of these words point to its tensors."""

    words: "array[int]"
    pointers: Sequence[int]


# By all but the tensors' addresses; None where the library cannot read them as they lie.
_forms: dict[tuple[object, ...], _Form | None] = {}


def native_as_it_lies(terms: Sequence[Term], device: torch.device) -> "array[int] | None":
    """The struct of terms with nothing to move, convert, intersect or check on the host; otherwise None.

    Most of a small call's time would go into filling in the struct, so a copy of an earlier one gets new pointers.
    """
    key: list[object] = [device]
    pointers, last = [], None
    for kind, numbers, tensors in terms:
        key += kind, numbers
        for tensor in tensors:
            if tensor is None:
                key.append(None)
                continue
            if tensor is not last:
                last, address = tensor, tensor.data_ptr()
                if tensor.is_neg() or (address < SURELY_MEMORY and not has_memory(tensor)):
                    return None
                layout = (tensor.dtype, tensor.device, tensor.shape, tensor.stride())
            key.append(layout)
            pointers.append(address)
    try:
        form = _forms[tuple(key)]
    except KeyError:
        if len(_forms) >= _KEPT_FORMS:
            _forms.clear()
        form = _forms[tuple(key)] = _form_of(terms) if _lie_ready(terms, device) else None
    if form is None:
        return None
    words = form[0][:]
    words[_TERMS_WORD] = words.buffer_info()[0] + _MASK_SIZE
    for n, word in enumerate(form[1]):
        words[word] = pointers[n]
    return words


def _lie_ready(terms: Sequence[Term], device: torch.device) -> bool:
    for kind, _, tensors in terms:
        if kind == DOCUMENTS and tensors[1] is not None:
            return False
        for tensor in tensors:
            if tensor is None:
                continue
            is_readable = kind == DENSE or tensor.dtype in ((torch.bool,) if kind == BLOCKS else INDEX_DTYPES)
            if not is_readable or tensor.device != device:
                return False
    return device.type != "cpu" and sum(term.kind in LAYOUTS for term in terms) <= 1


def _form_of(terms: Sequence[Term]) -> _Form:
    mask, pointers, term_start = native_mask(Geometry.of(terms)), [], _MASK_SIZE
    for kind, _, tensors in terms:
        struct, start = (abi.Mask, 0) if kind in LAYOUTS else (abi.Term, term_start)
        for field, tensor in zip(_FIELDS.get(kind, ()), tensors, strict=True):
            if tensor is not None:
                pointers.append((start + getattr(struct, field).offset) // _WORD)
        term_start += 0 if kind in LAYOUTS else _TERM_SIZE
    return _Form(array("Q", bytes(mask) + string_at(mask.terms, mask.term_count * _TERM_SIZE)), pointers)


def native_mask(geometry: Geometry) -> abi.Mask:
    """The result points into the geometry's tensors, which the caller keeps alive."""
    mask, program = abi.Mask(_MASK_SIZE), geometry.program
    mask.starts_at_zero, mask.is_validated = geometry.starts_at_zero, geometry.is_validated
    for field, tensor in zip(_FIELDS[PACKED] + _FIELDS[PADDED], geometry[:4], strict=True):
        if tensor is not None:
            set_view(mask, field, tensor)
    if program:
        mask.term_count = len(program)
        mask.terms = _native_terms(program) if any(term.tensors for term in program) else _native_bands(program)
    return mask


def _native_terms(program: tuple[Term, ...]) -> "Array[abi.Term]":
    terms = (abi.Term * len(program))()
    for native, term in zip(terms, program, strict=True):
        native.size, native.kind = _TERM_SIZE, term.kind
        if term.kind == BAND:
            native.lower, native.upper, native.align = term.numbers
        elif term.kind in (BLOCKS, SPANS):
            native.block_queries, native.block_keys, native.tokens = term.numbers
        elif term.kind == INDICES:
            native.skips_excess = term.numbers[0]
        for field, tensor in zip(_FIELDS.get(term.kind, ()), term.tensors, strict=True):
            if tensor is not None and field:
                set_view(native, field, tensor)
    return terms


_native_bands = lru_cache(maxsize=64)(_native_terms)


def native_part(part: Part) -> abi.Part:
    return abi.Part(sizeof(abi.Part), part.queries.start, part.keys.start, part.heads.start, *part.whole[1:])
