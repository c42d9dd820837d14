"""One row of the benchmark: checks every contender, then times those that are right."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import spanattn
from spanattn._runtime.options import Precision
from spanattn.cli.bench.peers import Peer
from spanattn.cli.bench.problem import Contender, Problem, Unit, Unsupported
from spanattn.cli.bench.reference import Reference
from spanattn.cli.bench.results import EIGHT_BITS, OURS, Outcome, Race
from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns

# A peer did not promise our accuracy, and is called wrong only when it is well outside it.
_PEER_LENIENCE = 2
_UNIT_NORMAL = "unit-normal"


@dataclass(frozen=True)
class _Entrant:
    contender: Contender
    stopwatch: Stopwatch


def race(name: str, problem: Problem, peers: Sequence[Peer], method: Method, tell: Callable[[str], None]) -> Race:
    """A contender's failure goes into its outcome. When spanattn's result is wrong, nothing is timed."""
    unit = problem.unit or ("TFLOP/s" if problem.q.is_cuda else "GFLOP/s")
    dtype = str(problem.q.dtype).removeprefix("torch.")
    row = Race(name, "bwd" if problem.backward else "fwd", str(problem.shape), dtype, unit)
    with torch.set_grad_enabled(problem.backward):
        reference = Reference(problem)
        row.checked_rows = "all" if reference.complete else "sampled"
        entrants: dict[str, _Entrant] = {}
        for who, prepare, tolerance in _field(problem, peers, reference.tolerance):
            tell(f"checking {who}")
            try:
                contender, error = _check(prepare, problem, reference)
                row.outcomes[who] = Outcome.checked(error, tolerance)
                if who == OURS:
                    row.backend = _backend(problem)
                if row.outcomes[who].status == "ok":
                    entrants[who] = _enter(contender, problem, method)
                if who == OURS and problem.q.is_cuda and not problem.backward:
                    row.extra_memory = _extra_memory(problem)
            except Unsupported as reason:
                row.outcomes[who] = Outcome("unsupported", note=str(reason))
            except Exception as exception:
                row.outcomes[who] = Outcome.failed(exception)
            if not row.passed:
                return row
        if problem.unit_normal is not None:  # it takes turns with the others, so that it meets the same clock
            twin = _ours(problem.unit_normal)
            twin.call()
            entrants[_UNIT_NORMAL] = _enter(twin, problem.unit_normal, method)
            row.outcomes[_UNIT_NORMAL] = Outcome("ok")
        _take_turns(row, entrants, method, tell)

    for who, entrant in entrants.items():
        outcome = row.outcomes[who]
        outcome.in_pytorch = any(peer.name == who and peer.in_pytorch for peer in peers)
        if outcome.status == "ok":
            outcome.ms = entrant.stopwatch.median_ms()
            outcome.speed = _speed(problem, unit, outcome.ms)
    if _UNIT_NORMAL in entrants:
        row.unit_normal_ms = row.outcomes.pop(_UNIT_NORMAL).ms
    return row


def _field(
    problem: Problem, peers: Sequence[Peer], tolerance: float
) -> Iterator[tuple[str, Callable[[Problem], Contender], float]]:
    yield OURS, _ours, tolerance
    if problem.precision == "8bit":
        yield EIGHT_BITS, _ours_in_eight_bits, problem.eight_bit_tolerance
    for peer in peers:
        yield peer.name, peer.preparer_of(problem), tolerance * _PEER_LENIENCE


def _ours_in_eight_bits(problem: Problem) -> Contender:
    if problem.backward or _explain(problem, "8bit").precision != "8bit":
        raise Unsupported("no 8-bit kernel serves this call, or none would be faster")
    return _ours(problem, "8bit")


def _ours(problem: Problem, precision: Precision = "full") -> Contender:
    (q, k, v), kept_mask = _inputs(problem), None if problem.replans else problem.frozen_mask()
    options = _options(problem)
    if problem.chunks > 1:
        ks, vs = problem.key_chunks()
        return Contender(lambda: spanattn.chunked_attention(q, ks, vs, backend=problem.backend, precision=precision))

    def call() -> torch.Tensor:
        mask = problem.pattern.mask() if problem.replans else kept_mask
        return spanattn.attention(q, k, v, mask, return_lse=False, precision=precision, **options)

    return Contender(call)


def _inputs(problem: Problem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    cache = problem.stored or problem
    return problem.q, cache.k, cache.v


def _options(problem: Problem) -> dict[str, Any]:
    options = {name: getattr(problem, name) for name in ("scale", "dropout_p", "deterministic", "backend")}
    return options if problem.stored is None else options | problem.stored.keywords


def _explain(problem: Problem, precision: Precision) -> spanattn.Explanation:
    return spanattn.explain(*_inputs(problem), problem.pattern.mask(), precision=precision, **_options(problem))


def _backend(problem: Problem) -> str:
    explanation = _explain(problem, "full")
    return explanation.backward_backend if problem.backward else explanation.backend


def _check(prepare: Callable[[Problem], Contender], problem: Problem, reference: Reference) -> tuple[Contender, float]:
    contender = prepare(problem)
    # Each library drops other cells, so results can only be compared without dropout.
    checked = prepare(replace(problem, dropout_p=0.0)) if problem.dropout_p else contender
    with checked.context():
        out = checked.arrange(checked.call())
        inputs = (problem.q, problem.k, problem.v)
        results = torch.autograd.grad(out, inputs, reference.dout) if problem.backward else (out,)
    return contender, reference.error(results)


def _enter(contender: Contender, problem: Problem, method: Method) -> _Entrant:
    with contender.context():
        step: Callable[[], object] = contender.call
        if problem.backward:
            out = contender.call()
            inputs = (problem.q, problem.k, problem.v)
            step = partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
        if problem.dropout_p:  # the check ran another kernel
            step()
        return _Entrant(contender, Stopwatch(step, problem.q.device, method))


def _take_turns(row: Race, entrants: dict[str, _Entrant], method: Method, tell: Callable[[str], None]) -> None:
    for who in shuffled_turns(list(entrants), method):
        if row.outcomes[who].status == "ok":
            tell(f"timing {who}")
            try:
                with entrants[who].contender.context():
                    entrants[who].stopwatch.take_turn()
            except Exception as exception:
                row.outcomes[who] = Outcome.failed(exception)


def _extra_memory(problem: Problem) -> float:
    call = _ours(replace(problem, replans=False)).call
    call()  # makes the plan, which the mask keeps
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = call()
    extra: int = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes
    return extra / (problem.q.nbytes + problem.k.nbytes + problem.v.nbytes)


def _speed(problem: Problem, unit: Unit, ms: float) -> float:
    if unit == "µs":
        return ms * 1e3
    if unit == "GB/s":
        return problem.cache_bytes() / ms / 1e6
    return problem.operations() / ms / (1e9 if unit == "TFLOP/s" else 1e6)
