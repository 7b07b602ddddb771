"""Prints the errors of `fsdpc plan` on published runs, for docs/internals/forecast-model.md."""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.published.fit import fit
from benchmarks.published.forecasts import Forecasts
from benchmarks.published.runs import Run, read_runs

_WAYS = (True, False)  # whether the plan is told a run's software
_FITS = ("fits_device", "fits")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.published", description=__doc__)
    parser.add_argument("--model", action="append", help="only its runs, such as mpt-1b")
    parser.add_argument("--fit", action="store_true", help="fit the constants again instead")
    parser.add_argument(
        "--cache", type=Path, metavar="FILE", help="keeps forecasts; delete it if the code changes"
    )
    args, runs = parser.parse_args(argv), read_runs()
    models = sorted({run.model for run in runs})
    if unknown := set(args.model or ()) - set(models):
        parser.error(f"no run is of {min(unknown)}. Give one of {', '.join(models)}")
    runs = [run for run in runs if run.model in (args.model or models)]
    runs = [run for run in runs if run.is_fitted or not args.fit]
    if not runs:
        parser.error("no run of those models is fitted")
    forecasts = Forecasts(args.cache)
    for done, run in enumerate(sorted(runs, key=lambda run: (run.model, run.seq))):
        print(f"{done + 1}/{len(runs)} {run.model} on {run.gpus} {run.device}", file=sys.stderr)
        for told in _WAYS[: 1 + (not args.fit)]:
            forecasts.of(run, told)
    if args.fit:
        print("\n".join(f"{name}: {value:.3g}" for name, value in fit(runs, forecasts).items()))
    else:
        print("\n".join((*_each_run(runs, forecasts), "", *_summary(runs, forecasts))))


def _error(run: Run, forecasts: Forecasts, told: bool) -> float:
    return forecasts.of(run, told)["tokens_per_second_per_rank"] / run.tokens_per_second - 1


def _room(column: dict[str, Any]) -> str:
    return "" if column["fits"] else ", tight" if column["fits_device"] else ", does not fit"


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _head(*titles: str) -> tuple[str, str]:
    return _row(*titles), "|---" * len(titles) + "|"


def _each_run(runs: Sequence[Run], forecasts: Forecasts) -> Iterator[str]:
    job = "Source", "Model", "GPUs", "Tokens", "Checkpointing", "Layers"
    yield from _head(*job, "Tokens/s per GPU", "Error, told", "Untold", "GiB reserved", "Error")
    for run in runs:
        errors = (
            f"{_error(run, forecasts, told):+.0%}{_room(forecasts.of(run, told))}" for told in _WAYS
        )
        reserved = forecasts.of(run, True)["reserved_bytes"] / 2**30
        memory = run.reserved_gib and f"{reserved / run.reserved_gib - 1:+.0%}"
        yield _row(
            *(run.source, run.model + " (fitted)" * run.is_fitted, f"{run.gpus} {run.device}"),
            *(f"{run.microbatches} x {run.batch} x {run.seq}", run.checkpointing, run.layers),
            *(f"{run.tokens_per_second:,.0f}", *errors, run.reserved_gib or "", memory or ""),
        )


def _summary(runs: Sequence[Run], forecasts: Forecasts) -> Iterator[str]:
    titles = "Median error", "9 in 10", "Range"
    yield from _head("Runs", "Software", "Count", *titles, "Fit the device", "Fit the budget")
    for is_fitted, title in ((True, "fitted"), (False, "kept out")):
        some = [run for run in runs if run.is_fitted == is_fitted]
        for told in _WAYS if some else ():
            errors = [_error(run, forecasts, told) for run in some]
            sizes = sorted(map(abs, errors))
            yield _row(
                *(title, "told" if told else "untold", len(some)),
                *(f"{statistics.median(sizes):.1%}", f"{sizes[len(sizes) * 9 // 10]:.1%}"),
                f"{min(errors):+.0%} to {max(errors):+.0%}",
                *(sum(forecasts.of(run, told)[key] for run in some) for key in _FITS),
            )


if __name__ == "__main__":
    gc.set_threshold(200_000)  # as `fsdpc plan` does
    main()
