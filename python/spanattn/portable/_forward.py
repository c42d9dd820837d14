"""The forward pass."""

import torch
from torch import Tensor

from spanattn._options import Options, lse_dtype
from spanattn.masks._geometry import Geometry
from spanattn.portable._dropout import drop, dropped_cells
from spanattn.portable._fused import fused_forward
from spanattn.portable._isolation import sum_visible
from spanattn.portable._softmax import scale_of, softmax
from spanattn.portable._tiling import Tiling


def forward(
    q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options, *, need_lse: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Contiguous `out` and `lse`; the second may be None unless it is needed."""
    if not need_lse and (fused := fused_forward(q, k, v, geometry, options)) is not None:
        return fused, None
    # Queries that no tile holds see no key.
    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=options.out_dtype or q.dtype)
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=lse_dtype(q.dtype))
    for tile in Tiling(q, v, geometry, options):
        result = softmax(tile, tile.load_queries(q).mul_(scale_of(q, options)), tile.load_keys(k), options)
        weights = drop(result.weights, dropped_cells(tile, options), options)
        values = sum_visible(tile, tile.sum_over_keys, weights, tile.load_keys(v))
        tile.queries_of(out).copy_(values.masked_fill_(result.keyless, 0))
        tile.queries_of(lse.unsqueeze(3)).copy_(result.lse)
    return out, lse
