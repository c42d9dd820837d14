"""What can run here, and what a call would do."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spanattn._api.arguments import CacheScale, PerHead, read_call
from spanattn._ops.attention import first_learnt
from spanattn._runtime import abi, choice, passes, triton_calls
from spanattn._runtime.architectures import why_no_triton
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.key_sources import Contiguous
from spanattn._runtime.library import check, last_error, library
from spanattn._runtime.options import PRECISIONS, CacheLayout, Precision, lse_dtype
from spanattn._runtime.placing import place
from spanattn._runtime.results import Results
from spanattn._runtime.views import device_code
from spanattn.masks import Mask, Values
from spanattn.masks._geometry import Geometry
from spanattn.masks._native_mask import native_mask

# What the tiles are counted in for a back end that has no plans of its own.
_NOMINAL_TILE = (128, 128)
_BACKEND_NAMES = {backend: name for name, backend in abi.BACKEND_IDS.items()}
_PRECISION_NAMES = {precision: name for name, precision in PRECISIONS.items()}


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
    precision: str  # of the kernel that runs, which may be more than the call asked for

    def __str__(self) -> str:
        return (
            f"back end: {self.backend}{' in 8 bits' if self.precision == '8bit' else ''} ({self.reason})\n"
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
        reasons = [why_no_triton(on) if name == "triton" else _why_unusable(backend, on) for on in devices]
        found.append(Backend(name, not all(reasons), reasons[-1] if all(reasons) else ""))
    return found


def _why_unusable(backend: int, device: torch.device) -> str:
    return last_error() if library.spanattn_check_backend(backend, abi.Device(*device_code(device))) else ""


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None = None,
    *,
    page_table: Values | None = None,
    first_slots: Values | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float = 0.0,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    precision: Precision = "full",
    k_scale: CacheScale | None = None,
    v_scale: CacheScale | None = None,
    cache_layout: CacheLayout = "plain",
) -> Explanation:
    """What `attention` would do with the same arguments. Waits for the device if the mask's tensors lie there."""
    keywords: dict[str, object] = {
        "scale": scale,
        "bias": bias,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout_p": dropout_p,
        "deterministic": deterministic,
        "out_dtype": out_dtype,
        "backend": backend,
        "precision": precision,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "cache_layout": cache_layout,
    }
    unplaced = read_call(q, k, v, mask, page_table, first_slots, keywords)
    call, for_gradients = place(unplaced), torch.is_grad_enabled() and first_learnt(unplaced) is not None
    dispatch, placement = passes.prepare(call, for_gradients), call.placement
    name, reason = _BACKEND_NAMES[dispatch.backend], dispatch.reason.decode()
    backward_backend, backward_reason = _backward_choice(call)
    extent = call.key_source.extent(q, k, () if mask is None else mask._terms)
    tile = (dispatch.tile_queries, dispatch.tile_keys) if dispatch.tile_queries else _NOMINAL_TILE
    if name == "triton":
        tile = triton_calls.forward_tile(call)
        if not (return_lse or for_gradients) and choice.prefers_cudnn(call):
            name, reason = "cudnn", "PyTorch's cuDNN kernel is the fastest on this device"

    on_host = Geometry() if placement is None else placement.geometry_on_host()
    counts = abi.TileCounts()
    check(library.spanattn_count_tiles(native_mask(on_host), abi.Extent(*extent), *tile, counts))
    return Explanation(
        backend=name,
        reason=reason,
        tile_shape=tile,
        full_tiles=counts.full,
        partial_tiles=counts.partial,
        skipped_tiles=counts.skipped,
        plan_bytes=dispatch.plan_bytes,
        workspace_bytes=dispatch.workspace_bytes,
        backward_backend=backward_backend,
        backward_reason=backward_reason,
        precision=_PRECISION_NAMES[dispatch.precision],
    )


def _backward_choice(call: PlacedCall) -> tuple[str, str]:
    if not isinstance(call.key_source, Contiguous):
        return "none", "paged calls are forward only"
    if call.options.precision == "8bit":
        return "none", "8-bit calls are forward only"
    if call.k.dtype != call.q.dtype or call.options.cache_layout != "plain":
        return "none", "calls with float8 keys or a cache_layout are forward only"
    q, v = call.q, call.v
    # Broadcast stand-ins: the library reads none of them.
    out, lse, parts = (
        q.new_empty((), dtype=dtype).expand(*q.shape[:-1], *tail)
        for dtype, tail in ((q.dtype, v.shape[-1:]), (lse_dtype(q.dtype), ()), (torch.float32, (2,)))
    )
    dispatch = passes.prepare_backward(call, Results(out, lse, parts), out)
    return _BACKEND_NAMES[dispatch.backend], dispatch.reason.decode()
