"""From a job's settings to forecasts, through the importer and the passes that training uses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from fsdpc.compiler.offline.devices import Device
from fsdpc.compiler.offline.errors import PlanError, one_line
from fsdpc.compiler.offline.gpus.allocator import fsdp2_pools, reserved_bytes
from fsdpc.compiler.offline.gpus.roofline import Kernel
from fsdpc.compiler.offline.hardware import Hardware
from fsdpc.compiler.offline.job import AUTO, Job
from fsdpc.compiler.offline.models import Source
from fsdpc.compiler.offline.parallel.exchanges import ALL_TO_ALL, Exchange
from fsdpc.compiler.offline.parallel.plans import Plans
from fsdpc.compiler.offline.planning.outcome import Outcome
from fsdpc.compiler.offline.platform import OfflinePlatform
from fsdpc.compiler.offline.rehearsal import Rehearsal, rehearse
from fsdpc.compiler.offline.repeats import Unlike
from fsdpc.compiler.offline.workloads import adapters
from fsdpc.compiler.offline.workloads.optimizers import state_sizes, update_of
from fsdpc.compiler.offline.workloads.state import HOST_MEMORY, State
from fsdpc.compiler.schedule.importer import declare, import_step, source_of
from fsdpc.compiler.schedule.lowering import (
    MARGIN,
    MOST_JAMMED,
    Lowering,
    Price,
)
from fsdpc.passes.analysis.levels import layer_levels
from fsdpc.passes.ir.costs import Costs, Forecast, Link
from fsdpc.passes.ir.formulas import evaluate
from fsdpc.passes.ir.step import Step
from fsdpc.passes.pipeline import PIPELINE
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.passes.planner.reader import problem_of
from fsdpc.passes.planner.tradeoff import leanest_schedule
from fsdpc.passes.transforms.bucket import Bucket
from fsdpc.passes.transforms.plan import Plan
from fsdpc.runtime.comm.memory.headroom import THREAD_BYTES, outside_allocator
from fsdpc.runtime.comm.platform import CudaPlatform
from fsdpc.runtime.model.optimizers.hosting import staging_bytes
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.calibrate import LinkCosts

_HOST_SHARE = 2  # the default host budget over the device's memory; half of a usual host's
_TILED_SHARE = 0.1  # of the budget; a layer that saves less gains little by tiles
_KINDS = {"other": "reference_model"}


class Planner:
    """Plans jobs for one model on one kind of machine. Jobs with the same step share a trace."""

    def __init__(self, source: Source, layers: list[str] | None, hardware: Hardware) -> None:
        self.source, self.layers, self.hardware = source, layers, hardware
        self.rehearsals: dict[Job, Rehearsal] = {}
        self.planned: dict[Job, tuple[Outcome, Lowering]] = {}
        self.progress: Callable[[str, Job], None] = lambda *_: None  # hears of each slow step
        self.may_skip = True  # layers that are like others

    def rehearsal(self, job: Job) -> Rehearsal:
        if job.traced not in self.rehearsals:
            self.progress("tracing", job)
        if (job := job.traced) not in self.rehearsals:
            try:
                self.rehearsals[job] = self._rehearse(job)
            except Unlike:
                self.may_skip = False
                self.rehearsals[job] = self._rehearse(job)
        found = self.rehearsals[job]
        if job.chunked_loss and found.model_state.heads.latest and not found.chunks_loss:
            return self.rehearsals[self.with_dense_loss(job)]  # as training soon would
        return found

    def _rehearse(self, job: Job) -> Rehearsal:
        example, dtype = self.source.example(job.batch, job.seq), getattr(torch, job.param_dtype)
        if job.lora:
            for layer in adapters.add_adapters(example.model, job.lora, dtype):
                if job.four_bit:
                    adapters.quantize(layer)
        elif not job.trains:
            adapters.freeze(example.model, dtype)
        platform = OfflinePlatform(self.hardware.device.seconds)
        policy = MixedPrecisionPolicy(dtype, getattr(torch, job.reduce_dtype))
        by_hand = None if job.checkpointing == AUTO else job.checkpointing
        settings = policy, by_hand, job.compiled_loss, job.chunked_loss
        parallel = job.tensor_parallel, job.expert_parallel, job.compiled_layers
        # To skip may take a second model, and a function must first show that it gives one.
        skips = self.may_skip and (self.source.is_config or bool(self.rehearsals))
        try:
            given = example, self.layers, platform, *settings, *parallel
            return rehearse(*given, skips=skips, trains=job.trains, tiled=job.tiled)
        except (PlanError, Unlike):
            raise
        except Exception as error:
            raise PlanError(
                f"{self.source.name} cannot be traced on meta tensors ({one_line(error)})."
            ) from error

    def feasible(self, job: Job) -> Job:
        """`job`, unless the model can be built only once. Both columns then share one trace."""
        if job.checkpointing != AUTO or self.source.is_config:
            return job
        self.rehearsal(plain := replace(job, checkpointing="none"))
        try:
            self.rehearsal(job)
        except PlanError:
            if not self.source.is_spent:
                raise
            return plain
        return job

    def with_dense_loss(self, job: Job) -> Job:
        """Or `job` itself, if the source cannot build its model a second time."""
        try:
            self.rehearsal(dense := replace(job, chunked_loss=False))
        except PlanError:
            if not self.source.is_spent:
                raise
            return job
        return dense

    def plans(self, job: Job) -> Plans:
        """They are the model's own, so any rehearsal has them."""
        return (next(iter(self.rehearsals.values()), None) or self.rehearsal(job)).plans

    def allows(self, job: Job) -> bool:
        """Whether the ranks can be arranged so, and the model split so. It traces nothing new."""
        try:
            self.plans(job).check(job.tensor_parallel, job.expert_parallel)
        except PlanError:
            return False
        return not job.fault

    def weights(self, job: Job, pads: bool = False) -> list[Weight]:
        dense, experts = job.rings
        ranks = dense.ranks, experts.ranks, job.replicas
        return self.rehearsal(job).weights_among(*ranks, pads, self.offloaded(job))

    def offloaded(self, job: Job) -> set[int]:
        """The ids of the weights whose shards are on the host."""
        rehearsal = self.rehearsal(job)
        if job.offload:
            return {weight.id for weight in rehearsal.model_state.weights}
        if not self._may_spill(job):
            return set()
        return rehearsal.spilled(job.span, self.limit(job), self.host_limit(job))

    def _may_spill(self, job: Job) -> bool:
        is_whole = job.tensor_parallel == job.expert_parallel == 1
        return is_whole and job.budget != "min" and self.host_limit(job) > 0

    def links(self, job: Job) -> list[tuple[LinkCosts, str]]:
        """Of dense weights and then of experts, each with its note."""
        rings = job.rings[: 1 + (job.expert_parallel > 1)]
        links = [self.hardware.link(ring, job.replicas) for ring in rings]
        copy = links[0][0].copy_seconds_per_byte or 1 / self.hardware.device.host_bytes_per_second
        return [(link._replace(copy_seconds_per_byte=copy), note) for link, note in links]

    def host_limit(self, job: Job) -> int:
        """A script that checkpoints by hand is forecast with no host tier, as FSDP2 is."""
        device = self.hardware.device
        if job.checkpointing != AUTO or not device.multiprocessors:
            return 0
        if job.host_budget is not None:
            return job.host_budget
        return 0 if job.budget == "min" else _HOST_SHARE * device.memory_bytes

    def in_tiles(self, job: Job) -> Job | None:
        """The job with tiles, if those could be of use."""
        is_open = job.checkpointing == AUTO and job.budget != "min" and job.compiled_layers
        if job.tiled or not is_open or not self.source.is_config:
            return None
        trace = self.rehearsal(job).trace
        if max(site.saved for site in trace.sites) < _TILED_SHARE * self.limit(job):
            return None
        tiled = replace(job, tiled=True)
        return tiled if self.rehearsal(tiled).trace.is_tiled else None

    def limit(self, job: Job) -> int:
        return job.budget if isinstance(job.budget, int) else self.hardware.device.usable_bytes

    def allowed_peak(self, job: Job) -> int:
        """Of its leanest plan. A budget in bytes keeps half of its margin even then."""
        return int(self.limit(job) * (1 - MARGIN / 2 * isinstance(job.budget, int)))

    def plan(self, job: Job) -> tuple[Outcome, Lowering]:
        """A job that does not fit gets the leanest plan."""
        if job not in self.planned:
            self.rehearsal(job)
            self.progress("planning", job)
            lowerings, steps, fit = zip(*map(self._lower, job.passes), strict=True)
            outcome = self.outcome(job, steps)
            self.planned[job] = replace(outcome, fits=outcome.fits and all(fit)), lowerings[0]
            if not self.planned[job][0].fits and (tiled := self.in_tiles(job)):
                self.planned[job] = self.plan(tiled)
        return self.planned[job]

    def _lower(self, job: Job) -> tuple[Lowering, Step, bool]:
        goal = "bytes" if isinstance(job.budget, int) else job.budget
        try:
            lowering, step = Lowering(self.importer(job, goal)).within_budget()
        except MemoryBudgetError:
            return *Lowering(self.importer(job, "min")).within_budget(), False
        plain, count = Price.of(step), job.microbatches
        if job.trains and goal != "min" and plain.may_gain_by_jamming(count):
            other, jammed = Lowering(self.importer(job, "auto", jams=True)).within_budget()
            price = Price.of(jammed)
            if price.beats(plain, count) and price.forecast.peak <= price.forecast.budget:
                return other, jammed, True
        return lowering, step, True

    def padded(self, job: Job, pads: bool = False) -> tuple[Weight, float] | None:
        """If padding adds a tenth to the weights: the worst one, and the whole factor."""
        sizes = {w: w.shape.numel() * w.compute_dtype.itemsize for w in self.weights(job, pads)}
        factor = sum(weight.unsharded_bytes for weight in sizes) / max(sum(sizes.values()), 1)
        worst = max(sizes, key=lambda weight: weight.unsharded_bytes - sizes[weight])
        return (worst, factor) if factor > 1.1 else None

    def may_fit(self, job: Job) -> bool:
        """Whether the leanest plan would, which is much quicker to find than the best."""
        if self.least_state(job) > self.limit(job):
            return False
        return self._may_fit(job) or bool((tiled := self.in_tiles(job)) and self._may_fit(tiled))

    def _may_fit(self, job: Job) -> bool:
        # Ranks do not share activations, and these are known without running a pass.
        sites = self.rehearsal(job).trace.sites
        freed = sum(max([0, *site.levels.frees]) + site.input_bytes for site in sites)
        if max(site.live for site in sites) - freed > self.limit(job):
            return False
        peaks = map(self._lean_peaks, job.passes)
        return all(any(peak <= self.limit(job) for peak in each) for each in peaks)

    def least_state(self, job: Job) -> int:
        """A bound on the peak that needs no new trace: shards and gradients, and for AdamW its two
        moments.
        """
        plans, copies = self.plans(job), 1 + 2 * (job.optimizer == "adamw")
        used = 0 if job.offload else plans.weight_bytes + copies * plans.trained_bytes
        moments = (copies - 1) * plans.trained_bytes // job.span * (not job.offload)
        movable = used // job.span if self._may_spill(job) else moments
        return used // job.span - min(movable, self.host_limit(job))

    def least_peak(self, job: Job) -> int:
        peak = max(min(self._lean_peaks(each)) for each in job.passes)
        tiled = self.in_tiles(job) if peak > self.allowed_peak(job) else None
        return self.least_peak(tiled) if tiled else peak

    def _lean_peaks(self, job: Job) -> Iterator[int]:
        """With each of the two sets of buckets that a lowering may take."""
        imported = self.importer(job, "min")
        before = PIPELINE[PIPELINE.index(Bucket()) + 1 : PIPELINE.index(Plan())]
        for resize in (False, True):
            step = Lowering(imported, [Bucket(resize=resize), *before]).run()
            for hosted in {0, (costs := Costs.of(step)).most_hosted}:
                yield leanest_schedule(problem_of(step, replace(costs, host_state=hosted))[0]).peak

    def state(self, job: Job, pads: bool = False) -> State:
        rehearsal = self.rehearsal(training := replace(job, trains=True))
        # With adapters, the reference is the same model with those turned off.
        is_copied = job.reference and not job.lora
        weights = self._by_place(training, pads)
        copy = self._by_place(replace(job, trains=False), pads) if is_copied else ([], [])
        on_cpu = not self.hardware.device.multiprocessors, True
        kept, offloaded = (
            State.of(own, copied, update_of(job.optimizer, own, rehearsal.layers, is_cpu))
            for own, copied, is_cpu in zip(weights, copy, on_cpu, strict=True)
        )
        buffers = sum(each.nbytes for each in rehearsal.model_state.model.buffers())
        return kept.with_offloaded(offloaded).with_buffers(buffers, is_copied)

    def _by_place(self, job: Job, pads: bool) -> tuple[list[Weight], list[Weight]]:
        """Those on the device and those on the host, all with their sizes on a device."""
        weights = self.weights(replace(job, offload=False, host_budget=0), pads)
        away = self.offloaded(job)
        return [w for w in weights if w.id not in away], [w for w in weights if w.id in away]

    def _update_seconds(self, job: Job, state: State) -> float:
        device, update = self.hardware.device, state.update
        seconds = update.moved / device.moved_bytes_per_second + state.moved_on_host / HOST_MEMORY
        if update.flops:
            swap = Exchange(ALL_TO_ALL, update.swapped)
            seconds += device.seconds(Kernel(0, update.flops, "bfloat16"))
            seconds += 2 * self.hardware.exchange(swap, job.rings[0].ranks, job.span)[0]
        return seconds

    def _exchange(self, job: Job, exchange: Exchange) -> tuple[float, float]:
        ranks = job.expert_parallel if exchange.kind == ALL_TO_ALL else job.tensor_parallel
        return self.hardware.exchange(exchange, ranks, job.span)

    def importer(
        self, job: Job, goal: str, pads: bool = False, jams: bool = False
    ) -> Callable[[], Step]:
        rehearsal, weights = self.rehearsal(job), self.weights(job, pads)
        model_state, state = rehearsal.model_state, self.state(job, pads)
        trace = rehearsal.trace_with(lambda exchange: self._exchange(job, exchange)[0])
        main, *others = (link for link, _ in self.links(job))
        costs = Costs(
            ranks=job.rings[0].ranks,
            elements=trace.size.elements,
            microbatches=job.microbatches,
            budget=self.limit(job),
            margin=MARGIN,
            goal=goal,
            **main._asdict(),
            links=tuple(Link(*each) for each in others),
            shards=state.shards,
            optimizer=state.update.state,
            optimizer_step=state.update.temporaries,
            other=state.reference,
        )
        if self.hardware.device.multiprocessors:
            costs = replace(costs, launch_seconds=CudaPlatform.launch_seconds)
        if not pads:
            sizes = state_sizes(job.optimizer, weights)
            host = max(self.host_limit(job) - state.host * (not job.offload), 0)
            costs = replace(costs, host_budget=host, movable=sum(sizes))
            costs = replace(costs, staging=staging_bytes(sizes))
        if jams:
            threads = THREAD_BYTES * bool(self.hardware.device.multiprocessors)
            costs = replace(costs, most_jammed=MOST_JAMMED, member_bytes=threads)
        if not job.trains:  # it runs beside the earlier microbatches' gradients, and keeps nothing
            gradients = state.gradients * (job.microbatches > 1)
            costs = replace(costs, microbatches=1, gradients=gradients, spare=0)
        used = {each for site in trace.sites for each in site.reads | site.writes}
        declared = {w.id: _declare(w, job, self.hardware.device) for w in weights if w.id in used}
        sources = {b.name: at for b in model_state.boundaries if (at := source_of(b.unit.module))}
        widens = self.hardware.device.multiprocessors and not pads
        widened = {w.id for w in weights if widens and w.may_widen}
        return functools.partial(import_step, trace, declared, costs, sources, widened=widened)

    def outcome(self, job: Job, steps: Sequence[Step], is_fsdp2: bool = False) -> Outcome:
        """`steps` has one for each of the job's passes. The reference's is of one microbatch."""
        forecasts, count = list(map(Forecast.of, steps)), job.microbatches
        totals = [
            [
                evaluate(formula, M=1) * count if index else evaluate(formula, M=count)
                for formula in (each.seconds, each.compute_seconds, each.wire)
            ]
            for index, each in enumerate(forecasts)
        ]
        seconds, compute, wire = (sum(each) for each in zip(*totals, strict=True))
        ranks = job.world_size
        seconds += self.hardware.slowdown(job.rings[0], ranks, wire / ranks, compute)
        exposed, tensor, expert = max(seconds - compute, 0.0), 0.0, 0.0
        rehearsals = list(map(self.rehearsal, job.passes))
        for _, exchange in (each for rehearsal in rehearsals for each in rehearsal.exchanges):
            taken, sent = (count * each for each in self._exchange(job, exchange))
            wire += round(job.world_size * sent)
            expert += taken * (exchange.kind == ALL_TO_ALL)
            tensor += taken * (exchange.kind != ALL_TO_ALL)
        state = self.state(job, pads=is_fsdp2)
        optimizer = max(self._update_seconds(job, state), Costs.of(steps[0]).hosting_seconds)
        tokens = rehearsals[0].tokens * count / job.tensor_parallel  # a rank's
        rate = tokens / (seconds + optimizer)
        fullest = max(forecasts, key=lambda each: each.peak)
        kinds, costs = dict(fullest.parts), Costs.of(steps[0])
        if steps[0].group > 1 and fullest is forecasts[0]:
            kinds["workspaces"] = steps[0].group * costs.member_bytes
            kinds["other"] = kinds.get("other", 0) - kinds["workspaces"]
        parts = sorted(kinds.items(), key=lambda part: -part[1])
        return Outcome(
            fullest.peak <= self.limit(job),
            fullest.peak <= self.hardware.device.most_bytes,
            fullest.peak,
            {_KINDS.get(name, name.replace(" ", "_")): size for name, size in parts if size},
            int(wire),
            seconds + optimizer,
            max(compute - tensor - expert, 0.0),
            exposed + tensor + expert,
            tensor,
            expert,
            sum((each[0] for each in totals[1:]), 0.0),
            optimizer,
            rate * job.world_size,
            rate,
            # A tiled step's own count would include what it recomputes.
            sum(self.rehearsal(replace(each, tiled=False)).flops for each in job.passes)
            * count
            * job.world_size,
            state.host + costs.host_bytes(steps[0]),
            job.checkpointing,
            steps[0].group,
            layer_levels(steps[0]) if job.checkpointing == AUTO else [],
            self._reserved(job, fullest, is_fsdp2),
            *outside_allocator(job.communicators),
        )

    def _reserved(self, job: Job, forecast: Forecast, is_fsdp2: bool) -> int:
        rehearsal, pooled = self.rehearsal(job), 0
        if is_fsdp2:
            pooled = fsdp2_pools(self.weights(job, pads=True), rehearsal.layers, forecast.parts)
        largest = max((kernel.largest for _, kernel in rehearsal.kernels), default=0)
        return reserved_bytes(forecast.peak, largest, pooled, self.hardware.device.usable_bytes)


def _declare(weight: Weight, job: Job, device: Device) -> dict[str, Any]:
    """A calibration may come from a transport that also copies large, plain weights."""
    attrs = declare(weight.name, weight, weight.group.meshes.index(weight.comms), job.world_size)
    scratch = {
        "gather_buffer": int(device.gather_scratch * attrs["bytes"]),
        "reduce_buffer": int(device.reduce_scratch * attrs.get("reduce_bytes", attrs["bytes"])),
    }
    return attrs | {key: size for key, size in scratch.items() if size > attrs.get(key, 0)}
