"""Both passes on the host: a validated call becomes the kernels' arguments."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanattn._runtime.key_sources import Pages
from spanattn._runtime.options import Options
from spanattn._runtime.results import Results
from spanattn._runtime.streams import Handoff
from spanattn.masks._geometry import Extent, Geometry
from spanattn.masks._terms import DENSE
from spanattn.portable._softmax import head_table
from spanattn.triton import _launch
from spanattn.triton._backward_kernels import TERMS_A_LOAD, Gradients, keys_kernel, queries_kernel
from spanattn.triton._forward_kernel import forward_kernel
from spanattn.triton._plan import Planner, absent, tensors_of
from spanattn.triton._records import (
    Cells,
    Config,
    Dropout,
    Heads,
    Inputs,
    Numbers,
    Outputs,
    Paging,
    Plan,
    RowTerms,
    Scoring,
    Spoiled,
    Table,
    Vectors,
)
from spanattn.triton._tiles import Kernel, Tile, tile_for, widths_for

_LOG2_E = math.log2(math.e)
_DROPOUT_STEPS = 1 << 16
# A scale that waits for the subtraction of the peak must keep the scores' order, and their infinities.
_LEAST_LATE_SCALE = 1e-30


class Problem(NamedTuple):
    """q, k and v may lack the batch axis."""

    q: Tensor
    k: Tensor
    v: Tensor
    geometry: Geometry
    extent: Extent
    options: Options
    pages: Pages | None
    architecture: str
    plans: dict[Any, Handoff] | None  # where a frozen mask keeps them
    spoiled: Sequence[Tensor]  # the queries and the keys that a bad value affects, if any can be bad

    @property
    def scale(self) -> float:
        scale = self.options.read_scale()
        return math.pow(self.q.shape[-1], -0.5) if scale is None else float(scale)

    @property
    def addends(self) -> list[Tensor]:
        masks = [term.tensors[0] for term in self.geometry.program if term.kind == DENSE]
        return [tensor for tensor in (self.options.bias, *masks) if tensor is not None and tensor.is_floating_point()]

    @property
    def changes_scores(self) -> bool:
        options = self.options
        return bool(self.addends or options.softcap or options.dropout_p) or options.alibi_slopes is not None


class _KeptPlan(Handoff):
    def __init__(self, plan: Plan, device: torch.device) -> None:
        super().__init__(tensors_of(plan), device)
        self.plan = plan


def forward(problem: Problem, results: Results, merges: bool) -> None:
    """Writes `results`, or merges into them."""
    # Only `lse_parts` can hold a peak that is not scaled yet.
    needs_scaled_peak = merges or results.lse_residual is not None or results.max_scores is not None
    config = _config(problem, "forward", needs_scaled_peak or problem.geometry.part is not None, merges=merges)
    sinks = problem.options.sinks
    logits = None if sinks is None else head_table(sinks, torch.float32).logsumexp(0)
    _run(forward_kernel, problem, config, logits, _outputs(results))


def forward_tile(problem: Problem) -> tuple[int, int]:
    config = _config(problem, "forward", needs_scaled_peak=False)
    return config.own, config.other


def backward(
    problem: Problem,
    results: Results,
    dout: Tensor,
    dlse: Tensor | None,
    targets: Sequence[Tensor],
    daddends: Sequence[Tensor],
    dsinks: Tensor | None,
    accumulates: bool,
) -> None:
    """Writes dq, dk and dv, or adds to them. It always adds to `daddends` and `dsinks`."""
    needs_scaled_peak = results.lse_parts is None or problem.geometry.part is not None
    of_queries, of_keys = (
        _config(problem, kernel, needs_scaled_peak, accumulates=accumulates) for kernel in ("queries", "keys")
    )
    terms = _new_row_terms(problem, of_keys.other)
    if dout.stride(-1) != 1:  # as that of a sum is; every job would load it one number at a time
        dout = dout.contiguous()
    dq, dk, dv = map(Vectors.of, targets)
    dlse_rows = None if dlse is None else Numbers.of(dlse.resolve_neg())
    gradients = Gradients(Vectors.of(dout.resolve_neg()), dq, dk, dv, dlse_rows, tuple(map(Cells.of, daddends)))
    _run(queries_kernel, problem, of_queries, _outputs(results), gradients, terms)
    halves = [replace(of_keys, writes_dv=False), replace(of_keys, writes_dk=False)] if of_keys.is_split else [of_keys]
    for config in halves:
        _run(keys_kernel, problem, config, gradients._replace(dlse=None, daddends=()), terms)
    if dsinks is not None:
        assert problem.options.sinks is not None
        logits = head_table(problem.options.sinks, torch.float32)[:, None, :, None]
        weights = ((logits - terms.peak) * _LOG2_E - terms.log_total).exp2_()
        dsinks.sub_((weights * terms.delta).sum((1, 3)).view(dsinks.shape))


def _new_row_terms(problem: Problem, tile: int) -> RowTerms:
    """With room for the gaps between sequences, and for reading the last tile whole."""
    (batch, queries, _, heads), offsets, unit = problem.extent, problem.geometry.q_offsets, TERMS_A_LOAD.value
    length = (queries // unit + (1 if offsets is None else len(offsets) + 2)) * unit + tile
    rows = problem.q.new_empty((3, batch, heads, length), dtype=torch.float32)
    if problem.options.sinks is not None:  # their gradient sums over the gaps too
        rows.zero_()[0].fill_(torch.inf)
    peak, log_total, delta = rows.unbind()
    return RowTerms(peak, log_total, delta, heads * length, length)


def _run(kernel: Callable[..., None], problem: Problem, config: Config, *arguments: object) -> None:
    device = problem.q.device
    heads = problem.k.shape[-2] if config.owns_keys else problem.extent.heads
    if not heads:
        return
    inputs = _inputs(problem, config)
    if problem.spoiled:
        spoiled = Spoiled(1, Table.of(problem.spoiled[config.owns_keys].view(torch.uint8)))
    else:
        spoiled = Spoiled(0, Table(absent(torch.uint8, device), 0, 0))
    for plan in _plans(problem, config):
        programs = plan.sequences.jobs * heads
        _launch.run(_launch.Launch(kernel, programs, (inputs, plan, spoiled, *arguments), config), device)


def _plans(problem: Problem, config: Config) -> Iterable[Plan]:
    device, key = problem.q.device, ("triton", config.owns_keys, config.own, config.other)
    if problem.plans is not None and isinstance(kept := problem.plans.get(key), _KeptPlan):
        kept.receive()
        return [kept.plan]
    planner = Planner(problem.geometry, problem.extent, device, config)
    if problem.plans is None or not planner.is_worth_keeping:
        return planner
    (plan,) = planner
    if not (kept := _KeptPlan(plan, device)).is_captured:  # a graph writes it only when it is replayed
        problem.plans[key] = kept
    return [plan]


def _config(
    problem: Problem, kernel: Kernel, needs_scaled_peak: bool, merges: bool = False, accumulates: bool = False
) -> Config:
    q, changes_scores = problem.q, problem.changes_scores
    sizes = q.shape[-1], problem.v.shape[-1]
    scales_first = (
        needs_scaled_peak
        or changes_scores
        or problem.options.sinks is not None
        or problem.scale < _LEAST_LATE_SCALE
        or q.dtype == torch.float32
    )
    addend_bytes = sum(addend.itemsize for addend in problem.addends)
    tile = tile_for(problem.architecture, kernel, q.itemsize, max(sizes), changes_scores, addend_bytes)
    return _config_of(
        problem.architecture, tile, kernel, *sizes, scales_first, problem.pages is not None, merges, accumulates
    )


@lru_cache(maxsize=256)
def _config_of(
    architecture: str,
    tile: Tile,
    kernel: Kernel,
    head_size: int,
    value_size: int,
    scales_first: bool,
    is_paged: bool,
    merges: bool,
    accumulates: bool,
) -> Config:
    head_width, value_width = widths_for(architecture, head_size, value_size)
    return Config(
        *tile,
        owns_keys=kernel == "keys",
        head_size=head_size,
        value_size=value_size,
        head_width=head_width,
        value_width=value_width,
        scales_first=scales_first,
        is_paged=is_paged,
        merges=merges,
        accumulates=accumulates,
    )


def _inputs(problem: Problem, config: Config) -> Inputs:
    options, part, scale = problem.options, problem.geometry.part, problem.scale
    dropout = None
    if options.dropout_p:
        dropout = Dropout(options.dropout_seed, round(options.dropout_p * _DROPOUT_STEPS), 1 / (1 - options.dropout_p))
    scoring = Scoring(
        scale=scale,
        exponent_scale=_LOG2_E if config.scales_first else scale * _LOG2_E,
        softcap=float(options.softcap) or None,
        addends=tuple(Cells.of(addend.resolve_neg(), config.owns_keys) for addend in problem.addends),
        slopes=None if options.alibi_slopes is None else Table.of(options.alibi_slopes.resolve_neg()),
        dropout=dropout,
    )
    paging = None
    if (pages := problem.pages) is not None:
        paging = Paging(
            table=None if pages.table is None else Table.of(pages.table.resolve_neg()),
            first_slots=None if pages.first_slots is None else Table.of(pages.first_slots.resolve_neg()[:, None]),
            pages=problem.k.shape[0],
            page_size=problem.k.shape[1],
            capacity=pages.capacity(problem.k),
        )
    key_heads = problem.k.shape[-2]
    heads = Heads(key_heads, problem.extent.heads // key_heads, 0 if part is None else part.heads.start)
    q, k, v = (Vectors.of(tensor.resolve_neg()) for tensor in problem[:3])
    return Inputs(q, k, v, heads, scoring, paging)


def _outputs(results: Results) -> Outputs:
    def numbers(tensor: Tensor | None) -> Numbers | None:
        return None if tensor is None else Numbers.of(tensor)

    peak, log_total = (None, None) if results.lse_parts is None else results.lse_parts.unbind(-1)
    return Outputs(
        out=Vectors.of(results.out),
        lse=numbers(results.lse),
        peak=numbers(peak),
        log_total=numbers(log_total),
        out_residual=None if results.out_residual is None else Vectors.of(results.out_residual),
        weight_excess=numbers(results.weight_excess),
        lse_residual=numbers(results.lse_residual),
        max_scores=numbers(results.max_scores),
    )
