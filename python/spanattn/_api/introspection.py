"""What can run here, and what a call would do."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spanattn._api.arguments import read_inputs, read_options
from spanattn._ops import paged
from spanattn._runtime import abi, passes
from spanattn._runtime.library import check, last_error, library
from spanattn._runtime.options import Options, lse_dtype
from spanattn._runtime.results import Results
from spanattn._runtime.views import device_code
from spanattn.masks import Mask, Values
from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._native_mask import native_mask
from spanattn.masks._placement import Placement

# What the tiles are counted in for a back end that has no plans of its own.
_NOMINAL_TILE = (128, 128)
_BACKEND_NAMES = {backend: name for name, backend in abi.BACKEND_IDS.items()}


@dataclass(frozen=True)
class Backend:
    name: str
    usable: bool
    reason: str  # why not; empty if it is usable


@dataclass(frozen=True)
class Explanation:
    """Tiles are summed over batch rows and heads. Partial ones are masked cell by cell, full ones not at all."""

    backend: str
    reason: str
    tile_shape: tuple[int, int]
    full_tiles: int
    partial_tiles: int
    skipped_tiles: int
    plan_bytes: int
    workspace_bytes: int
    backward_backend: str  # all but these two describe the forward pass
    backward_reason: str

    def __str__(self) -> str:
        return (
            f"back end: {self.backend} ({self.reason})\n"
            f"gradients: {self.backward_backend} ({self.backward_reason})\n"
            f"tiles of {self.tile_shape[0]} queries x {self.tile_shape[1]} keys: "
            f"{self.full_tiles + self.partial_tiles:,} visited ({self.partial_tiles:,} of them partial), "
            f"{self.skipped_tiles:,} skipped\n"
            f"memory: {self.plan_bytes:,} bytes of plan, {self.workspace_bytes:,} of workspace"
        )


def backends() -> list[Backend]:
    """Each back end, fastest first, and whether it can run on the CPU or on the current GPU."""
    devices = [torch.device("cpu")]
    if torch.cuda.is_available():
        devices.append(torch.device("cuda", torch.cuda.current_device()))
    found = []
    for name, backend in abi.BACKEND_IDS.items():
        usable = any(library.spanattn_check_backend(backend, abi.Device(*device_code(on))) == 0 for on in devices)
        found.append(Backend(name, usable, "" if usable else last_error()))
    return found


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    page_table: Values | None = None,
    first_slots: Values | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Explanation:
    """What `attention` would do with the same arguments. Waits for the device if the mask's tensors lie there."""
    q, k, v = read_inputs(q, k, v, mask)
    settings, terms = read_options(q, **options), () if mask is None else mask._terms
    if page_table is None and first_slots is None:
        extent, placement = Extent.of(q, k), None if mask is None else mask._placement(q, k, borrows=True)
        _, dispatch = passes.prepare(q, k, v, placement, settings)
        backward_backend, backward_reason = _backward_choice(q, k, v, placement, settings)
    else:
        placement, pages = paged.place(q, k, mask, paged.read_pages(k, page_table, first_slots))
        extent = pages.extent(q, k, terms)
        _, dispatch = passes.prepare(q, k, v, placement, settings, pages)
        backward_backend, backward_reason = "none", "paged calls are forward only"
    tile = (dispatch.tile_queries, dispatch.tile_keys) if dispatch.tile_queries else _NOMINAL_TILE

    on_host = Geometry() if placement is None else placement.geometry_on_host()
    counts = abi.TileCounts()
    check(library.spanattn_count_tiles(native_mask(on_host), abi.Extent(*extent), *tile, counts))
    return Explanation(
        backend=_BACKEND_NAMES[dispatch.backend],
        reason=dispatch.reason.decode(),
        tile_shape=tile,
        full_tiles=counts.full,
        partial_tiles=counts.partial,
        skipped_tiles=counts.skipped,
        plan_bytes=dispatch.plan_bytes,
        workspace_bytes=dispatch.workspace_bytes,
        backward_backend=backward_backend,
        backward_reason=backward_reason,
    )


def _backward_choice(q: Tensor, k: Tensor, v: Tensor, placement: Placement | None, options: Options) -> tuple[str, str]:
    # Broadcast stand-ins: the library reads none of them.
    out, lse, parts = (
        q.new_empty((), dtype=dtype).expand(*q.shape[:-1], *tail)
        for dtype, tail in ((q.dtype, v.shape[-1:]), (lse_dtype(q.dtype), ()), (torch.float32, (2,)))
    )
    saved = passes.Saved(q, k, v, Results(out, lse, parts))
    _, dispatch, _ = passes.prepare_backward((out, None), saved, placement, options)
    return _BACKEND_NAMES[dispatch.backend], dispatch.reason.decode()
