"""Evaluates a mask cell by cell with PyTorch operations, on any device and without waiting for it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from spanattn.masks._bits import Bits
from spanattn.masks._geometry import Extent, Geometry, Part
from spanattn.masks._terms import AND, BAND, BITS, BLOCKS, DENSE, DOCUMENTS, INDICES, OR, SPANS, TOP_LEFT, Term

T = TypeVar("T")


class Strip(NamedTuple):
    """Some queries, in some batch rows and heads."""

    batch: range
    heads: range
    queries: range


class Rows(NamedTuple):
    """Where a strip's queries stand. Each is int64 and broadcasts to `[batch, 1, queries, 1]`; keys count tokens."""

    sequence: Tensor  # the batch row, or the index among packed sequences; any number outside every sequence
    position: Tensor  # inside the sequence
    key_origin: Tensor  # the sequence's first key, which may lie outside a call that is a part
    key_begin: Tensor
    key_end: Tensor  # equal to key_begin outside every sequence
    diagonal: Tensor  # the key that lines up with the query when their sequence's ends do


class Spans(NamedTuple):
    """In each query `i` from `q_begin` to `q_end`, a span keeps the keys from `left` to `right`, and at least one.

    An edge that slants lies `i` keys further on. Each field is `[N]`; without kinds nothing slants.
    """

    q_begin: Tensor
    q_end: Tensor
    left: Tensor
    right: Tensor
    left_slants: Tensor
    right_slants: Tensor


class Raster:
    """A geometry whose tensors lie on `device`, clamped to the extent. Only the offsets count the whole's tokens."""

    def __init__(self, geometry: Geometry, extent: Extent, device: torch.device) -> None:
        self.geometry, self.extent, self.device = geometry, extent, device
        self.part = part = geometry.part or Part.all_of(extent)
        self.q_offsets = _clamped_offsets(geometry.q_offsets, part.whole.queries)
        self.k_offsets = _clamped_offsets(geometry.k_offsets, part.whole.keys)
        self.has_layout = any(t is not None for t in (geometry.q_offsets, geometry.q_lengths, geometry.k_lengths))
        self.spans = {n: _spans(term, part) for n, term in enumerate(geometry.program) if term.kind == SPANS}
        self.documents = {n: numbered(term) for n, term in enumerate(geometry.program) if term.kind == DOCUMENTS}
        # One for each dense term, boolean or additive, in the program's order.
        self.dense_masks = [map_of(term) for term in geometry.program if term.kind == DENSE]

    def visible(self, queries: range, keys: range) -> Tensor:
        """Booleans `[B or 1, H or 1, len(queries), len(keys)]`. The ranges' steps may exceed 1."""
        strip = Strip(range(self.extent.batch), range(self.extent.heads), queries)
        return self.visible_in(strip, self.rows(strip), keys)

    def visible_in(self, strip: Strip, rows: Rows, keys: range) -> Tensor:
        """As `visible`, for the strip's batch rows and heads alone."""
        key = self.arange(keys)

        def cells(index: int, term: Term) -> Tensor:
            if term.kind == BAND:
                return in_band(term, rows, key)
            if term.kind == INDICES:
                return listed(crop(map_of(term), strip.batch, strip.queries).transpose(1, 2).long(), keys)
            if term.kind == SPANS:
                return _cover(self.spans[index], strip.queries, keys, has_kinds=term.tensors[2] is not None)
            if term.kind == BLOCKS:
                block_queries, block_keys, _ = term.numbers
                whole, columns = self.in_whole(strip), shifted(keys, self.part.keys.start)
                first = columns[0] // block_keys
                keep = crop(map_of(term), whole.batch, whole.heads)[..., first : columns[-1] // block_keys + 1]
                keep = keep.index_select(2, self.arange(whole.queries) // block_queries)
                return keep.index_select(3, self.arange(columns) // block_keys - first)
            if term.kind == DOCUMENTS:
                numbers, own = crop(self.documents[index], strip.batch), self.arange(self.in_whole(strip).queries)
                return numbers[:, None, own, None] == numbers[:, None, None, key + self.part.keys.start]
            if term.kind == BITS:
                whole = self.in_whole(strip)
                bits = bits_of(term, whole.batch, whole.heads)
                return bits.cells(self.arange(whole.queries), shifted(keys, self.part.keys.start))
            if term.kind == DENSE:
                return shown_by(crop(map_of(term), *strip, keys))
            raise ValueError(f"the mask has a term of kind {term.kind}, which portable does not support")

        visible = (key >= rows.key_begin) & (key < rows.key_end)
        if self.geometry.program and strip.queries and keys:
            visible = visible & evaluate(self.geometry.program, cells, torch.bitwise_and, torch.bitwise_or)
        return visible.expand(-1, -1, len(strip.queries), len(keys))

    def in_whole(self, strip: Strip) -> Strip:
        heads, queries = shifted(strip.heads, self.part.heads.start), shifted(strip.queries, self.part.queries.start)
        return Strip(strip.batch, heads, queries)

    def rows(self, strip: Strip) -> Rows:
        rows = self._whole_rows(self.in_whole(strip))
        if self.geometry.part is None:
            return rows
        origin, begin, end, diagonal = (key - self.part.keys.start for key in rows[2:])
        return Rows(*rows[:2], origin, begin.clamp(0, self.extent.keys), end.clamp(0, self.extent.keys), diagonal)

    def _whole_rows(self, strip: Strip) -> Rows:
        query = self.arange(strip.queries).view(1, 1, -1, 1)
        if self.q_offsets is not None and self.k_offsets is not None:
            following = torch.searchsorted(self.q_offsets, query, right=True)
            # Before the first offset and past the last, both ends are one offset: a sequence without keys.
            first, last = (following - 1).clamp(min=0), following.clamp(max=len(self.q_offsets) - 1)
            q_begin, q_end = self.q_offsets[first], self.q_offsets[last]
            key_begin, key_end = self.k_offsets[first], self.k_offsets[last]
            return Rows(first, query - q_begin, key_begin, key_begin, key_end, query - q_end + key_end)
        q_length = self._lengths(self.geometry.q_lengths, strip.batch, self.part.whole.queries)
        k_length = self._lengths(self.geometry.k_lengths, strip.batch, self.part.whole.keys)
        sequence = self.arange(strip.batch).view(-1, 1, 1, 1)
        key_begin, key_end = query.new_zeros(1, 1, 1, 1), k_length * (query < q_length)
        return Rows(sequence, query, key_begin, key_begin, key_end, query - q_length + k_length)

    def arange(self, indices: range) -> Tensor:
        stop = indices.start + len(indices) * indices.step
        return torch.arange(indices.start, stop, indices.step, dtype=torch.int64, device=self.device)

    def _lengths(self, lengths: Tensor | None, batch: range, tokens: int) -> Tensor:
        if lengths is None:
            return torch.full((1, 1, 1, 1), tokens, dtype=torch.int64, device=self.device)
        return crop(lengths, batch).long().clamp(0, tokens).view(-1, 1, 1, 1)


def to_dense(geometry: Geometry, extent: Extent, device: torch.device) -> Tensor:
    """Booleans `[B or 1, H or 1, Sq, Sk]`."""
    return Raster(geometry, extent, device).visible(range(extent.queries), range(extent.keys)).contiguous()


def evaluate(
    program: Sequence[Term], leaf: Callable[[int, Term], T], both: Callable[[T, T], T], either: Callable[[T, T], T]
) -> T:
    """Runs a postfix program that is not empty. `leaf` gets each operand and its index in the program."""
    stack: list[T] = []
    for index, term in enumerate(program):
        if term.kind in (AND, OR):
            stack.append((both if term.kind == AND else either)(stack.pop(), stack.pop()))
        else:
            stack.append(leaf(index, term))
    return stack.pop()


def in_band(band: Term, rows: Rows, key: Tensor) -> Tensor:
    lower, upper, align = band.numbers
    diagonal = rows.key_origin + rows.position if align == TOP_LEFT else rows.diagonal
    return (key >= diagonal + lower) & (key <= diagonal + upper)


def listed(lists: Tensor, keys: range) -> Tensor:
    """Entries that are none of the keys go to a spare column."""
    offset = lists - keys.start
    column = torch.where((offset >= 0) & (offset % keys.step == 0), offset // keys.step, len(keys)).clamp(max=len(keys))
    return lists.new_zeros((*lists.shape[:3], len(keys) + 1), dtype=torch.bool).scatter_(3, column, True)[..., :-1]


def shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by, indices.step)


def four_axes(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())]


def map_of(term: Term) -> Tensor:
    """The tensor of a blocks, dense, indices or documents term, with four axes."""
    tensor = term.tensors[0]
    assert tensor is not None
    return four_axes(tensor)


def bits_of(term: Term, batch: range, heads: range) -> Bits:
    regions, records = term.tensors
    assert regions is not None
    assert records is not None
    return Bits(crop(four_axes(regions), batch, heads), records)


def crop(tensor: Tensor, *ranges: range) -> Tensor:
    """A view of the given part of the leading axes. An axis of one element broadcasts, so it stays."""
    parts = zip(ranges, tensor.shape, strict=False)
    return tensor[tuple(slice(None) if size == 1 else slice(r.start, r.stop, r.step) for r, size in parts)]


def shown_by(dense_mask: Tensor) -> Tensor:
    if dense_mask.dtype == torch.bool:
        return dense_mask
    # Negated so that NaN hides nothing, and reaches the result.
    return ~(dense_mask <= torch.finfo(dense_mask.dtype).min)


def _clamped_offsets(offsets: Tensor | None, tokens: int) -> Tensor | None:
    return None if offsets is None else offsets.long().clamp(0, tokens).cummax(0).values


def numbered(documents: Term) -> Tensor:
    """Each token's document, `[B or 1, tokens]`, counted from 0 in its batch row."""
    ids = map_of(documents)[0, 0]
    return torch.cat([ids[:, :1] != ids[:, :1], ids[:, 1:] != ids[:, :-1]], 1).cumsum(1)


def _spans(term: Term, part: Part) -> Spans:
    q_ranges, k_ranges, kinds = term.tensors
    assert q_ranges is not None
    assert k_ranges is not None
    q_begin, q_end = (q_ranges.long().clamp(0, part.whole.queries) - part.queries.start).unbind(1)
    k_begin, k_end = (k_ranges.long().clamp(0, part.whole.keys) - part.keys.start).unbind(1)
    kinds = torch.zeros_like(q_begin) if kinds is None else kinds
    causal, inverse = kinds & 1 != 0, kinds & 2 != 0
    width = k_end - k_begin
    first = torch.where(causal, q_begin.maximum(q_end - width), q_begin)
    end = torch.where(inverse, q_end.minimum(q_begin + width), q_end)
    empty = (width <= 0) | (end <= first) | (causal & inverse & (q_end - q_begin > width))
    left, right = k_begin - inverse * q_begin, k_end - causal * (q_end - 1)
    return Spans(first, torch.where(empty, first, end), left, right, inverse, causal)


def _cover(spans: Spans, queries: range, keys: range, has_kinds: bool) -> Tensor:
    """The cells that have passed more left edges than right ones, in time N + cells."""
    if has_kinds and queries.step != keys.step:
        # Such a grid's cells share no diagonals.
        return torch.cat([_cover(spans, range(i, i + 1, keys.step), keys, has_kinds) for i in queries])
    first, end = (_index_from(query, queries).repeat(2) for query in (spans.q_begin, spans.q_end))
    edges, slants = torch.cat([spans.left, spans.right]), torch.cat([spans.left_slants, spans.right_slants])
    ones = torch.ones_like(spans.left, dtype=torch.int32)
    signs = torch.cat([ones, -ones])
    width = len(keys) + 1
    size = (len(queries) + 1) * width

    def runs(begins: Tensor, ends: Tensor, stride: int) -> Tensor:
        """Each edge's sign in a flat table of the cells, at every `stride`th place from its begin to its end."""
        changes = signs.new_zeros(-(-size // stride) * stride)
        changes.index_add_(0, begins, signs).index_add_(0, ends, -signs)
        return changes.view(-1, stride).cumsum_(0).view(-1)[:size]

    column = _index_from(edges, keys)
    if not has_kinds:
        crossings = runs(first * width + column, end * width + column, width)
    else:
        # A slanting edge counts in the first column until it enters the keys, and then follows a diagonal.
        shift = -((keys.start - queries.start - edges) // keys.step)
        enters = torch.where(slants, (-shift).clamp(first, end), end)
        leaves = (len(keys) - shift).clamp(enters, end)
        column = column * ~slants
        crossings = runs(first * width + column, enters * width + column, width)
        begins, ends = ((row * (width + 1) + shift).clamp(0, size - 1) for row in (enters, leaves))
        crossings += runs(begins, ends, width + 1)
    return crossings.view(-1, width).cumsum_(1)[:-1, :-1] > 0


def _index_from(values: Tensor, grid: range) -> Tensor:
    """The index of the first point of the grid at or after each value, or the grid's length."""
    return ((values + (grid.step - 1 - grid.start)) // grid.step).clamp(0, len(grid))
