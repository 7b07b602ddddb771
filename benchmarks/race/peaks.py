"""Measures each contender's peak in processes of its own, once."""

from dataclasses import replace

from benchmarks.contenders.names import is_fsdpc, matched_peer
from benchmarks.harness.jobs import Job, Launcher, say
from benchmarks.harness.link import LOOPBACK, Link
from benchmarks.harness.results import Peak, Result


class Peaks:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._measured: dict[Job, Peak | None] = {}

    def add(self, job: Job, results: list[Result]) -> None:
        links = {each.name: each for each in job.links}
        for each in results:
            if not each.peak and each.contender != "floor":
                each.peak = self._of(job, each.contender, links[each.link], each.microbatches)

    def with_budgets(self, job: Job) -> Job:
        """Turns `fsdpc@<peer>` into a budget. It is left out if the peer fails."""
        names = []
        for name in job.contenders:
            if not (peer := matched_peer(name)):
                names.append(name)
            elif peak := self._of(job, peer, LOOPBACK, job.microbatches[0]):
                names.append(f"fsdpc:{peak.all_steps}")
        return replace(job, contenders=tuple(dict.fromkeys(names)))

    def _of(self, job: Job, name: str, link: Link, count: int) -> Peak | None:
        # Only fsdpc's plan depends on the link, so one fast run serves a peer for every link.
        run = job.alone(name, link if is_fsdpc(name) else LOOPBACK, count)
        # fsdpc plans again in its first steps. A peer's steps are all alike from the second.
        warmup, steps = (job.warmup, 2) if is_fsdpc(name) else (1, 1)
        run = replace(run, memory=True, warmup=warmup, steps=steps)
        if run not in self._measured:
            say(f"Measuring the memory of {name}")
            results = self._launcher.run(run)
            self._measured[run] = results[0].peak if results else None
        return self._measured[run]
