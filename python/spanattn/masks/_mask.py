"""The mask object: combining, and showing itself."""

from os import PathLike

import torch
from torch import Tensor

from spanattn.masks import _picture, _raster
from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._placement import Placement, Placements, own_copies, place
from spanattn.masks._terms import AND, BLOCKS, DENSE, LAYOUTS, OR, PACKED, PADDED, Term


class Mask:
    """Says which keys each query sees. Make one with the functions of `spanattn.masks`, and combine with `&` and `|`.

    Build it once and pass it to every layer: it keeps its plans for as long as its tensors are not written to.
    """

    def __init__(self, terms: tuple[Term, ...], watched: tuple[Tensor, ...] = ()) -> None:
        # Layouts stand anywhere; the other terms form one postfix expression.
        self._terms = terms
        # The caller's own tensors, whose version counters say whether the placements still hold.
        self._watched = watched
        self._placements: Placements | None = None

    def __and__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        join = (Term(AND),) if self._has_expression() and other._has_expression() else ()
        return Mask(self._terms + other._terms + join, self._watched + other._watched)

    def __or__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        terms = self._terms + other._terms
        for kind, name in ((PACKED, "packed"), (PADDED, "padded"), (DENSE, "dense")):
            if any(term.kind == kind for term in terms):
                raise ValueError(f"an operand of | holds masks.{name}; apply that outside, as in {name}(...) & (a | b)")
        return Mask((*terms, Term(OR)), self._watched + other._watched)

    def __reduce__(self) -> tuple[type["Mask"], tuple[object, ...]]:
        # Copies and pickles leave the plans behind: those belong to one device of one process.
        return Mask, (self._terms, self._watched)

    def frozen(self) -> "Mask":
        """A mask that owns copies of this one's tensors as they are now, and is planned once for all layers."""
        terms = own_copies(self._terms)
        return Mask(terms, tuple([t for term in terms for t in term.tensors if t is not None and t.requires_grad]))

    def to_dense(self, q_len: int, k_len: int) -> Tensor:
        """The visible cells as booleans `[B or 1, H or 1, q_len, k_len]`, on the device of the mask's tensors."""
        devices = [t.device for term in self._terms for t in term.tensors if t is not None and not t.is_cpu]
        device = devices[0] if devices else torch.device("cpu")
        return _raster.to_dense(*self._resolve(q_len, k_len, device), device)

    def to_text(self, q_len: int, k_len: int, *, width: int = 64, batch: int = 0, head: int = 0) -> str:
        """One batch row and head drawn in at most `width` characters a line, queries downwards."""
        return _picture.to_text(*self._resolve(q_len, k_len, torch.device("cpu")), width, batch, head)

    def to_png(
        self, path: str | PathLike[str], q_len: int, k_len: int, *, width: int = 512, batch: int = 0, head: int = 0
    ) -> None:
        """Writes one batch row and head as a picture about `width` pixels wide, queries downwards."""
        _picture.to_png(*self._resolve(q_len, k_len, torch.device("cpu")), path, width, batch, head)

    def _placement(self, q: Tensor, k: Tensor, borrows: bool = False) -> Placement:
        if self._placements is None:
            self._placements = Placements(self._terms, self._watched)
        return self._placements.get(q, k, borrows)

    def _placement_at(self, extent: Extent, device: torch.device, borrows: bool = False) -> Placement:
        if self._placements is None:
            self._placements = Placements(self._terms, self._watched)
        return self._placements.at(extent, device, borrows)

    def _has_expression(self) -> bool:
        return any(term.kind not in LAYOUTS for term in self._terms)

    def _resolve(self, q_len: int, k_len: int, device: torch.device) -> tuple[Geometry, Extent]:
        extent = self._extent(q_len, k_len)
        return Geometry.of(place(self._terms, extent, device)), extent

    def _extent(self, q_len: int, k_len: int) -> Extent:
        """The mask without a call: its own tensors say how many batch rows and heads there are."""
        leading = [(1, 1)]
        for term in self._terms:
            for tensor in term.tensors:
                if tensor is not None and term.kind == PADDED:
                    leading.append((tensor.numel(), 1))
                elif tensor is not None and term.kind in (BLOCKS, DENSE):
                    leading.append((1, 1, 1, 1, *tensor.shape)[-4:-2])  # type: ignore[arg-type]
        batch, heads = (next((size for size in sizes if size != 1), 1) for sizes in zip(*leading, strict=True))
        return Extent(batch, q_len, k_len, heads)
