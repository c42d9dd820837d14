"""Putting a mask on a call's device, and keeping it there with its plans."""

import copy
import os
from collections.abc import Callable, Sequence
from ctypes import addressof, pointer

import torch
from torch import Tensor

from spanattn._native import abi
from spanattn._native.library import check, library
from spanattn._streams import Handoff, is_capturing, to_device, unexpanded
from spanattn.masks._geometry import Extent, Geometry, Part
from spanattn.masks._native_mask import native_mask, native_part
from spanattn.masks._terms import AND, BAND, BLOCKS, DENSE, LAYOUTS, Term

# One mask seldom meets more shapes and devices than this at a time.
_KEPT_PLACEMENTS = 16
# More than a rank of the largest ring runs; a growing cache of keys would otherwise add parts for ever.
_KEPT_PARTS = 2048
_INDEX_DTYPES = (torch.int32, torch.int64)


class Placement:
    """A mask on one device for one extent, with the plans made of it so far."""

    def __init__(self, terms: Sequence[Term], extent: Extent, device: torch.device, borrows: bool = False) -> None:
        """With `borrows` it serves no backward pass, and so may use the caller's tensors where they lie."""
        self.is_borrowed = borrows and _lie_ready(terms, device)
        self.terms = tuple(terms) if self.is_borrowed else place(terms, extent, device)
        self._describe(Geometry.of(self.terms))
        if self.is_borrowed:  # the memory must outlive even an assignment to a tensor's `data`
            self._memory = [tensor.detach() for term in terms for tensor in term.tensors if tensor is not None]
        # Elsewhere there are only shapes to check, which the call does.
        if self.is_borrowed and device.type == "cpu":
            check(library.spanattn_check_mask(self.native, abi.Extent(*extent)))

    def _describe(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.native = native_mask(geometry)
        self.address = addressof(self.native)
        self.native_part = None if geometry.part is None else pointer(native_part(geometry.part))
        self.plans: dict[tuple[bool, int, int], Handoff] = {}  # by pass and tile shape
        self._parts: dict[Part, Placement] = {}

    def narrowed(self, part: Part) -> "Placement":
        """For a call on a part of this extent. It shares these tensors, and has plans of its own."""
        if (narrow := self._parts.get(part)) is None:
            if len(self._parts) >= _KEPT_PARTS:
                self._parts.clear()
            narrow = copy.copy(self)
            narrow._describe(self.geometry.narrowed(part))
            self._parts[part] = narrow
        return narrow

    def geometry_on_host(self) -> Geometry:
        """Waits for the device. Values from there are not validated, and so are clamped as a kernel clamps them."""
        return Geometry.of(
            [_each_tensor(term, lambda _, t: unexpanded(t).cpu().expand(t.shape)) for term in self.terms]
        )

    def tensors(self) -> list[Tensor]:
        return [t for t in (*self.geometry[:4], *(t for term in self.terms for t in term.tensors)) if t is not None]


class Placements:
    """A mask's placements, each kept for as long as the version counters of the caller's tensors stand."""

    def __init__(self, terms: tuple[Term, ...], watched: tuple[Tensor, ...]) -> None:
        self._terms = terms
        self._watched = watched
        self._kept: dict[object, tuple[list[int], Placement, Handoff | None]] = {}
        # An intersection of bands has no tensors and needs no plan, so it is the same everywhere.
        self._universal = None
        if not watched and all(term.kind in (BAND, AND) for term in terms):
            self._universal = Placement(terms, Extent(0, 0, 0, 0), torch.device("cpu"))

    def get(self, q: Tensor, k: Tensor, borrows: bool) -> Placement:
        if self._universal is not None:
            return self._universal
        return self.at(Extent.of(q, k), q.device, borrows)

    def at(self, extent: Extent, device: torch.device, borrows: bool) -> Placement:
        if self._universal is not None:
            return self._universal
        versions = [t._version for t in self._watched if not (t.is_inference() or t.requires_grad)]
        if len(versions) < len(self._watched) or is_capturing(device):
            return Placement(self._terms, extent, device, borrows)
        # Copies made in inference mode could not be saved for a backward pass.
        key = (extent, device, torch.is_inference_mode_enabled())
        if kept := self._kept.get(key):
            kept_versions, placement, handoff = kept
            if kept_versions == versions and (borrows or not placement.is_borrowed):
                if handoff is not None:
                    handoff.receive()
                return placement
        placement = Placement(self._terms, extent, device, borrows)
        if len(self._kept) >= _KEPT_PLACEMENTS:
            self._kept.clear()
        self._kept[key] = (versions, placement, None if placement.is_borrowed else Handoff(placement.tensors(), device))
        return placement


def place(terms: Sequence[Term], extent: Extent, device: torch.device) -> tuple[Term, ...]:
    """Validated terms on `device`. All but dense masks are copies, so later writes reach neither plans nor backward."""
    own = [_each_tensor(term, _own_copy) for term in terms]
    checked = [_each_tensor(term, _host_copy) for term in own] if must_read_devices(device) else own
    layouts = [[term] for term in checked if term.kind in LAYOUTS]
    expression = [term for term in checked if term.kind not in LAYOUTS]
    for part in filter(None, [*layouts, expression]):
        check(library.spanattn_check_mask(native_mask(Geometry.of(part)), abi.Extent(*extent)))
    return tuple(_each_tensor(term, lambda _, tensor: to_device(tensor, device)) for term in own)


def own_copies(terms: Sequence[Term]) -> tuple[Term, ...]:
    def copy_of(kind: int, tensor: Tensor) -> Tensor:
        return tensor.clone() if kind == DENSE else _own_copy(kind, tensor)

    return tuple([_each_tensor(term, copy_of) for term in terms])


def _lie_ready(terms: Sequence[Term], device: torch.device) -> bool:
    """Whether the library can read the terms as they are, with nothing to move, convert, intersect or read back."""
    layouts = 0
    for kind, _, tensors in terms:
        layouts += kind in LAYOUTS
        for tensor in tensors:
            if tensor is None:
                continue
            is_readable = kind == DENSE or tensor.dtype in ((torch.bool,) if kind == BLOCKS else _INDEX_DTYPES)
            if not is_readable or tensor.device != device:
                return False
    return layouts <= 1 and not must_read_devices(device)


def must_read_devices(device: torch.device) -> bool:
    """Whether values that lie on a device are to be validated, at the cost of a wait."""
    return os.environ.get("SPANATTN_CHECK") == "1" and not is_capturing(device)


def as_index(integers: Tensor) -> Tensor:
    """In a dtype that the library reads."""
    return integers if integers.dtype in _INDEX_DTYPES else integers.long()


def _each_tensor(term: Term, convert: Callable[[int, Tensor], Tensor]) -> Term:
    converted = {id(tensor): tensor for tensor in term.tensors if tensor is not None}
    converted = {key: convert(term.kind, tensor) for key, tensor in converted.items()}
    return term._replace(tensors=tuple(converted.get(id(tensor)) for tensor in term.tensors))


def _own_copy(kind: int, tensor: Tensor) -> Tensor:
    if kind == DENSE:
        return tensor
    if kind == BLOCKS:
        return unexpanded(tensor).to(torch.bool, copy=True).expand(tensor.shape)
    return tensor.to(torch.int32 if tensor.dtype == torch.int32 else torch.int64, copy=True)


def _host_copy(kind: int, tensor: Tensor) -> Tensor:
    return tensor if kind in (BLOCKS, DENSE) else tensor.cpu()
