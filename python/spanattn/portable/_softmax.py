"""A tile's scores and their softmax, for both passes."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._runtime.options import Options
from spanattn.masks._raster import crop, four_axes
from spanattn.portable._isolation import zero_hidden
from spanattn.portable._residuals import Lse
from spanattn.portable._tile import Tile


class Softmax(NamedTuple):
    """The first two are cells; the others have one column."""

    weights: Tensor
    softcap_derivative: Tensor | None
    lse: Lse
    keyless: Tensor
    sink_weight: Tensor | None  # of a head's sinks together
    highest: Tensor  # score


def scale_of(q: Tensor, options: Options) -> float:
    scale = options.read_scale()
    return max(q.shape[3], 1) ** -0.5 if scale is None else scale


def softmax(tile: Tile, scaled_q: Tensor, k: Tensor, options: Options, with_derivative: bool = False) -> Softmax:
    scores, softcap_derivative = tile.dot(scaled_q, k), None
    if options.softcap:
        scores.div_(options.softcap).tanh_()
        softcap_derivative = scores.square().neg_().add_(1) if with_derivative else None
        scores.mul_(options.softcap)
    _add_biases(tile, scores, options)
    if tile.hidden is not None:
        scores.masked_fill_(tile.hidden, -torch.inf)

    peak = highest = scores.amax(3, keepdim=True)
    keyless = peak == -torch.inf
    sink = None
    if options.sinks is not None:
        sink = crop(head_table(options.sinks, tile.dtype).logsumexp(0), tile.strip.heads).view(1, -1, 1, 1)
        sink = torch.where(keyless, -torch.inf, sink)
        peak = peak.maximum(sink)
    peak = peak.masked_fill(keyless, 0)

    weights = scores.sub_(peak).exp_()
    total = weights.sum(3, keepdim=True)
    sink_weight = None if sink is None else (sink - peak).exp()
    if sink_weight is not None:
        total += sink_weight
    lse = Lse.of_sum(peak, total.log())
    total.masked_fill_(keyless, 1)
    zero_hidden(tile, weights.div_(total))
    return Softmax(
        weights, softcap_derivative, lse, keyless, None if sink_weight is None else sink_weight / total, highest
    )


def head_table(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`[H]` or `[n, H]` as the latter."""
    return (values if values.dim() == 2 else values[None]).to(dtype)


def _add_biases(tile: Tile, scores: Tensor, options: Options) -> None:
    biases = [] if options.bias is None else [four_axes(options.bias)]
    for bias in biases + [mask for mask in tile.raster.dense_masks if mask.is_floating_point()]:
        for whole, part in tile.cell_pairs(bias, scores):
            part.add_(whole)
    if options.alibi_slopes is not None:
        table = head_table(options.alibi_slopes, tile.dtype)
        sequence = tile.rows.sequence.clamp(max=len(table) - 1)
        slopes = table[sequence, tile.raster.arange(tile.strip.heads).view(1, -1, 1, 1)]
        scores.addcmul_(slopes, (tile.rows.diagonal - tile.key_indices()).abs_().to(tile.dtype), value=-1)
