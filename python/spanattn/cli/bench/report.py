"""The benchmark on a terminal: progress while it runs, tables at the end."""

from collections.abc import Callable, Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from spanattn.cli.bench.results import EIGHT_BITS, OURS, Outcome, Planning, Race

_HEADINGS = {"µs": "µs a call, host time included", "GB/s": "GB/s of cache read"}


class Tracker:
    """A progress bar on a terminal. Elsewhere, a line on stderr for each row, so that a cut-off log has its results."""

    def __init__(self, console: Console, rows: int) -> None:
        self._log = None if console.is_terminal else Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = SpinnerColumn(), BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
        description = TextColumn("{task.description}", markup=False)
        self._progress = Progress(*columns, description, console=console, transient=True, disable=bool(self._log))
        self._task = self._progress.add_task("", total=rows)

    def __enter__(self) -> "Tracker":
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.stop()

    def begin(self, name: str) -> Callable[[str], None]:
        """Returns a function to tell the row's steps to."""
        self._progress.update(self._task, description=name)
        return lambda step: self._progress.update(self._task, description=f"{name}: {step}")

    def end(self, row: Race | Planning) -> None:
        self._progress.advance(self._task)
        if self._log:
            outcomes = row.outcomes if isinstance(row, Race) else {OURS: row.ours}
            times = [
                f"{who} {f'{_number(outcome.ms)} ms' if outcome.ms else outcome.status}"
                for who, outcome in outcomes.items()
                if outcome.status != "unsupported"
            ]
            if isinstance(row, Race) and row.unit_normal_ms:
                times.insert(1, f"on unit-normal inputs {_number(row.unit_normal_ms)} ms")
            self._log.print(f"{row.label}: {', '.join(times)}")


def show(console: Console, races: Sequence[Race], plannings: Sequence[Planning]) -> None:
    for unit in dict.fromkeys(row.unit for row in races):
        console.print(_race_table([row for row in races if row.unit == unit], _HEADINGS.get(unit, unit)))
    if plannings:
        console.print(_planning_table(plannings))
    if races:
        rows = "every row" if all(row.checked_rows == "all" for row in races) else "sampled rows"
        console.print(f"error: relative L2 against float64, on {rows}", style="dim")
    if any(row.eight_bit_gain for row in races):
        console.print("8bit: spanattn's approximate call; x full: how many times as fast as its exact one", style="dim")
    for note, rows_with in groupby(races, lambda row: row.eight_bits.status == "unsupported" and row.eight_bits.note):
        if note:
            console.print(f"8bit is not timed on {', '.join(row.label for row in rows_with)}: {note}", style="dim")
    if any(row.unit_normal_ms for row in races):
        console.print("normal: spanattn's time for the same call on unit-normal inputs", style="dim")
    if any(row.extra_memory is not None for row in races):
        console.print("memory: forward's peak beyond its output and plan, as a share of the inputs", style="dim")
    outcomes = [(row.label, who, outcome) for row in races for who, outcome in row.outcomes.items()]
    for label, who, outcome in outcomes + [(row.label, OURS, row.ours) for row in plannings]:
        if outcome.status in ("wrong", "failed"):
            style = "red" if who in (OURS, EIGHT_BITS) else "yellow"
            console.print(f"{label}: {who} {outcome.status}: {outcome.note}", style=style, soft_wrap=True)


def _race_table(races: Sequence[Race], heading: str) -> Table:
    served = [
        (who, outcome) for row in races for who, outcome in row.outcomes.items() if outcome.status != "unsupported"
    ]
    columns: dict[str, list[Text | str]] = {"ms": [_number(row.ours.ms) for row in races]}
    if any(row.unit_normal_ms for row in races):
        columns["normal ms"] = [_number(row.unit_normal_ms) for row in races]
        columns["/ normal"] = [_optional(row.times_unit_normal, ".2f") for row in races]
    for who in dict.fromkeys(who for who, _ in served):
        columns[who] = [_speed(row.outcomes.get(who), "bold" if who == OURS else "") for row in races]
    if any(outcome.ms and outcome.in_pytorch for _, outcome in served):
        columns["x PyTorch"] = [_ratio(row.best_peer(pytorch_only=True)) for row in races]
    if any(outcome.ms and not outcome.in_pytorch and who not in (OURS, EIGHT_BITS) for who, outcome in served):
        columns["x best"] = [_ratio(row.best_peer()) for row in races]
    columns["error"] = [_optional(row.ours.error, ".1e") for row in races]
    if EIGHT_BITS in columns:
        columns["x full"] = [_optional(row.eight_bit_gain, ".2f") for row in races]
        columns["8bit error"] = [_optional(row.eight_bits.error, ".1e") for row in races]
    if any(row.extra_memory is not None for row in races):
        columns["memory"] = [_optional(row.extra_memory, ".1%") for row in races]
    return _table(heading, races, columns)


def _planning_table(rows: Sequence[Planning]) -> Table:
    columns: dict[str, list[Text | str]] = {
        "ms": [_number(row.ours.ms) if row.passed else _speed(row.ours) for row in rows],
        "plan bytes": [(f"{row.plan_bytes:,}" if row.plan_bytes else "no plan") if row.passed else "-" for row in rows],
        "spans": [_optional(row.spans, ",") for row in rows],
        "attention ms": [_number(row.attention_ms) for row in rows],
        "share": [_optional(row.share_of_attention, ".1%") for row in rows],
        "error": [_optional(row.ours.error, ".1e") for row in rows],
    }
    return _table("Planning", rows, columns)


def _table(title: str, rows: Sequence[Race | Planning], columns: dict[str, list[Text | str]]) -> Table:
    table = Table(
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    table.add_column("workload", overflow="fold")
    table.add_column("back end", overflow="fold")
    for heading in columns:
        table.add_column(heading, justify="right", overflow="fold")
    for row, *cells in zip(rows, *columns.values(), strict=True):
        table.add_row(Text(row.label), row.backend or "-", *cells)
    return table


def _speed(outcome: Outcome | None, style: str = "") -> Text:
    if outcome is None or outcome.status == "unsupported":
        return Text("-", "dim")
    return Text(_number(outcome.speed), style) if outcome.status == "ok" else Text(outcome.status, "red")


def _ratio(best: tuple[str, float] | None) -> Text:
    return Text("-", "dim") if best is None else Text(f"{best[1]:.2f}", "green" if best[1] >= 1 else "yellow")


def _number(value: float | None) -> str:
    """At least three digits, and no exponent."""
    if value is None:
        return "-"
    return f"{value:.{sum(value < limit for limit in (100, 10, 1, 0.1))}f}"


def _optional(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
