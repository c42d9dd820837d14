"""Attention on DTensors: each rank attends to its own batch rows and heads. Plain tensors count as replicated."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from spanattn._runtime.calls import Call
from spanattn._runtime.key_sources import Contiguous, Pages
from spanattn._runtime.options import FIELDS, Axes
from spanattn._runtime.records import replaced
from spanattn.masks import Mask
from spanattn.masks._ambiguity import check_function
from spanattn.masks._terms import BITS, BLOCKS, DENSE, DOCUMENTS, INDICES, MADE_FOR, PADDED, encode, map_tensors

BATCH, HEADS = "batch", "heads"
# Where a tensor has those axes, counted from its end.
_OF_TOKENS, _OF_CELLS = {BATCH: -4, HEADS: -2}, {BATCH: -4, HEADS: -3}
_OF_TERMS = {
    PADDED: {BATCH: -1},
    DOCUMENTS: {BATCH: -2},
    INDICES: _OF_TOKENS,
    **dict.fromkeys((BLOCKS, DENSE, BITS), _OF_CELLS),
}
_OF_OPTIONS = {Axes.CELLS: _OF_CELLS, Axes.HEADS: {HEADS: -1}, Axes.KEY_HEADS: {BATCH: -2, HEADS: -1}, Axes.NONE: {}}
_BY_KEY_HEAD = ("k", "v", "k_scale", "v_scale", "indices")


def attend_shards(call: Call, attend: Callable[[Call, bool], tuple[Tensor, Any]]) -> tuple[Tensor, Tensor]:
    q, k, v, mask, options, source = call
    if not (isinstance(q, DTensor) and isinstance(k, DTensor) and isinstance(v, DTensor)):
        raise TypeError("some of q, k and v are DTensors and some are not; all three must be, or none")
    if options.dropout_p > 0:
        raise NotImplementedError(
            "dropout on DTensors would drop the same cells in every shard; pass to_local() tensors"
        )
    cut = _Cut(q, k, v, is_paged=isinstance(source, Pages))
    for term in (terms := () if mask is None else mask._terms):
        if term.kind == MADE_FOR:  # a shard may have only one row or head
            check_function(term.numbers, source.extent(q, k, terms))

    own: dict[str, Any] = {}
    for field, value in zip(FIELDS, options, strict=True):
        if field.axes is not None and isinstance(value, Tensor):
            axes = {BATCH: -2, HEADS: -1} if field.name == "alibi_slopes" else _OF_OPTIONS[field.axes]
            own[field.name] = cut.local(field.name, value, axes)
    if not isinstance(source, Contiguous):
        source = Pages(*[None if tensor is None else cut.local("the pages", tensor, {}) for tensor in source])
    keys = cut.local("k", k, cut.of_keys), cut.local("v", v, cut.of_keys)
    local = Call(cut.local("q", q, _OF_TOKENS), *keys, cut.local_mask(mask), replaced(options, **own), source)
    out, lse = attend(local, True)
    placements = cut.placements(q.dim(), _OF_TOKENS)
    return DTensor.from_local(out, cut.mesh, placements), DTensor.from_local(lse, cut.mesh, placements)


class _Cut:
    """What each axis of the mesh divides: the batch or the heads, if it divides q's evenly, or else nothing."""

    def __init__(self, q: DTensor, k: DTensor, v: DTensor, is_paged: bool) -> None:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            if tensor.device_mesh != q.device_mesh:
                raise ValueError(f"{name} is on {tensor.device_mesh}; it must be on q's mesh, {q.device_mesh}")
            if any(placement.is_shard(tensor.dim() - 3) for placement in tensor.placements):
                raise NotImplementedError(
                    f"{name} is a DTensor that is sharded by tokens, whose order it does not say; "
                    "use spanattn.distributed.ContextParallel"
                )
        self.mesh = q.device_mesh
        self._sizes = {BATCH: q.shape[0] if q.dim() == 4 else 1, HEADS: q.shape[-2]}
        self.of_keys = {HEADS: -2} if is_paged else _OF_TOKENS
        key_heads = k.shape[-2] if k.shape[-2] > 1 else q.shape[-2]  # a single one serves every shard
        left = {BATCH: 1 if is_paged else self._sizes[BATCH], HEADS: key_heads}
        self._divided: list[str | None] = []
        for axis, placement in enumerate(q.placements):
            own = None if type(placement) is not Shard else {-4: BATCH, -2: HEADS}.get(placement.dim - q.dim())
            if own is not None and left[own] % self.mesh.size(axis) == 0:
                left[own] //= self.mesh.size(axis)
                self._divided.append(own)
            else:
                self._divided.append(None)

    def placements(self, dimensions: int, axes: dict[str, int]) -> Sequence[Placement]:
        return [Shard(dimensions + axes[name]) if name in axes else Replicate() for name in self._divided]

    def local(self, name: str, tensor: Tensor, axes: dict[str, int]) -> Tensor:
        """This rank's part. An axis that the tensor lacks or broadcasts is not cut."""
        axes = {own: at for own, at in axes.items() if own in self._divided and tensor.dim() >= -at}
        axes = {own: at for own, at in axes.items() if tensor.shape[at] != 1}
        for own, at in axes.items():
            if tensor.shape[at] != self._sizes[own] and not (name in _BY_KEY_HEAD and own == HEADS):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but the DTensor q has {self._sizes[own]} along its {own}; "
                    "describe the whole problem, and not one rank's shard"
                )
        if not isinstance(tensor, DTensor):
            if not axes and not tensor.requires_grad:
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        wanted = self.placements(tensor.dim(), axes)
        # Ranks that share a tensor but not the work each find a part of its gradient.
        of_gradient = [
            Partial() if own is not None and placement.is_replicate() else placement
            for own, placement in zip(self._divided, wanted, strict=True)
        ]
        if list(tensor.placements) != wanted:  # torch 2.6 fails in the backward pass of a move to the same place
            tensor = tensor.redistribute(self.mesh, wanted)
        return tensor.to_local(grad_placements=of_gradient)

    def local_mask(self, mask: Mask | None) -> Mask | None:
        """The mask itself, and so its plans, where every rank has all of it."""
        if mask is None:
            return None
        mask._receive()

        def own(kind: int, tensor: Tensor) -> Tensor:
            return self.local("indices" if kind == INDICES else "a mask's tensor", tensor, _OF_TERMS.get(kind, {}))

        terms = map_tensors(mask._terms, own)
        tensors = encode(terms)[1]
        if all(new is old for new, old in zip(tensors, encode(mask._terms)[1], strict=True)):
            return mask
        return Mask(terms, tuple(tensors))
