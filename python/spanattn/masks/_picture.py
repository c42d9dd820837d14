"""A mask as text or a PNG: each character or pixel is shaded by the share of its cells that are visible."""

from os import PathLike

import torch
from torch import Tensor

from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._raster import Raster

_SHADES = "·░▒▓█"
_HIDDEN_COLOR, _VISIBLE_COLOR = "#eef1f5", "#1f5fbf"
_SAMPLES_PER_SIDE = 4  # of a character or pixel, so that the cost follows the picture's size and not the mask's
_QUERIES_AT_ONCE = 128  # the raster answers for every batch row and head, which can be many


def to_text(geometry: Geometry, extent: Extent, width: int, batch: int, head: int) -> str:
    _check(extent, width, batch, head)
    if extent.queries == 0 or extent.keys == 0:
        return ""
    columns = min(width, extent.keys)
    if max(extent.queries, extent.keys) <= width:
        rows = extent.queries
    else:  # a character is about twice as tall as it is wide
        rows = min(extent.queries, max(1, _height(extent, columns) // 2))
    shares = _visible_shares(geometry, extent, rows, columns, batch, head)
    # The first and last shades are kept for "none" and "all".
    levels = torch.where(shares == 1, len(_SHADES) - 1, (shares * (len(_SHADES) - 2)).ceil().long())
    return "\n".join("".join(_SHADES[level] for level in row) for row in levels.tolist())


def to_png(geometry: Geometry, extent: Extent, path: str | PathLike[str], width: int, batch: int, head: int) -> None:
    from matplotlib.colors import LinearSegmentedColormap
    from matplotlib.image import imsave

    _check(extent, width, batch, head)
    if extent.queries == 0 or extent.keys == 0:
        raise ValueError(f"q_len is {extent.queries} and k_len is {extent.keys}; a picture needs at least one of each")
    columns = min(width, extent.keys)
    rows = min(extent.queries, _height(extent, columns))
    zoom = width // columns
    shares = _visible_shares(geometry, extent, rows, columns, batch, head)
    pixels = shares.repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
    colors = LinearSegmentedColormap.from_list("visible", [_HIDDEN_COLOR, _VISIBLE_COLOR])
    imsave(path, pixels.numpy(), vmin=0, vmax=1, cmap=colors, format="png")


def _check(extent: Extent, width: int, batch: int, head: int) -> None:
    if width < 1:
        raise ValueError(f"width is {width}; it must be at least 1")
    for name, index, size in (("batch", batch, extent.batch), ("head", head, extent.heads)):
        if index < 0:
            raise ValueError(f"{name} is {index}; it must not be negative")
        if size != 1 and index >= size:  # a mask with one holds for all
            raise ValueError(f"{name} is {index}; it must be below {size}, the number this mask has")


def _height(extent: Extent, width: int) -> int:
    """In proportion to the mask, short of a sliver or a tower."""
    return max(1, width // 8, min(round(width * extent.queries / extent.keys), 2 * width))


def _visible_shares(geometry: Geometry, extent: Extent, rows: int, columns: int, batch: int, head: int) -> Tensor:
    raster = Raster(geometry, extent, torch.device("cpu"))
    queries, row_of = _samples(extent.queries, rows)
    keys, column_of = _samples(extent.keys, columns)
    seen = torch.zeros(rows, len(keys), dtype=torch.float32, device="cpu")
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        part = slice(start, start + _QUERIES_AT_ONCE)
        visible = raster.visible(queries[part], keys).expand(extent.batch, extent.heads, len(queries[part]), len(keys))
        seen.index_add_(0, row_of[part], visible[batch % extent.batch, head % extent.heads].float())
    counts = seen.new_zeros(rows, columns).index_add_(1, column_of, seen)
    return counts / torch.outer(row_of.bincount(), column_of.bincount())


def _samples(tokens: int, bins: int) -> tuple[range, Tensor]:
    """Evenly spaced tokens, at least one in each bin, and the bin of each."""
    step = -(-tokens // (bins * _SAMPLES_PER_SIDE))
    return range(step // 2, tokens, step), torch.arange(step // 2, tokens, step, device="cpu") * bins // tokens
