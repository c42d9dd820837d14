"""The keys that a strip may see, as far as the host can tell without waiting for a device."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from spanattn.masks._raster import Raster, Spans, Strip, bits_of, crop, evaluate, map_of, shown_by
from spanattn.masks._terms import BAND, BITS, BLOCKS, DOCUMENTS, SPANS, SQUARE, TOP_LEFT, Term

# Hiding a gap this narrow costs less than the operations of one more run.
_WIDEST_BRIDGED_GAP = 64

Interval = tuple[int, int]  # half-open


class _Hulls(NamedTuple):
    """Intervals of the key axis that hold the strip's sequences, and its diagonals under either alignment."""

    keys: Interval
    bottom_right: Interval
    top_left: Interval


def key_runs(raster: Raster, strip: Strip) -> list[range]:
    """Sorted, disjoint ranges that hold every key which some query of the strip sees."""
    on_host = raster.device.type == "cpu"
    hulls = _measured_hulls(raster, strip) if on_host and raster.has_layout else _hulls_from_shapes(raster, strip)
    if hulls is None:
        return []

    def reach(index: int, term: Term) -> list[Interval]:
        if term.kind == BAND:
            lower, upper, align = term.numbers
            begin, end = hulls.top_left if align == TOP_LEFT else hulls.bottom_right
            return [(begin + lower, end + upper)] if lower <= upper else []
        if not on_host:
            return [hulls.keys]
        if term.kind == SPANS:
            return _span_reach(raster.spans[index], strip.queries)
        if term.kind == BLOCKS:
            block_queries, block_keys, _ = term.numbers
            batch, heads, queries = raster.in_whole(strip)
            block_rows = range(queries[0] // block_queries, queries[-1] // block_queries + 1)
            columns = _true_columns(crop(map_of(term), batch, heads, block_rows), block_keys)
            return [_in_part(raster, interval) for interval in columns]
        if term.kind == DOCUMENTS:
            batch, _, queries = raster.in_whole(strip)
            numbers = crop(raster.documents[index], batch)
            begin = int(torch.searchsorted(numbers, numbers[:, queries[0], None].contiguous()).min())
            end = int(torch.searchsorted(numbers, numbers[:, queries[-1], None].contiguous(), right=True).max())
            return [_in_part(raster, (begin, end))]
        if term.kind == BITS:
            batch, heads, queries = raster.in_whole(strip)
            rows = raster.arange(range(queries[0] // SQUARE, queries[-1] // SQUARE + 1))
            touched = bits_of(term, batch, heads).touched(
                rows, raster.arange(range(-(-raster.part.whole.keys // SQUARE)))
            )
            return [_in_part(raster, interval) for interval in _true_columns(touched, SQUARE)]
        shown = shown_by(crop(map_of(term), *strip))
        return _true_columns(shown, raster.extent.keys if shown.shape[3] == 1 else 1)

    intervals = [hulls.keys]
    if raster.geometry.program:
        intervals = _intersection(intervals, evaluate(raster.geometry.program, reach, _intersection, _union))
    runs: list[range] = []
    for begin, end in intervals:
        bridged = runs and begin - runs[-1].stop <= _WIDEST_BRIDGED_GAP
        runs.append(range(runs.pop().start if bridged else begin, end))
    return runs


def _measured_hulls(raster: Raster, strip: Strip) -> _Hulls | None:
    rows = raster.rows(strip)
    columns = (rows.key_begin, rows.key_end, rows.diagonal, rows.key_origin + rows.position)
    table = torch.stack(torch.broadcast_tensors(*columns), -1).view(-1, len(columns))
    table = table[table[:, 0] < table[:, 1]]
    if not len(table):
        return None
    least, most = (extreme.tolist() for extreme in table.aminmax(dim=0))
    return _Hulls((least[0], most[1]), (least[2], most[2] + 1), (least[3], most[3] + 1))


def _hulls_from_shapes(raster: Raster, strip: Strip) -> _Hulls | None:
    offsets, keys = raster.geometry.q_offsets, raster.extent.keys
    if not keys or (offsets is not None and len(offsets) < 2):
        return None
    bottom_right, top_left = _whole_diagonals(raster, raster.in_whole(strip).queries)
    return _Hulls((0, keys), _in_part(raster, bottom_right), _in_part(raster, top_left))


def _whole_diagonals(raster: Raster, rows: range) -> tuple[Interval, Interval]:
    geometry, (_, queries, keys, _) = raster.geometry, raster.part.whole
    begin, end = rows.start, rows.stop
    cut_alike = geometry.q_offsets is geometry.k_offsets and geometry.q_lengths is geometry.k_lengths
    if cut_alike and queries == keys:
        return (begin, end), (begin, end)
    if geometry.q_offsets is not None:
        anywhere = (-queries, queries + keys)
        return anywhere, anywhere
    least_shift = (keys if geometry.k_lengths is None else 0) - queries
    most_shift = keys - (queries if geometry.q_lengths is None else 0)
    return (begin + least_shift, end + most_shift), (begin, end)


def _in_part(raster: Raster, keys: Interval) -> Interval:
    return keys[0] - raster.part.keys.start, keys[1] - raster.part.keys.start


def _span_reach(spans: Spans, queries: range) -> list[Interval]:
    first, end = spans.q_begin.clamp(min=queries.start), spans.q_end.clamp(max=queries.stop)
    reach = torch.stack([spans.left + spans.left_slants * first, spans.right + spans.right_slants * (end - 1)], 1)
    return _covered(reach[first < end].tolist(), times=1)


def _true_columns(cells: Tensor, column_width: int) -> list[Interval]:
    flags = torch.nn.functional.pad(cells.any((0, 1, 2)), (1, 1))
    edges = [edge * column_width for edge in flags.diff().nonzero().flatten().tolist()]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _intersection(first: list[Interval], second: list[Interval]) -> list[Interval]:
    return _covered(first + second, times=2)


def _union(first: list[Interval], second: list[Interval]) -> list[Interval]:
    return _covered(first + second, times=1)


def _covered(intervals: Iterable[Interval], times: int) -> list[Interval]:
    """What lies in at least so many of the intervals, as sorted and disjoint ones."""
    covered, depth, start = [], 0, 0
    for point, change in sorted(event for begin, end in intervals for event in ((begin, 1), (end, -1))):
        if depth == times and change < 0:
            covered.append((start, point))
        depth += change
        if depth == times and change > 0:
            start = point
    return covered
