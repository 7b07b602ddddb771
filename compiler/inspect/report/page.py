"""`report.html`: one file that shows a plan, made from the module's text after each pass."""

from __future__ import annotations

import json
from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

from fsdpc.compiler.inspect.report import tables
from fsdpc.compiler.inspect.report.changes import changes
from fsdpc.compiler.inspect.report.figures import MOST_DRAWN, Figures, shortened, totals
from fsdpc.compiler.inspect.report.files import write_whole
from fsdpc.compiler.inspect.report.lanes import lanes
from fsdpc.compiler.inspect.report.tradeoff import tradeoff
from fsdpc.compiler.schedule.lowering import Stage
from fsdpc.passes.analysis.clock import Span
from fsdpc.passes.analysis.memory import MEMORY_KINDS
from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import WeightOp
from fsdpc.passes.ir.formulas import show_bytes, show_seconds
from fsdpc.passes.ir.step import Step

_SCRIPTS = ("canvas.js", "timeline.js", "tradeoff.js")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def write_report(
    path: Path,
    stages: Sequence[Stage],
    *,
    title: str,
    microbatches: int,
    measured: Sequence[Span] = (),
) -> None:
    """The last stage is the verified module. `measured` is one real step of the same plan."""
    if not stages:
        raise ValueError("A report needs at least one stage: the finished module's text.")
    step = Step.parse(stages[-1][1])
    figures = Figures.of(step, microbatches)
    points = tradeoff(stages, microbatches)
    data = _data(figures, measured) | {"tradeoff": points}
    # With no "<", nothing in a name can end the script element.
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    assets = resources.files("fsdpc.compiler.inspect.report")
    style, *scripts = ((assets / name).read_text("utf-8") for name in ("page.css", *_SCRIPTS))
    compared = tables.comparison(figures.totals, totals(measured)) if measured else ""
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)} · fsdpc</title>
<style>{style}</style></head>
<body><main>
<header><h1>{escape(title)}</h1><p>{_subtitle(step, microbatches)}</p></header>
{_headline(figures)}
<section><div class="bar"><h2>Streams and memory</h2><div class="buttons">
<button id="zoom-in" aria-label="Zoom in">+</button>
<button id="zoom-out" aria-label="Zoom out">−</button>
<button id="zoom-all">Whole step</button>
<button id="zoom-wait">Longest wait</button></div></div>
<p class="note">{_drawn(step, microbatches)}Drag to pan.
Double-click, or scroll with Ctrl, to zoom.</p>
<noscript><p>The charts need JavaScript.</p></noscript>
<div id="span-legend" class="legend"></div>
<canvas id="timeline" tabindex="0" role="img" aria-label="What each stream does when"></canvas>
<canvas id="memory" tabindex="0" role="img" aria-label="Forecast memory by kind"></canvas>
<div id="memory-legend" class="legend"></div>
{compared}</section>
<div class="pair"><section><h2>Decisions</h2>{tables.decisions(step)}</section>
<section><h2>Speed against memory</h2>{_tradeoff(step, bool(points))}</section></div>
{tables.activations(step)}
{tables.link_costs(step)}
<section id="passes"><h2>What each pass changed</h2>
<p class="note">Values are named after their weights. Locations and types are left out.</p>
{tables.passes(changes(stages))}</section>
</main><div id="tooltip" hidden></div>
<script id="data" type="application/json">{payload}</script>
<script>"use strict";
{"".join(scripts)}</script></body></html>
"""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, page)


def _data(figures: Figures, measured: Sequence[Span]) -> dict[str, Any]:
    timeline = figures.timeline
    labels: dict[str, int] = {}

    def rows(spans: Sequence[Span]) -> list[Any]:
        return [(name, [packed(span) for span in lane]) for name, lane in lanes(spans)]

    def packed(span: Span) -> list[Any]:
        label = labels.setdefault(span.label, len(labels))
        return [round(span.start, 9), round(span.end, 9), span.kind, label]

    return {
        "forecast": rows(timeline.spans),
        "measured": rows(shortened(measured)),
        "labels": list(labels),
        "kinds": MEMORY_KINDS,
        "memory": [[round(time, 9), *parts.values()] for time, parts in timeline.memory],
        "budget": figures.budget,
        "chosen": [timeline.peak_bytes, figures.totals["step"], figures.wire_bytes],
    }


def _replicas(step: Step) -> int:
    return max((weight.replicas for weight in step.find(WeightOp)), default=1)


def _subtitle(step: Step, microbatches: int) -> str:
    costs, replicas = Costs.of(step), _replicas(step)
    sizes = (costs.sizes(weight.result) for weight in step.find(WeightOp))
    ranks = max((size.ranks * size.groups // replicas for size in sizes), default=costs.ranks)
    where = f"{ranks:,} rank{'s' * (ranks != 1)}"
    if replicas > 1:
        where = f"{replicas:,} replicas of {where}"
    what = f"{microbatches:,} microbatch{'es' * (microbatches != 1)}"
    what += f", in groups of {step.group}," * (step.group > 1)
    return f"Forecast for a step of {what} on {where}"


def _headline(figures: Figures) -> str:
    seconds, exposed = figures.totals["step"], figures.totals.get("wait", 0.0)
    peak, budget = figures.timeline.peak_bytes, "with no budget"
    if figures.budget is not None:
        relation = '<b class="over">over</b> the' if peak > figures.budget else "of a"
        budget = f"{relation} budget of {show_bytes(figures.budget)}"
    cards = [
        ("Step time", show_seconds(seconds), "without the optimizer"),
        (
            "Exposed communication",
            show_seconds(exposed),
            f"{exposed / (seconds or 1):.1%} of the step",
        ),
        ("Peak memory", show_bytes(peak), budget),
        ("Bytes on the wire", show_bytes(figures.wire_bytes), "sent by all ranks together"),
    ]
    html = "".join(f"<div>{a}<strong>{b}</strong><small>{c}</small></div>" for a, b, c in cards)
    html = f'<div id="headline">{html}</div>'
    if figures.planned_seconds is not None:
        html += (
            '<p class="note" id="differs">These figures follow the finished module, op by op. '
            f"The planner's own forecast was {show_seconds(figures.planned_seconds)}.</p>"
        )
    return html


def _drawn(step: Step, microbatches: int) -> str:
    if (trips := -(-microbatches // step.group)) <= MOST_DRAWN:
        return ""
    what = "groups" if step.group > 1 else "microbatches"
    return f"Of {trips:,} {what}, the first {MOST_DRAWN - 1} and the last are drawn. "


def _tradeoff(step: Step, planned: bool) -> str:
    if not planned:
        return "<p>The planner did not run, so there are no other plans to compare.</p>"
    aside = " Their times leave out the all-reduces." * (_replicas(step) > 1)
    return (
        '<p class="note">Forecasts at other budgets. Among times within 1%, the planner picks the '
        f"leanest plan, or on a CPU the one that sends the fewest bytes.{aside}</p>"
        '<canvas id="tradeoff" role="img" aria-label="Step time against peak memory"></canvas>'
    )
