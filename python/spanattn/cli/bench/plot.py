"""The benchmark as a chart: for each row, spanattn's bar above its fastest peer's."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from spanattn.cli.bench.results import Race
from spanattn.cli.files import writing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OUR_COLOR, _PEER_COLOR, _INK, _FAINT_INK = "#1f5fbf", "#b4bcc8", "#1c2430", "#5b6675"
_EIGHT_BIT_COLOR = "#e0902a"
_AXIS_LABELS = {"µs": "µs a call (lower is better)", "GB/s": "GB/s of cache read"}
_ROW = 0.76  # the share of a row's height that its bars fill


def write_plot(path: Path, races: Sequence[Race], title: str) -> None:
    """Draws rows that have been timed, with a panel for each unit."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = {unit: [row for row in races if row.unit == unit] for unit in dict.fromkeys(row.unit for row in races)}
    has_eight_bits = any(row.eight_bit_gain for row in races)
    bars = 3 if has_eight_bits else 2
    figure = Figure(figsize=(8, 0.7 + 0.18 * bars * len(races) + 0.6 * len(panels)), dpi=150, layout="constrained")
    grid = figure.add_gridspec(len(panels), height_ratios=[len(rows) for rows in panels.values()])
    for index, (unit, rows) in enumerate(panels.items()):
        _draw_panel(figure.add_subplot(grid[index]), rows, _AXIS_LABELS.get(unit, unit), _ROW / bars)
    figure.suptitle(title, x=0.01, ha="left", fontsize=11, fontweight="bold", color=_INK)
    legend = [Patch(color=_OUR_COLOR, label="spanattn")]
    if has_eight_bits:
        legend.insert(0, Patch(color=_EIGHT_BIT_COLOR, label="spanattn in 8 bits (approximate)"))
    if any(row.best_peer() for row in races):
        legend.append(Patch(color=_PEER_COLOR, label="fastest peer"))
    figure.legend(handles=legend, loc="outside lower right", ncols=3, frameon=False, fontsize=9)
    with writing(path):
        figure.savefig(path, format="png")


def _bars_of(row: Race) -> Iterator[tuple[float, str, str]]:
    """The speed, colour and remark of each, from the top."""
    peer, ratio = row.best_peer() or (None, 0.0)

    def lead(gain: float) -> str:
        return f"{gain * ratio:.2f}\N{MULTIPLICATION SIGN}" if peer else ""

    if row.eight_bit_gain:
        yield row.eight_bits.speed or 0.0, _EIGHT_BIT_COLOR, lead(row.eight_bit_gain)
    yield row.ours.speed or 0.0, _OUR_COLOR, lead(1)
    if peer:
        yield row.outcomes[peer].speed or 0.0, _PEER_COLOR, peer


def _draw_panel(axes: "Axes", rows: Sequence[Race], axis_label: str, thickness: float) -> None:
    for position, row in enumerate(rows):
        bars = list(_bars_of(row))
        for n, (speed, color, remark) in enumerate(bars):
            drawn = axes.barh(position + (n - (len(bars) - 1) / 2) * thickness, speed, thickness, color=color)
            label = f"{speed:,.{0 if speed >= 100 else 1}f}  {remark}"
            axes.bar_label(drawn, [label], padding=3, fontsize=7.5, color=_FAINT_INK if color == _PEER_COLOR else _INK)
    mixed = len({row.backend for row in rows}) > 1
    labels = [row.label + (" (portable)" if mixed and row.backend == "portable" else "") for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=9, color=_INK, parse_math=False)
    axes.set_ylim(len(rows) - 0.45, -0.55)
    axes.margins(x=0.14)
    axes.set_xlabel(axis_label, fontsize=9, color=_FAINT_INK)
    axes.tick_params(length=0)
    axes.tick_params(axis="x", labelsize=8, labelcolor=_FAINT_INK)
    axes.grid(axis="x", color="#e8ebf0")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
