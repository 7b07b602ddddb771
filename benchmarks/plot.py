"""Draws speed against memory, one panel per race."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import is_fsdpc
from benchmarks.report import Record, title

_SPEED = "tokens_per_second_per_rank"


def plot(races: list[Record], path: Path) -> None:
    columns = min(len(races), 3)
    rows = -(-len(races) // columns)
    figure = Figure(figsize=(6 * columns, 4 * rows), layout="constrained")
    for index, race in enumerate(races):
        _panel(figure.add_subplot(rows, columns, index + 1), race)
    figure.savefig(path, dpi=150)


def _panel(axes: Axes, race: Record) -> None:
    frontier = []
    for row in race["contenders"]:
        name = row["contender"]
        if name == "floor":
            axes.axhline(row[_SPEED], color="gray", linestyle="--", label="no communication")
            axes.legend(loc="lower right", frameon=False)
        elif row["peak_bytes"] is not None:
            point = (row["peak_bytes"] / 1e6, row[_SPEED])
            axes.plot(*point, "o", color="tab:blue" if is_fsdpc(name) else "tab:orange")
            if row["budget_bytes"] is None:  # a sweep's labels would bury its points
                axes.annotate(name, point, xytext=(0, -13), textcoords="offset points", ha="center")
            if is_fsdpc(name) and name != "fsdpc-eager":
                frontier.append(point)
    if frontier:
        axes.plot(*zip(*sorted(frontier), strict=True), color="tab:blue")
    axes.set(title=title(race), xlabel="peak memory per rank, MB", ylabel="tokens/s per rank")
    axes.margins(0.15)
    axes.set_ylim(0, 1.1 * max(row[_SPEED] for row in race["contenders"]))
    axes.grid(alpha=0.3)
