"""One race as a rank runs it: build the contenders, warm them up, and let them take turns."""

import gc
import time
from contextlib import closing

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from benchmarks.contenders.names import UNDER_TRAINER, is_fsdpc, sweep_names
from benchmarks.contenders.peers import build_peer
from benchmarks.contenders.trainers import Fsdpc, Trainer
from benchmarks.harness.jobs import Job, say
from benchmarks.harness.link import Link
from benchmarks.harness.memory import CudaMeter, MallocMeter
from benchmarks.harness.models import build_batches, build_model
from benchmarks.harness.results import Peak, Result


def _build(name: str, model: torch.nn.Module, job: Job, count: int) -> Trainer:
    if name in UNDER_TRAINER:
        from benchmarks.contenders.under_trainer import UnderTrainer  # it needs Accelerate

        return UnderTrainer(name, model, job, count)
    return Fsdpc(name, model, job, count) if is_fsdpc(name) else build_peer(name, model, job)


class Runner:
    """A contender with its own model, data and record."""

    def __init__(self, name: str, job: Job, link: Link, count: int, device: torch.device) -> None:
        model = build_model(job.workload, device)
        weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self.result = Result(name, link.name, count, weight_bytes)
        self.trainer = _build(name, model, job, count)
        self._batches = build_batches(job.workload, count, dist.get_rank(), device)
        self._job, self._link, self._device = job, link, device

    def warm_up(self, steps: int | None = None) -> None:
        for _ in range(steps or self._job.warmup):
            self.step(timed=False)
        say(f"  {self.result.contender}: first step {self.result.warmup_seconds[0]:.2f} s")

    def step(self, timed: bool = True) -> None:
        graphs = counters["stats"]["unique_graphs"]
        sent_before = self._link.bytes_sent()  # now, as another rank may leave the barrier first
        self._barrier()
        start = time.perf_counter()
        loss = self.trainer.step(self._batches)
        launched = time.perf_counter()
        self._synchronize()
        seconds = time.perf_counter() - start
        self._barrier()
        sent_after = self._link.bytes_sent()
        graphs = counters["stats"]["unique_graphs"] - graphs

        result = self.result
        result.losses.append(float(loss))
        if timed:
            result.seconds.append(seconds)
            result.host_seconds.append(launched - start)
            result.late_graphs += graphs
            if sent_before is not None and sent_after is not None:
                result.wire_bytes.append(sent_after - sent_before)
        else:
            result.warmup_seconds.append(seconds)
            result.graphs += graphs

    def _barrier(self) -> None:
        if not self._job.cluster.fake:
            dist.barrier(device_ids=[self._device.index] if self._device.type == "cuda" else None)
        self._synchronize()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


def race(job: Job, link: Link, count: int, device: torch.device) -> list[Result]:
    """Alternate the contenders, so that the machine's drift falls on all alike.

    Each starts anew: fsdpc measures the link in its first steps, and the losses are comparable
    only from equal weights. Compiled code stays in Dynamo's cache from race to race.
    """
    runners: dict[str, Runner] = {}

    def enter(name: str) -> None:
        runners[name] = Runner(name, job, link, count, device)
        runners[name].warm_up()

    for name in job.contenders:
        enter(name)
    if job.sweep:
        peaks = [runners[name].trainer.forecast().peak_bytes for name in ("fsdpc-min", "fsdpc")]
        if not job.cluster.fake:
            dist.broadcast_object_list(peaks)
        for name in sweep_names(*peaks, job.sweep):
            enter(name)

    _take_turns(list(runners.values()), job.steps)
    for runner in runners.values():
        runner.result.forecast = runner.trainer.forecast()
    return [runner.result for runner in runners.values()]


def race_with_meter(job: Job, link: Link, count: int, device: torch.device) -> list[Result]:
    """Run a single contender and record its peaks."""
    (name,) = job.contenders
    # A peer is steady after two steps. It takes more only so that its losses can be compared.
    early = 2 if job.cluster.fake and not is_fsdpc(name) else job.warmup + 1
    return [metered_runner(name, job, link, count, device, early, job.steps).result]


def metered_runner(
    name: str,
    job: Job,
    link: Link,
    count: int,
    device: torch.device,
    early_steps: int,
    steady_steps: int,
) -> Runner:
    """A new runner that has taken these steps, with their peak in its result."""
    gc.collect()  # garbage that was freed later would be taken off the peak
    with closing(CudaMeter() if device.type == "cuda" else MallocMeter()) as meter:
        runner = Runner(name, job, link, count, device)
        gc.collect()
        meter.take_peak()  # forget the whole model, which existed before it was sharded
        for _ in range(early_steps):
            runner.step(timed=False)
        early = meter.take_peak()
        for _ in range(steady_steps):
            runner.step(timed=device.type == "cuda")  # only CUDA's meter costs no time
        steady = meter.take_peak()
    result = runner.result
    result.forecast = runner.trainer.forecast()
    forecast = result.forecast.peak_bytes if result.forecast else None
    result.peak = Peak(max(early, steady), steady, forecast)
    return runner


def _take_turns(runners: list[Runner], steps: int) -> None:
    # Otherwise one contender pays for a full collection over every other's objects.
    gc.collect()
    gc.freeze()
    for runner in runners if steps else ():
        runner.step(timed=False)  # building the others may have failed a guard of its graphs
    for turn in range(steps):
        take_turn(runners, turn, steps)
    gc.unfreeze()


def take_turn(runners: list[Runner], turn: int, turns: int) -> None:
    first = turn % len(runners)  # rotate who opens the round
    for runner in runners[first:] + runners[:first]:
        runner.step()
    if (turn + 1) % max(1, turns // 10) == 0:
        times = (f"{r.result.contender} {r.result.seconds[-1]:.3f}" for r in runners)
        say(f"  round {turn + 1}/{turns}: {', '.join(times)}")
