"""The curves as a table and as a picture. The first is the exact one."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from benchmarks.curves.job import Curve
from benchmarks.reports.table import markdown


def _differences(curve: Curve, exact: Curve) -> list[float]:
    return [a - b for a, b in zip(curve.losses, exact.losses, strict=True)]


def table(curves: list[Curve]) -> str:
    headings = ["Gathers", "Weights' bytes rounded", "MB sent in a step"]
    headings += ["Largest change of a step's loss", "Held-out loss before", "after"]
    rows = [
        [
            each.gather_dtype,
            f"{median(each.rounded):.0%}",
            f"{median(each.sent) / 1e6:,.0f}",
            f"{max(_differences(each, curves[0]), key=abs):+.4f}",
            *(f"{loss:.4f}" for loss in each.held_out),
        ]
        for each in curves
    ]
    return markdown(headings, rows)


def plot(curves: list[Curve], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, changes = figure.subplots(1, 2)
    for each, style in zip(curves, ("k-", "C0--", "C1:", "C2-."), strict=False):
        steps = range(1, len(each.losses) + 1)
        losses.plot(steps, each.losses, style, label=each.gather_dtype)
        changes.plot(steps, _differences(each, curves[0]), style)
    for axes, label in ((losses, "training loss"), (changes, "less the loss with exact gathers")):
        axes.set(xlabel="step", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    losses.legend(frameon=False)
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
