"""A geometry as the library's struct."""

from ctypes import sizeof

from spanattn._native import abi
from spanattn._native.views import set_view
from spanattn.masks._geometry import Geometry, Part
from spanattn.masks._terms import BAND, BLOCKS, SPANS


def native_mask(geometry: Geometry) -> abi.Mask:
    """The result points into the geometry's tensors, which the caller keeps alive."""
    mask = abi.Mask(sizeof(abi.Mask), len(geometry.program))
    for field, tensor in zip(("cu_seqlens_q", "cu_seqlens_k", "q_lens", "k_lens"), geometry[:4], strict=True):
        if tensor is not None:
            set_view(mask, field, tensor)
    terms = (abi.Term * len(geometry.program))()
    for native, term in zip(terms, geometry.program, strict=True):
        native.size, native.kind = sizeof(abi.Term), term.kind
        if term.kind == BAND:
            native.lower, native.upper, native.align = term.numbers
        elif term.kind == BLOCKS:
            native.block_queries, native.block_keys, native.tokens = term.numbers
        fields = ("q_ranges", "k_ranges", "kinds") if term.kind == SPANS else ("map",)
        for field, tensor in zip(fields, term.tensors, strict=False):
            if tensor is not None:
                set_view(native, field, tensor)
    mask.terms = terms
    return mask


def native_part(part: Part) -> abi.Part:
    return abi.Part(sizeof(abi.Part), part.queries.start, part.keys.start, part.heads.start, *part.whole[1:])
