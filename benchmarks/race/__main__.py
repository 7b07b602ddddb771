"""`python -m benchmarks.race`: decides which jobs to run, and reports them."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.contenders.names import matched_peer, sweep_names
from benchmarks.harness.jobs import Cluster, Job, Launcher, say
from benchmarks.harness.link import LOOPBACK
from benchmarks.harness.results import Result
from benchmarks.harness.slow_link import SlowLinks, usable_links
from benchmarks.race import options
from benchmarks.race.peaks import Peaks
from benchmarks.reports import summary
from benchmarks.reports.table import format_race


def main(argv: list[str]) -> int:
    runs = options.runs(argv)
    real = next((run for run in runs if not run.fake_world), runs[0])
    cluster = options.cluster_of(real, gpus := torch.cuda.device_count())
    link_names = [usable_links(run.link, cluster, ["-m", "benchmarks.race", *argv]) for run in runs]
    races: list[summary.Record] = []
    if runs[0].left_out:
        say(options.INSTALL_SIMPLEFSDP)
    with tempfile.TemporaryDirectory(prefix="race-") as scratch:
        launcher = Launcher(Path(scratch))
        links, peaks = SlowLinks(launcher), Peaks(launcher)
        for args, asked in zip(runs, link_names, strict=True):
            for job in options.jobs_of(args, options.cluster_of(args, gpus)):
                job = replace(job, links=links.resolve(job, asked))
                races += summary.summarize(job, _measure(launcher, peaks, job, args))
                _save(races, launcher.failures, cluster, args, argv)  # a full run takes hours

    problems = launcher.failures + [text for race in races for text in summary.problems(race)]
    _print(races, problems, cluster)
    return 1 if problems else 0


def _measure(launcher: Launcher, peaks: Peaks, job: Job, args: argparse.Namespace) -> list[Result]:
    results = []
    # A peer's peak depends on the number of microbatches, and so does a budget that matches it.
    for part in job.by_count() if any(map(matched_peer, job.contenders)) else [job]:
        part = peaks.with_budgets(part)
        results += _time_in_sequence(launcher, part) if args.sequential else launcher.run(part)
    if args.memory:
        peaks.add(job, results)
    _add_compile_times(launcher, job, args.cold_starts, results)
    return results


def _time_in_sequence(launcher: Launcher, job: Job) -> list[Result]:
    """Ending a contender's processes frees everything, and its failure stops no other."""
    # Reading CUDA's allocator costs no time, so these runs give the peaks too.
    job = replace(job, memory=job.cluster.device == "cuda")
    results = []
    for each, count in job.races():
        race: list[Result] = []
        for name in job.contenders:
            race += (own := launcher.run(job.alone(name, each, count)))
            for result in own:  # at once, in case the race is cut short
                say(f"  {name}: best step {min(result.seconds):.4f} s, {result.peak or 'no peak'}")
        peaks = {r.contender: r.forecast.peak_bytes for r in race if r.forecast}
        if {"fsdpc-min", "fsdpc"} <= peaks.keys():
            for name in sweep_names(peaks["fsdpc-min"], peaks["fsdpc"], job.sweep):
                race += launcher.run(job.alone(name, each, count))
        results += race
    return results


def _add_compile_times(
    launcher: Launcher, job: Job, names: list[str], results: list[Result]
) -> None:
    """In a race the contenders warm each other's caches, so first steps there are not cold."""
    for name in names:
        say(f"Measuring the first step of {name}, cold and then warm")
        run = replace(job.alone(name, LOOPBACK, job.microbatches[0]), warmup=1, steps=0)
        cache = tempfile.mkdtemp(dir=launcher.scratch)
        # Inductor keeps precompiled headers under the temporary folder, not in its cache folder.
        folders = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), cache)
        firsts = [r.warmup_seconds[0] for _ in range(2) for r in launcher.run(run, folders)]
        for result in results:
            if result.contender == name and len(firsts) == 2:
                result.cold_seconds, result.warm_seconds = firsts


def _print(races: list[summary.Record], problems: list[str], cluster: Cluster) -> None:
    for race in races:
        say("\n" + format_race(race))
    if cluster.device == "cpu" and cluster.world > 1 and not cluster.fake:
        say(
            "\nOn gloo, stock FSDP2 neither overlaps nor sends the least. The fair FSDP2 does both."
        )
    for problem in problems:
        say(f"PROBLEM: {problem}")


def _save(
    races: list[summary.Record],
    failures: list[str],
    cluster: Cluster,
    args: argparse.Namespace,
    argv: list[str],
) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    if args.json:
        problems = failures + [text for race in races for text in summary.problems(race)]
        machine = summary.describe_machine(cluster)
        document = {"arguments": argv, "machine": machine, "races": races, "problems": problems}
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(document, indent=1) + "\n")
    if args.plot and races:
        from benchmarks.reports.plot import plot  # matplotlib is needed only here

        args.plot.parent.mkdir(parents=True, exist_ok=True)
        plot(races, args.plot)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
