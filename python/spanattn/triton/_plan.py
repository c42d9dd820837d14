"""Turns a mask into the kernels' plans, on the device. Only one that is too large to keep waits for it."""

from collections.abc import Iterable, Iterator
from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn._runtime.streams import is_capturing
from spanattn.masks._geometry import Extent, Geometry, Part
from spanattn.masks._raster import numbered
from spanattn.masks._terms import BOTTOM_RIGHT, TOP_LEFT, UNBOUNDED
from spanattn.portable._findings import rising
from spanattn.triton import _launch
from spanattn.triton._lists_kernel import lists_kernel
from spanattn.triton._pattern import Painter, split
from spanattn.triton._reach import reaches_of
from spanattn.triton._records import Axis, Cells, Config, Pattern, Plan, Sequences, Table

# A pattern whose plan would take more is planned and run in slabs of own tokens, at every call.
_MOST_PLAN_BYTES = 1 << 29
# Own tokens that share a reach: enough to fill a GPU, and few enough to follow a diagonal.
_STRETCH_TOKENS = 1 << 14


@cache
def absent(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Stands for a table that a mask lacks, so that one kernel serves every mask. It has no memory."""
    return torch.empty(0, dtype=dtype, device=device)


def tensors_of(record: object) -> list[Tensor]:
    if isinstance(record, tuple):
        return [tensor for field in record for tensor in tensors_of(field)]
    return [record] if isinstance(record, Tensor) and record.numel() else []


def _cut(tokens: range, length: int) -> list[range]:
    return [tokens[begin : begin + length] for begin in range(0, len(tokens), length)]


class Planner:
    def __init__(self, geometry: Geometry, extent: Extent, device: torch.device, config: Config) -> None:
        self._geometry, self._extent, self._device, self._config = geometry, extent, device, config
        self._bands, self._documents, self._pattern = split(geometry.program)
        self._painter = None
        self._tokens = self._slab = extent.keys if config.owns_keys else extent.queries
        if self._pattern and all(extent):
            self._painter = Painter(geometry._replace(program=self._pattern), extent, device, config)
            self._slab = self._largest_slab(self._painter, self._painter.others)

    @property
    def is_worth_keeping(self) -> bool:
        """Whether there is one plan, and it takes work on the device."""
        has_layout = any(tensor is not None for tensor in self._geometry[:4])
        return 0 < self._tokens <= self._slab and (has_layout or bool(self._documents) or self._painter is not None)

    def __iter__(self) -> Iterator[Plan]:
        own, nothing = range(self._tokens), absent(torch.int32, self._device)
        pattern = Pattern(lists=nothing, job=0, head=0, has_bits=0, bits=Cells(nothing, 0, 0, 0, 0), grain=1)
        if (painter := self._painter) is None:
            if own:
                yield Plan(self._sequences(own), pattern)
            return
        for stretch, others in self._stretches(painter, own):
            for slab in _cut(stretch, self._largest_slab(painter, others)):
                yield self._with_lists(Plan(self._sequences(slab), pattern), painter, slab, others)

    def _largest_slab(self, painter: Painter, others: range) -> int:
        row_bytes = painter.bits_bytes(others) + 4 * self._extent.batch * painter.heads * painter.count_tiles(others)
        return max(_MOST_PLAN_BYTES // row_bytes, 1) * self._config.own

    def _stretches(self, painter: Painter, own: range) -> Iterable[tuple[range, range]]:
        """With the other tokens to draw for each. Drawing them all would take far longer than one wait."""
        if len(own) <= self._slab or not painter.has_bits or is_capturing(self._device):
            return [(own, painter.others)]
        stretches, part = _cut(own, _STRETCH_TOKENS), self._geometry.part or Part.all_of(self._extent)
        reaches = reaches_of(stretches, self._sequences(own), self._pattern, part, self._config)
        return zip(stretches, map(painter.widened, reaches), strict=True)

    def _axes(self) -> tuple[Axis, Axis]:
        geometry = self._geometry
        part = geometry.part or Part.all_of(self._extent)
        is_padded = geometry.q_lengths is not None or geometry.k_lengths is not None

        def axis(offsets: Tensor | None, lengths: Tensor | None, tokens: range, total: int) -> Axis:
            if offsets is not None:
                edges = pad(pad(rising(offsets, total), (1, 0)), (0, 1), value=total)
            elif lengths is not None:
                edges = lengths.long().clamp(0, total).contiguous()
            elif is_padded:
                edges = torch.full((self._extent.batch,), total, dtype=torch.int64, device=self._device)
            else:
                edges = absent(torch.int64, self._device)
            return Axis(edges, tokens.start, len(tokens), total)

        queries = axis(geometry.q_offsets, geometry.q_lengths, part.queries, part.whole.queries)
        if (
            geometry.q_offsets is not None
            and geometry.q_offsets is geometry.k_offsets
            and part.whole.keys == queries.total
        ):
            keys = queries._replace(first=part.keys.start, tokens=len(part.keys))
        else:
            keys = axis(geometry.k_offsets, geometry.k_lengths, part.keys, part.whole.keys)
        return (keys, queries) if self._config.owns_keys else (queries, keys)

    def _sequences(self, tokens: range) -> Sequences:
        (own, other), tile = self._axes(), self._config.own
        is_packed = self._geometry.q_offsets is not None
        jobs_a_row, segments = -(-len(tokens) // tile), 0
        segment_of_job = first_job = absent(torch.int64, self._device)
        if is_packed:
            # A segment gets a job for each line of the grid that it reaches, and one more. Shapes bound their sum.
            segments = len(own.edges) - 1
            jobs_a_row += segments
            numbers = torch.arange(jobs_a_row, device=self._device)
            begins = (own.edges[:-1] - (own.first + tokens.start)).clamp_(0, len(tokens))
            first_job = begins // tile + numbers[:segments]
            segment_of_job = torch.searchsorted(first_job[1:], numbers, right=True)
        bands = [self._bands.get(align, (-UNBOUNDED, UNBOUNDED)) for align in (TOP_LEFT, BOTTOM_RIGHT)]
        from_begin, from_end = [(-upper, -lower) for lower, upper in bands] if self._config.owns_keys else bands
        return Sequences(
            own=own,
            other=other,
            is_padded=int(not is_packed and own.edges.numel() > 0),
            is_packed=int(is_packed),
            begin=tokens.start,
            end=tokens.stop,
            jobs=self._extent.batch * jobs_a_row,
            jobs_a_row=jobs_a_row,
            segments=segments,
            segment_of_job=segment_of_job,
            first_job=first_job,
            follows_grid=int(self._painter is not None),
            lower_from_begin=from_begin[0],
            upper_from_begin=from_begin[1],
            lower_from_end=from_end[0],
            upper_from_end=from_end[1],
            has_documents=int(bool(self._documents)),
            documents=self._document_ends(own, other),
        )

    def _document_ends(self, own: Axis, other: Axis) -> Table:
        if not self._documents:
            return Table(absent(torch.int64, self._device), 0, 0)
        numbers = reduce(torch.add, map(numbered, self._documents))  # it rises wherever any of them does
        rows = numbers[:, own.first : own.first + own.tokens].contiguous()
        ends = torch.stack([torch.searchsorted(numbers, rows, right=right) for right in (False, True)], 2)
        return Table.of((ends - other.first).flatten(1))

    def _with_lists(self, plan: Plan, painter: Painter, own: range, others: range) -> Plan:
        (sequences, pattern), (coverage, bits) = plan, painter.draw(own, others)
        lists = pattern.lists.new_empty((sequences.jobs, painter.heads, 2 + painter.count_tiles(others)))
        pattern = pattern._replace(lists=lists, job=lists.stride(0), head=lists.stride(1) if painter.heads > 1 else 0)
        if bits is not None:
            pattern = pattern._replace(has_bits=1, bits=bits, grain=painter.grain)
        plan = Plan(sequences, pattern)
        config = Config(self._config.own, self._config.other, warps=4, stages=1)
        launch = _launch.Launch(lists_kernel, sequences.jobs * painter.heads, (plan, Cells.of(coverage)), config)
        _launch.run(launch, self._device)
        return plan
