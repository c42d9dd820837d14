"""The mask object: combining, and showing itself."""

from os import PathLike
from typing import Any, NoReturn

import torch
from torch import Tensor

from spanattn._runtime.modes import requires_gradient
from spanattn._runtime.streams import Handoff, to_device
from spanattn.masks import _picture, _raster
from spanattn.masks._ambiguity import check_packing_of_function
from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._placement import KeptPlacements, Placement
from spanattn.masks._snapshot import snapshot
from spanattn.masks._terms import (
    AND,
    DENSE,
    DOCUMENTS,
    HEAD_AXES,
    INDICES,
    LAYOUTS,
    MADE_FOR,
    OR,
    OWNED,
    PACKED,
    PADDED,
    Term,
    encode,
    map_tensors,
)

_AND = (Term(AND),)


class Mask:
    """Says which keys each query sees. Make one with the functions of `spanattn.masks`, and combine with `&` and `|`.

    It reads the tensors that it was built from at every call. Pass `mask.frozen()` to many layers to plan it once.
    """

    _kept: KeptPlacements | None = None
    # The leaves and context that pytree made it from. Its leaves may be anything, and so cannot be told apart again.
    _flat: tuple[tuple[Any, ...], Any] | None = None

    def __init__(
        self, terms: tuple[Term, ...], borrowed: tuple[Tensor, ...] = (), sources: tuple[Handoff, ...] = ()
    ) -> None:
        # Layouts stand anywhere; the other terms form one postfix expression.
        self._terms = terms
        # Those of the terms' tensors that are the caller's, and can change at any time. Nobody writes to the others.
        self._borrowed = borrowed
        # Where the others were written on a GPU, for calls on other streams.
        self._sources = sources

    def __and__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        terms = self._terms + other._terms
        for term in terms:
            if term[0] == MADE_FOR:
                check_packing_of_function(terms)
        join = _AND if self._has_expression() and other._has_expression() else ()
        return Mask(terms + join, self._borrowed + other._borrowed, self._sources + other._sources)

    def __or__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        terms = self._terms + other._terms
        for kind, name in ((PACKED, "packed"), (PADDED, "padded"), (DENSE, "dense"), (INDICES, "indices")):
            if any(term.kind == kind for term in terms):
                raise ValueError(f"an operand of | holds masks.{name}; apply that outside, as in {name}(...) & (a | b)")
        return Mask((*terms, Term(OR)), self._borrowed + other._borrowed, self._sources + other._sources)

    # The compiler does not fall back on the two above by itself.
    __iand__, __ior__ = __and__, __or__

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a mask is neither true nor false, so `and` and `or` cannot combine masks; write a & b for what both show, "
            "a | b for what either shows, or `mask is not None` to ask whether there is one"
        )

    def __reduce__(self) -> tuple[type["Mask"], tuple[object, ...]]:
        # Copies and pickles leave the plans behind: those belong to one device of one process.
        return Mask, (self._terms, self._borrowed)

    def frozen(self) -> "Mask":
        """A mask that owns copies of this one's tensors as they are now, and is planned once for all layers."""
        return self._with(self._own_terms(), ()) if self._borrowed else self

    def to(self, device: torch.device | str | int) -> "Mask":
        """The mask with its tensors on `device`. As with `Tensor.to`, those that have to move are copied now."""
        if isinstance(device, (torch.dtype, Tensor)):
            raise TypeError(f"device is a {type(device).__name__}; a mask's `to` takes only a device")
        target = torch.device(device)
        self._receive()
        terms = map_tensors(self._terms, lambda _, tensor: to_device(tensor, target))
        stayed = [new for new, old in zip(encode(terms)[1], encode(self._terms)[1], strict=True) if new is old]
        if len(stayed) == len(encode(terms)[1]):
            return self
        return self._with(terms, tuple([tensor for tensor in stayed if self._borrows(tensor)]))

    def to_dense(self, q_len: int, k_len: int) -> Tensor:
        """The visible cells as booleans `[B or 1, H or 1, q_len, k_len]`, on the device of the mask's tensors."""
        devices = [t.device for term in self._terms for t in term.tensors if t is not None and not t.is_cpu]
        device = devices[0] if devices else torch.device("cpu")
        geometry, extent = self._resolve(q_len, k_len, device)
        if not geometry.is_validated:
            from spanattn._runtime.faults import report_mask  # which itself imports the masks

            report_mask(geometry, extent, device)
        return _raster.to_dense(geometry, extent, device)

    def to_text(self, q_len: int, k_len: int, *, width: int = 64, batch: int = 0, head: int = 0) -> str:
        """One batch row and head drawn in at most `width` characters a line, queries downwards."""
        return _picture.to_text(*self._resolve(q_len, k_len, torch.device("cpu")), width, batch, head)

    def to_png(
        self, path: str | PathLike[str], q_len: int, k_len: int, *, width: int = 512, batch: int = 0, head: int = 0
    ) -> None:
        """Writes one batch row and head as a picture about `width` pixels wide, queries downwards."""
        _picture.to_png(*self._resolve(q_len, k_len, torch.device("cpu")), path, width, batch, head)

    def _placement(self, q: Tensor, k: Tensor, borrows: bool = False) -> Placement:
        if self._kept is not None and self._kept.universal is not None:
            return self._kept.universal
        return self._placement_at(Extent.of(q, k), q.device, borrows)

    def _placement_at(self, extent: Extent, device: torch.device, borrows: bool = False) -> Placement:
        """With `borrows` it serves no backward pass, and so may use the caller's tensors where they lie."""
        if self._borrowed:
            if self._sources:
                self._receive()
            return Placement(self._terms if borrows else self._own_terms(device), extent, device)
        if self._kept is None:
            self._kept = KeptPlacements(self._terms)
        return self._kept.at(extent, device, self._sources)

    def _encoded(self) -> tuple[list[int], list[Tensor]]:
        """As the operators take it."""
        self._receive()
        return encode(
            [
                Term(DENSE, (OWNED, 0, 0), term.tensors)
                if term.kind == DENSE and not self._borrows(term.tensors[0])
                else term
                for term in self._terms
            ]
        )

    def _dense_masks(self) -> list[Tensor | None]:
        """The tensors that can take a gradient."""
        return [term.tensors[0] for term in self._terms if term.kind == DENSE]

    def _is_learnt(self) -> bool:
        for term in self._terms:
            if term[0] == DENSE and (tensor := term[2][0]) is not None and requires_gradient(tensor):
                return True
        return False

    def _borrows(self, tensor: Tensor | None) -> bool:
        return any(tensor is borrowed for borrowed in self._borrowed)

    def _own_terms(self, device: torch.device | None = None) -> tuple[Term, ...]:
        """With copies of the caller's tensors, but for those that moving to `device` will copy anyway."""

        def own(_kind: int, tensor: Tensor) -> Tensor:
            return snapshot(tensor) if self._borrows(tensor) and (device is None or device == tensor.device) else tensor

        return map_tensors(self._terms, own)

    def _with(self, terms: tuple[Term, ...], borrowed: tuple[Tensor, ...]) -> "Mask":
        """A mask of terms whose new tensors have just been written."""
        if torch.compiler.is_compiling():
            return Mask(terms, borrowed)
        new = [t for t, old in zip(encode(terms)[1], encode(self._terms)[1], strict=True) if t is not old and t.is_cuda]
        sources = [Handoff([t for t in new if t.device == gpu], gpu) for gpu in {t.device for t in new}]
        return Mask(terms, borrowed, (*self._sources, *sources))

    def _receive(self) -> None:
        if not torch.compiler.is_compiling():
            for source in self._sources:
                source.receive_in_any_mode()

    def _has_expression(self) -> bool:
        for term in self._terms:  # noqa: SIM110 (a generator takes three times as long)
            if term[0] not in LAYOUTS:
                return True
        return False

    def _resolve(self, q_len: int, k_len: int, device: torch.device) -> tuple[Geometry, Extent]:
        self._receive()
        extent = self._extent(q_len, k_len)
        return Placement(self._terms, extent, device).without_call(), extent

    def _extent(self, q_len: int, k_len: int) -> Extent:
        """The mask without a call: its own tensors say how many batch rows and heads there are."""
        leading = [(1, 1)]
        for term in self._terms:
            for tensor in term.tensors:
                if tensor is not None and term.kind == PADDED:
                    leading.append((tensor.numel(), 1))
                elif tensor is not None and term.kind == DOCUMENTS:
                    leading.append(((1, 1, *tensor.shape)[-2], 1))
                elif tensor is not None and term.kind in HEAD_AXES:
                    shape = (1, 1, 1, 1, *tensor.shape)
                    leading.append((shape[-4], shape[HEAD_AXES[term.kind]]))
        batch, heads = (next((size for size in sizes if size != 1), 1) for sizes in zip(*leading, strict=True))
        return Extent(batch, q_len, k_len, heads)
