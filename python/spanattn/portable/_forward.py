"""The forward pass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from spanattn._runtime.key_sources import Pages
from spanattn._runtime.options import Options, lse_dtype
from spanattn._runtime.results import Results
from spanattn.masks._geometry import Geometry
from spanattn.portable._dropout import drop, dropped_cells
from spanattn.portable._fused import fused_forward
from spanattn.portable._isolation import sum_visible
from spanattn.portable._residuals import Lse, residual_of
from spanattn.portable._softmax import Softmax, scale_of, softmax
from spanattn.portable._stored import load_keys_and_values
from spanattn.portable._tile import Tile
from spanattn.portable._tiling import Tiling


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    geometry: Geometry,
    options: Options,
    *,
    need_lse: bool = True,
    pages: Pages | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Contiguous `out` and `lse`; the second may be None unless it is needed."""
    if not need_lse and pages is None and (fused := fused_forward(q, k, v, geometry, options)) is not None:
        return fused, None
    out = q.new_empty((*q.shape[:3], v.shape[3]), dtype=options.out_dtype or q.dtype)
    lse = q.new_empty(q.shape[:3], dtype=lse_dtype(q.dtype))
    forward_into(q, k, v, geometry, options, Results(out, lse), pages)
    return out, lse


def forward_into(
    q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options, results: Results, pages: Pages | None = None
) -> None:
    # Queries that no tile holds see no key, and no weight is rounded.
    results._replace(max_scores=None).map(lambda tensor: tensor.fill_(-torch.inf if tensor is results.lse else 0))
    for tile, values, result in _tile_results(q, k, v, geometry, options, pages):
        own = tile.results_of(results)
        own.out.copy_(values)
        if own.out_residual is not None:
            own.out_residual.copy_(residual_of(values, own.out))
        _store_lse(own, result.lse)
        _raise_max_scores(own, result)


def merge_forward(
    q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options, results: Results, pages: Pages | None = None
) -> None:
    """Merges the call's result into `results`. Where their `lse` is minus infinity, `out` may hold anything."""
    for tile, values, result in _tile_results(q, k, v, geometry, options, pages):
        held = tile.results_of(results)
        held_lse = Lse.of(held)
        holds_none, lead = held_lse.rounded == -torch.inf, result.lse.minus(held_lse)
        held_share = (-lead).sigmoid()
        merged = torch.where(holds_none, values, held.out * held_share + values * lead.sigmoid())
        held.out.copy_(torch.where(result.keyless, held.out, merged))
        if held.weight_excess is not None:
            held.weight_excess.mul_(held_share).masked_fill_(holds_none, 0)
        _store_lse(held, result.lse.merged_with(held_lse))
        _raise_max_scores(held, result)


def _raise_max_scores(results: Results, result: Softmax) -> None:
    if results.max_scores is not None:
        results.max_scores.clamp_(min=result.highest)


def _store_lse(results: Results, lse: Lse) -> None:
    for target, value in zip((results.lse, results.lse_residual), lse, strict=True):
        if target is not None:
            target.copy_(value)


def _tile_results(
    q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options, pages: Pages | None = None
) -> Iterator[tuple[Tile, Tensor, Softmax]]:
    keys = None if pages is None else pages.keys(k, is_packed=geometry.k_offsets is not None)
    for tile in Tiling(q, v, geometry, options, keys):
        tile_k, tile_v = load_keys_and_values(tile, k, v, options, pages)
        result = softmax(tile, tile.load_queries(q).mul_(scale_of(q, options)), tile_k, options)
        weights = drop(result.weights, dropped_cells(tile, options), options)
        values = sum_visible(tile, tile.sum_over_keys, weights, tile_v)
        yield tile, values.masked_fill_(result.keyless, 0), result
