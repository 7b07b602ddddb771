"""Prints a race, and tables in Markdown."""

from benchmarks.contenders.names import is_stock_fsdp2
from benchmarks.reports.summary import Record, title

Column = tuple[str, str, float, str]  # heading, key, scale, format

_MEASURED: list[Column] = [
    ("best s", "best_seconds", 1, ".4f"),
    ("median s", "median_seconds", 1, ".4f"),
    ("spread", "spread", 1, ".0%"),
    ("host s", "best_host_seconds", 1, ".4f"),
    ("tok/s/rank", "tokens_per_second_per_rank", 1, ",.0f"),
    ("x floor", "times_floor", 1, ".2f"),
    ("vs fsdp2", "speedup_over_fsdp2", 1, ".2f"),
    ("vs fair", "speedup_over_fair", 1, ".2f"),
    ("+ms/layer", "seconds_over_floor_per_layer", 1e3, ".2f"),
    ("of fair's", "host_time_against_fair", 1, ".2f"),
    ("first s", "first_step_seconds", 1, ".1f"),
    ("cold s", "cold_seconds", 1, ".1f"),
    ("warm s", "warm_seconds", 1, ".1f"),
    ("wire", "wire", 1, ".3f"),
    ("peak MB", "peak_bytes", 1e-6, ",.1f"),
    ("steady MB", "steady_peak_bytes", 1e-6, ",.1f"),
    ("same loss", "same_losses", 1, ""),
]
_FORECAST: list[Column] = [
    ("step s", "step_seconds", 1, ".4f"),
    ("error", "time_error", 1, "+.1%"),
    ("wire", "forecast_wire", 1, ".2f"),
    ("error", "wire_error", 1, "+.1%"),
    ("peak MB", "forecast_peak_bytes", 1e-6, ",.1f"),
    ("error", "peak_error", 1, "+.1%"),
    ("budget MB", "budget_bytes", 1e-6, ",.1f"),
    ("held", "within_budget", 1, ""),
]


def format_race(race: Record) -> str:
    cluster, rows = race["cluster"], race["contenders"]
    ranks = f"{cluster['world']} {'fake ' if cluster['fake'] else ''}{cluster['device']} rank(s)"
    lines = [f"{title(race)}, {ranks}", *_table("measured", _MEASURED, rows)]
    if forecasts := [row | row["forecast"] for row in rows if row["forecast"]]:
        lines += ["", *_table("forecast", _FORECAST, forecasts)]
    return "\n".join(lines)


def markdown(headings: list[str], rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def _table(corner: str, columns: list[Column], rows: list[Record]) -> list[str]:
    """Columns that nothing was measured for are left out."""
    names = [corner, *(_label(row["contender"]) for row in rows)]
    lines = [name.ljust(max(map(len, names))) for name in names]
    for heading, key, scale, spec in columns:
        if any(row[key] is not None for row in rows):
            cells = [heading, *(_cell(row[key], scale, spec) for row in rows)]
            width = max(map(len, cells)) + 2
            lines = [line + cell.rjust(width) for line, cell in zip(lines, cells, strict=True)]
    return lines


def _label(name: str) -> str:
    return f"{name} (stock)" if is_stock_fsdp2(name) else name


def _cell(value: float | None, scale: float, spec: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return "-" if value is None else format(value * scale, spec)
