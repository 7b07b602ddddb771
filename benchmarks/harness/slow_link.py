"""Chooses the links that a command races on, and derives the slow one from the floor."""

from dataclasses import replace

from benchmarks.harness import link
from benchmarks.harness.jobs import Cluster, Job, Launcher, say
from benchmarks.harness.link import LOOPBACK, Link
from benchmarks.harness.workloads import WORKLOADS, Workload


def usable_links(asked: list[str] | None, cluster: Cluster, command: list[str]) -> list[str]:
    """Where the link can be shaped, this starts Python's `command` again in a network namespace."""
    if cluster.is_paced:
        return list(dict.fromkeys(asked or [LOOPBACK.name]))
    if cluster.torchrun or cluster.fake or cluster.device == "cuda" or cluster.world == 1:
        obstacle = "only two or more CPU ranks started by this command can be shaped"
        if asked in (None, [LOOPBACK.name]):
            return [LOOPBACK.name]
    else:
        obstacle = link.enter_namespace(command)
    if obstacle is None:
        return list(dict.fromkeys(asked or ["slow"]))
    say(f"Cannot shape the link or count its bytes ({obstacle}). Running on loopback, unshaped.")
    return [LOOPBACK.name]


class SlowLinks:
    """Measures each floor once, so that workloads which share a link get the same rate."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._rates: dict[tuple[Workload, int], float] = {}

    def resolve(self, job: Job, names: list[str]) -> tuple[Link, ...]:
        slow = 0.0
        if any(name in link.SHARE_OF_SLOW for name in names):
            workload = WORKLOADS[job.workload.link_of] if job.workload.link_of else job.workload
            if (key := (workload, job.cluster.world)) not in self._rates:
                self._rates[key] = self._measure(job, workload)
            slow = self._rates[key]
        return tuple(link.resolve(name, slow) for name in names)

    def _measure(self, job: Job, workload: Workload) -> float:
        say(f"Measuring the floor of {workload.name}, to derive the slow link")
        alone = Job(job.cluster, workload, ("floor",), (LOOPBACK,), (1,), min(max(job.steps, 3), 5))
        floor = self._launcher.run(replace(alone, warmup=1, fused=job.fused, eager=job.eager))
        if not floor:
            raise SystemExit("The floor did not run, so there is no slow link. Give --link a rate.")
        slow = link.slow_rate(floor[0].weight_bytes, min(floor[0].seconds))
        say(f"The slow link is {slow / 1e9:.2f} Gbit/s")
        return slow
