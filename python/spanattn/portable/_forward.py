"""The forward pass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from spanattn._options import Options, lse_dtype
from spanattn._pages import Pages
from spanattn.masks._geometry import Geometry
from spanattn.portable._dropout import drop, dropped_cells
from spanattn.portable._fused import fused_forward
from spanattn.portable._isolation import sum_visible
from spanattn.portable._paged import PagedKeys
from spanattn.portable._softmax import Softmax, scale_of, softmax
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
    forward_into(q, k, v, geometry, options, out, lse, pages)
    return out, lse


def forward_into(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    geometry: Geometry,
    options: Options,
    out: Tensor,
    lse: Tensor,
    pages: Pages | None = None,
) -> None:
    # Queries that no tile holds see no key.
    out.zero_()
    lse.fill_(-torch.inf)
    for tile, values, result in _tile_results(q, k, v, geometry, options, pages):
        tile.queries_of(out).copy_(values)
        tile.queries_of(lse.unsqueeze(3)).copy_(result.lse)


def merge_forward(
    q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options, out: Tensor, lse: Tensor
) -> None:
    """Merges the call's result into `out` and `lse`. Where `lse` is minus infinity, `out` may hold anything."""
    for tile, values, result in _tile_results(q, k, v, geometry, options):
        old_out, old_lse = tile.queries_of(out), tile.queries_of(lse.unsqueeze(3))
        # Sigmoids of the difference sum to one even where the merged lse is too large to resolve it.
        lead = result.lse - old_lse
        merged = torch.where(old_lse == -torch.inf, values, old_out * (-lead).sigmoid() + values * lead.sigmoid())
        old_out.copy_(torch.where(result.keyless, old_out, merged))
        old_lse.copy_(torch.logaddexp(old_lse, result.lse))


def _tile_results(
    q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options, pages: Pages | None = None
) -> Iterator[tuple[Tile, Tensor, Softmax]]:
    keys = None if pages is None else pages.keys(k, is_packed=geometry.k_offsets is not None)
    for tile in Tiling(q, v, geometry, options, keys):
        source = tile if pages is None else PagedKeys(tile, pages, k)
        result = softmax(tile, tile.load_queries(q).mul_(scale_of(q, options)), source.load_keys(k), options)
        weights = drop(result.weights, dropped_cells(tile, options), options)
        values = sum_visible(tile, tile.sum_over_keys, weights, source.load_keys(v))
        yield tile, values.masked_fill_(result.keyless, 0), result
