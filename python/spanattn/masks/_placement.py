"""Putting a mask on a call's device, and keeping a frozen one there with its plans."""

import copy
from collections.abc import Sequence
from ctypes import addressof, pointer
from functools import lru_cache

import torch
from torch import Tensor

from spanattn._runtime import abi
from spanattn._runtime.library import check, library
from spanattn._runtime.streams import Handoff, is_capturing, to_device, unexpanded
from spanattn._runtime.views import need_memory
from spanattn.masks._ambiguity import check_alignment, check_lengths
from spanattn.masks._geometry import Extent, Geometry, Part
from spanattn.masks._native_mask import INDEX_DTYPES, native_as_it_lies, native_mask, native_part
from spanattn.masks._snapshot import snapshot
from spanattn.masks._terms import AND, BAND, BLOCKS, DENSE, INDICES, LAYOUTS, SPANS, Term, map_tensors

# One mask seldom meets more shapes and devices than this at a time.
_KEPT_PLACEMENTS = 16
# More than a rank of the largest ring runs; a growing cache of keys would otherwise add parts for ever.
_KEPT_PARTS = 2048


class Placement:
    """A mask on one device for one extent. It uses the given tensors where they lie ready, and so their values then."""

    # By pass and tile shape. None in a placement that is not kept: each of its calls then plans for itself.
    plans: dict[tuple[object, ...], Handoff] | None = None
    _geometry: Geometry | None = None
    _parts: dict[Part, "Placement"] | None = None
    _native_part: object = None
    _is_on_host = False

    def __init__(self, terms: tuple[Term, ...], extent: Extent, device: torch.device) -> None:
        self.extent = extent
        self._lone_lengths = check_lengths(terms, extent)
        if (ready := native_as_it_lies(terms, device)) is not None:  # the call will check it
            self.terms = terms
            self._native: object = ready
            self._address = ready.buffer_info()[0]
        else:
            self.terms, is_validated = _place(terms, extent, device)
            self._is_on_host = device.type == "cpu"
            self._describe(Geometry.of(self.terms, extent, is_validated))

    def _describe(self, geometry: Geometry) -> None:
        self._geometry = geometry
        if not self._is_on_host:
            self._native = native = native_mask(geometry)
            self._address = addressof(native)
        if geometry.part is not None:
            self._native_part = pointer(native_part(geometry.part))

    @property
    def geometry(self) -> Geometry:
        if self._geometry is None:
            self._geometry = Geometry.of(self.terms)
        return self._geometry

    def attach(self, call: abi.Call, is_paged: bool, has_alibi: bool) -> None:
        """Makes this the call's mask. The caller keeps the placement alive."""
        if self._lone_lengths is not None and not is_paged:
            check_alignment(self.terms, self._lone_lengths, has_alibi)
        if self._is_on_host:  # sending a mask to another process moves the memory of even its own tensors
            call.kept_mask = native = native_mask(self.geometry)
            call.mask = addressof(native)
        else:
            call.mask = self._address
        if self._native_part is not None:
            call.part = self._native_part

    def without_call(self) -> Geometry:
        """The geometry, after those checks that are otherwise left to a call."""
        check(library.spanattn_check_mask(native_mask(self.geometry), abi.Extent(*self.extent)))
        if self._lone_lengths is not None:
            check_alignment(self.terms, self._lone_lengths)
        return self.geometry

    def narrowed(self, part: Part) -> "Placement":
        """For a call on a part of this extent. It shares these tensors, and has plans of its own."""
        if self._parts is not None and (narrow := self._parts.get(part)) is not None:
            return narrow
        geometry, narrow = self.geometry.narrowed(part), copy.copy(self)
        narrow._describe(geometry)
        if self._parts is not None:
            narrow.keep_plans()
            if len(self._parts) >= _KEPT_PARTS:
                self._parts.clear()
            self._parts[part] = narrow
        return narrow

    def keep_plans(self) -> None:
        """For tensors that nobody writes to."""
        self.plans, self._parts = {}, {}

    def if_kept(self) -> "Placement | None":
        """For a backward pass to hold. Any other is made again from the saved tensors, which checkpointing can free."""
        return None if self.plans is None else self

    def geometry_on_host(self) -> Geometry:
        """Waits for the device, and so can refuse bad values from there."""
        if self._is_on_host:
            return self.geometry
        return Placement(self.terms, self.extent, torch.device("cpu")).geometry

    def tensors(self) -> list[Tensor]:
        return [t for t in (*self.geometry[:4], *(t for term in self.terms for t in term.tensors)) if t is not None]


class KeptPlacements:
    """Those of a mask that owns all its tensors."""

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self._terms = terms
        self._kept: dict[object, tuple[Placement, Handoff]] = {}
        self.universal = _of_bands(terms) if all(term.kind in (BAND, AND) for term in terms) else None

    def at(self, extent: Extent, device: torch.device, sources: Sequence[Handoff]) -> Placement:
        """`sources` wrote the mask's tensors."""
        if self.universal is not None:
            return self.universal
        # A graph outlives what is kept here, and what it writes is there only after a replay.
        if is_capturing(device) or (sources and any(source.is_captured for source in sources)):
            for source in sources:
                source.receive_in_any_mode()
            return Placement(self._terms, extent, device)
        # Copies made in inference mode could not be saved for a backward pass.
        key = (extent, device, torch.is_inference_mode_enabled())
        if (kept := self._kept.get(key)) is not None:
            kept[1].receive()
            return kept[0]
        for source in sources:
            source.receive()
        with torch.enable_grad():  # a later call may want the gradient of a dense mask that is moved now
            placement = Placement(map_tensors(self._terms, _fit_to_save), extent, device)
        placement.keep_plans()
        if len(self._kept) >= _KEPT_PLACEMENTS:
            self._kept.clear()
        self._kept[key] = (placement, Handoff(placement.tensors(), device))
        return placement


@lru_cache(maxsize=256)
def _of_bands(terms: tuple[Term, ...]) -> Placement:
    """An intersection of bands has no tensors and needs no plan, so it is the same everywhere."""
    placement = Placement(terms, Extent(0, 0, 0, 0), torch.device("meta"))
    placement.keep_plans()
    return placement


def _fit_to_save(_kind: int, tensor: Tensor) -> Tensor:
    return snapshot(tensor) if tensor.is_inference() and not torch.is_inference_mode_enabled() else tensor


def _place(terms: Sequence[Term], extent: Extent, device: torch.device) -> tuple[tuple[Term, ...], bool]:
    """The terms on `device` as the library reads them, and whether the host could validate all their values."""
    terms = map_tensors(terms, _readable)
    if device.type == "cpu":  # moving them there waits anyway
        terms = map_tensors(terms, lambda _, tensor: to_device(tensor, device))
    layouts = [[term] for term in terms if term.kind in LAYOUTS]
    expression = [term for term in terms if term.kind not in LAYOUTS]
    for part in filter(None, [*layouts, expression]):
        check(library.spanattn_check_mask(native_mask(Geometry.of(part)), abi.Extent(*extent)))
    is_validated = all(
        t is None or t.is_cpu for term in terms if term.kind in (*LAYOUTS, SPANS, INDICES) for t in term.tensors
    )
    if device.type != "cpu":
        terms = map_tensors(terms, lambda _, tensor: to_device(tensor, device))
    return terms, is_validated


def _readable(kind: int, tensor: Tensor) -> Tensor:
    need_memory("a tensor of the mask", tensor)
    if kind == BLOCKS and tensor.dtype != torch.bool:
        return unexpanded(tensor).bool().expand(tensor.shape)
    return (tensor if kind in (BLOCKS, DENSE) else as_index(tensor)).resolve_neg()


def as_index(integers: Tensor) -> Tensor:
    """In a dtype that the library reads. What is no integer is left for it to refuse."""
    if integers.dtype in INDEX_DTYPES or integers.is_floating_point():
        return integers
    need_memory("a tensor of integers", integers)
    return integers.long()
