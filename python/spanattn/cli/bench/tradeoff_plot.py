"""Error against speed, with a colour for each mask and a shape for each precision."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from spanattn.cli.files import writing

if TYPE_CHECKING:
    from spanattn.cli.bench.tradeoffs import Tradeoff


def write_plot(path: Path, rows: Sequence["Tradeoff"], title: str) -> None:
    """Each group of the file's inputs is one point of each series."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
    axes = figure.add_subplot()
    names = list(dict.fromkeys(row.mask for row in rows))
    for name, precision in dict.fromkeys((row.mask, row.precision) for row in rows):
        series = [row for row in rows if (row.mask, row.precision) == (name, precision)]
        axes.scatter(
            [row.speed_up for row in series],
            [row.error for row in series],
            color=f"C{names.index(name)}",
            marker="o" if precision == "full" else "^",
            label=f"{name}, {precision}",
        )
    axes.set(xlabel="times as fast as dense attention in full precision", ylabel="relative L2 error", axisbelow=True)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.grid(color="#e8ebf0")
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    with writing(path):
        figure.savefig(path, format="png")
