"""A job is a set of races for one set of fresh rank processes. This starts and awaits them."""

import os
import pickle
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Self

from benchmarks.harness.link import Link
from benchmarks.harness.workloads import Workload


@dataclass(frozen=True)
class Cluster:
    device: str  # "cpu" or "cuda"
    world: int
    fake: bool = False  # one process stands for all, and no values cross a link
    torchrun: bool = False

    @property
    def is_paced(self) -> bool:
        """Whether its link is the model in `paced_link.py`."""
        return self.fake and self.device == "cuda"


@dataclass(frozen=True)
class Job:
    cluster: Cluster
    workload: Workload
    contenders: tuple[str, ...]
    links: tuple[Link, ...]
    microbatches: tuple[int, ...]
    steps: int
    warmup: int = 6  # and one more once all are built, after which fsdpc's plan is final
    sweep: int = 0
    fused: bool = False
    memory: bool = False  # a race then needs a single contender
    offload: bool = False
    loops_on_one_link: bool = False
    eager: bool = False  # no contender generates kernels
    compiled_loss: bool = False  # every peer compiles the model's own loss, as on a GPU

    worker: ClassVar[str] = "benchmarks.harness.worker"  # the module that each rank runs

    def races(self) -> list[tuple[Link, int]]:
        """With `loops_on_one_link`, only the first link gets more than one microbatch."""
        return [
            (link, count)
            for link, count in product(self.links, self.microbatches)
            if count == 1 or link == self.links[0] or not self.loops_on_one_link
        ]

    def by_count(self) -> list[Self]:
        """The same races, as a job for each number of microbatches."""
        races = self.races()
        return [
            replace(
                self, links=tuple(link for link, c in races if c == count), microbatches=(count,)
            )
            for count in self.microbatches
        ]

    def alone(self, name: str, link: Link, count: int) -> Self:
        return replace(self, contenders=(name,), links=(link,), microbatches=(count,), sweep=0)


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


class Launcher:
    """Under torchrun there is a launcher per given rank, and each starts only its own worker."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.failures: list[str] = []
        self._started = 0

    def run(self, job: Job, environment: dict[str, str] | None = None) -> list[Any]:
        """The results that the worker saved. A failure is noted, so that the rest can run."""
        self._started += 1
        folder = self.scratch / f"job{self._started}"
        folder.mkdir()
        (folder / "job").write_bytes(pickle.dumps(job))
        command = [sys.executable, "-m", job.worker, str(folder)]
        shared = os.environ | _job_variables(job) | (environment or {})
        ranks = [
            subprocess.Popen(command, env=shared | own) for own in _rank_variables(job.cluster)
        ]
        if status := _wait(ranks):
            names = ", ".join(job.contenders)
            self.failures.append(f"{job.workload.name}: the job of {names} exited with {status}")
            say(self.failures[-1])
        output = folder / "results"
        return pickle.loads(output.read_bytes()) if output.exists() else []


def _job_variables(job: Job) -> dict[str, str]:
    variables = {"FSDPC_CACHE": "off"}  # every run is a first start, on its own link
    if job.cluster.device == "cpu":
        variables["OMP_NUM_THREADS"] = "1"
        if job.memory:
            # Gives every tensor of some size its own mapping, which mallinfo2 then counts.
            variables["MALLOC_MMAP_THRESHOLD_"] = "65536"
    if not job.cluster.torchrun and sys.platform == "linux":
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    return variables


def _rank_variables(cluster: Cluster) -> list[dict[str, str]]:
    if cluster.torchrun:
        return [{}]
    count = 1 if cluster.fake else cluster.world
    sizes = {"WORLD_SIZE": str(cluster.world), "LOCAL_WORLD_SIZE": str(count)}
    return [sizes | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """The first bad exit status, or 0. A failed rank would leave the others waiting for it."""
    try:
        while True:
            statuses = [rank.poll() for rank in ranks]
            if any(statuses) or None not in statuses:
                return next((status for status in statuses if status), 0)
            time.sleep(0.2)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
