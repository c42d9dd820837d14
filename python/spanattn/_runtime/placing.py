"""Putting a call's mask and pages on q's device, with every value checked that the host can know."""

from collections.abc import Sequence
from ctypes import addressof

from torch import Tensor

from spanattn._runtime import native_calls
from spanattn._runtime.calls import Call, PlacedCall
from spanattn._runtime.key_sources import CONTIGUOUS, Contiguous, KeySource, Pages
from spanattn._runtime.library import check, library
from spanattn._runtime.options import DEFAULT_OPTIONS, Options
from spanattn._runtime.streams import to_device
from spanattn.masks import Mask
from spanattn.masks._geometry import Geometry
from spanattn.masks._native_mask import native_mask
from spanattn.masks._placement import Placement, as_index
from spanattn.masks._terms import LAYOUTS, Term, unpackable


def place(call: Call, borrows: bool = True) -> PlacedCall:
    """With `borrows` it serves no later backward pass, and so may use the caller's tensors where they lie."""
    q, k, v, mask, options, source = call
    if isinstance(source, Contiguous):
        return PlacedCall(q, k, v, None if mask is None else mask._placement(q, k, borrows), options, source)
    terms = () if mask is None else unpackable(mask._terms)  # a table has a row for each sequence
    if mask is not None and terms is not mask._terms:
        mask = Mask(terms, mask._borrowed, mask._sources)
    placement = None if mask is None else mask._placement_at(source.extent(q, k, terms), q.device, borrows)
    return PlacedCall(q, k, v, placement, options, _place_pages(q, k, terms, placement, source))


def place_terms(
    q: Tensor, k: Tensor, v: Tensor, terms: tuple[Term, ...], options: Options, source: KeySource = CONTIGUOUS
) -> PlacedCall:
    """For a mask that has been taken apart, and so has nowhere to keep a plan."""
    terms = terms if isinstance(source, Contiguous) else unpackable(terms)
    placement = Placement(terms, source.extent(q, k, terms), q.device) if terms else None
    if not isinstance(source, Contiguous):
        source = _place_pages(q, k, terms, placement, source)
    return PlacedCall(q, k, v, placement, options, source)


def _place_pages(q: Tensor, k: Tensor, terms: Sequence[Term], placement: Placement | None, pages: Pages) -> Pages:
    device = q.device
    layouts = [term for term in terms if term.kind in LAYOUTS]
    bounds = [tensor for term in layouts for tensor in term.tensors if tensor is not None]
    if not q.is_cpu and all(tensor is None or tensor.device == device for tensor in (*pages, *bounds)):
        return pages

    def known(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else as_index(tensor)

    known_pages = Pages(*map(known, pages))
    struct = native_calls.describe(PlacedCall(q, k, k, placement, DEFAULT_OPTIONS, known_pages))
    # Layouts can be intersected only on one device.
    if placement is not None and not q.is_cpu and (len(layouts) == 1 or all(tensor.is_cpu for tensor in bounds)):
        geometry = Geometry.of([term._replace(tensors=tuple(map(known, term.tensors))) for term in layouts])
        lengths = native_mask(geometry._replace(program=placement.geometry.program))
        struct.mask = addressof(lengths)
    check(library.spanattn_check_pages(struct))
    return Pages(*(None if tensor is None else to_device(tensor, device) for tensor in pages))
