"""The backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._runtime.options import Options
from spanattn._runtime.results import Results
from spanattn.masks._geometry import Geometry
from spanattn.masks._raster import crop, four_axes
from spanattn.masks._terms import DENSE
from spanattn.portable._dropout import drop, dropped_cells
from spanattn.portable._isolation import finite_part, sum_visible, zero_hidden
from spanattn.portable._residuals import Lse, delta_of
from spanattn.portable._softmax import head_table, scale_of, softmax
from spanattn.portable._tiling import Tiling


class Gradients(NamedTuple):
    """Each is contiguous, in its input's shape and dtype."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None
    dsinks: Tensor | None
    ddense: list[Tensor | None]  # one for each dense term, in the program's order


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    geometry: Geometry,
    options: Options,
    *,
    bias_grad: bool,
    sinks_grad: bool,
    dense_grads: Sequence[bool],
    merged: Results | None = None,
    keep_wide: bool = False,
) -> Gradients:
    """The gradients of any back end's forward pass.

    It needs neither `out` nor `lse`. A tile holds whole rows, so it finds both sums again for the price of a reduction,
    free of the rounding that would spoil the gradients of peaked or huge scores. `merged` are results over
    more keys than these, to use in their place. With `keep_wide`, dq, dk and dv stay in the dtype of the sums.
    """
    tiling, scale = Tiling(q, v, geometry, options), scale_of(q, options)
    dense_masks = [term.tensors[0] for term in geometry.program if term.kind == DENSE]
    wanted = zip([options.bias, *dense_masks], [bias_grad, *dense_grads], strict=True)
    biases = [bias if needed else None for bias, needed in wanted]

    dq = q.new_zeros(q.shape, dtype=tiling.dtype if keep_wide else q.dtype)
    dk, dv = (tensor.new_zeros(tensor.shape, dtype=tiling.dtype) for tensor in (k, v))
    dbiases = [None if bias is None else bias.new_zeros(bias.shape, dtype=tiling.dtype) for bias in biases]
    dsink = q.new_zeros(q.shape[2], dtype=tiling.dtype)

    for tile in tiling:
        tile_q, tile_k = tile.load_queries(q).mul_(scale), tile.load_keys(k)
        weights, softcap_derivative, lse, keyless, sink_weight, _ = softmax(
            tile, tile_q, tile_k, options, with_derivative=True
        )
        if merged is not None:
            share = lse.minus(Lse.of(tile.results_of(merged))).exp_().masked_fill_(keyless, 0)
            zero_hidden(tile, weights.mul_(share))
            sink_weight = None if sink_weight is None else sink_weight * share
        dropped = dropped_cells(tile, options)
        # A query without keys may hold anything, and so may the gradients of its results.
        tile_q.masked_fill_(keyless, 0)
        tile_dout = tile.load_queries(dout).masked_fill_(keyless, 0)
        tile.add_to_keys(dv, sum_visible(tile, tile.sum_over_queries, drop(weights, dropped, options), tile_dout))

        # dscores = weights * (dweights - sum(weights * dweights) + dlse)
        dscores = zero_hidden(tile, drop(tile.dot(tile_dout, tile.load_keys(v)), dropped, options).mul_(weights))
        delta = dscores.sum(3) if merged is None else delta_of(merged.map(tile.queries_of), tile_dout)
        row_term = delta.unsqueeze(3).neg_()
        if dlse is not None:
            row_term += tile.queries_of(dlse.unsqueeze(3))
        zero_hidden(tile, dscores.addcmul_(weights, row_term.masked_fill_(keyless, 0)))

        if sink_weight is not None:
            crop(dsink, tile.strip.heads).add_((sink_weight * row_term).sum((0, 2, 3)))
        for dbias in dbiases:
            if dbias is not None:
                for whole, part in tile.cell_pairs(four_axes(dbias), dscores):
                    whole.add_(part.sum_to_size(whole.shape))
        if softcap_derivative is not None:
            dscores.mul_(zero_hidden(tile, softcap_derivative.masked_fill_(keyless, 0)))
        tile_dq = tile.sum_over_keys(dscores, finite_part(tile, tile_k)).mul_(scale)
        tile.queries_of(dq).copy_(tile_dq.masked_fill_(keyless, 0))
        tile.add_to_keys(dk, tile.sum_over_queries(dscores, finite_part(tile, tile_q)))

    dbias, *ddense = (
        None if bias is None or total is None else total.to(bias.dtype)
        for bias, total in zip(biases, dbiases, strict=True)
    )
    dsinks = _share_among(options.sinks, dsink) if sinks_grad and options.sinks is not None else None
    return Gradients(dq, dk.to(dq.dtype), dv.to(dq.dtype), dbias, dsinks, ddense)


def _share_among(sinks: Tensor, dsink: Tensor) -> Tensor:
    """The gradient of each sink, from that of the log of each head's sum of them."""
    table = head_table(sinks, dsink.dtype)
    shares = table.softmax(0).masked_fill_(table == -torch.inf, 0)
    return (shares * dsink).to(sinks.dtype).reshape(sinks.shape).contiguous()
