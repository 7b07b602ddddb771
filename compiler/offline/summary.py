"""A job's forecasts, as one JSON object and as text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

from fsdpc.compiler.offline.accuracy import Accuracy, accuracy_of
from fsdpc.compiler.offline.job import AUTO, Job
from fsdpc.compiler.offline.planning.fsdp2 import Started, fsdp2_of
from fsdpc.compiler.offline.planning.outcome import Outcome
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.search.answer import LAYOUT, Answer, as_flags
from fsdpc.compiler.offline.search.remedies import remedies
from fsdpc.compiler.offline.search.script import script_of
from fsdpc.compiler.offline.search.sizes import MOST_RANKS
from fsdpc.compiler.offline.workloads.images import has_vision
from fsdpc.compiler.offline.workloads.state import HOST_MEMORY
from fsdpc.passes.analysis.levels import LayerLevel, as_table
from fsdpc.passes.ir.formulas import aligned, show_bytes, show_seconds
from fsdpc.runtime.profiling.peaks import peak_flops_of

_SOUGHT = {
    "batch": "largest microbatch",
    "seq": "longest sequence",
    "world-size": "smallest cluster",
    "layout": "fastest layout",
}
_MOST_SHOWN = 8  # candidates of a search


def summarise(
    planner: Planner, job: Job, tokens: int | None = None, started: Started | None = None
) -> dict[str, Any]:
    """`tokens` are those of the whole run."""
    rehearsal, outcome = planner.rehearsal(job), planner.plan(job)[0]
    fsdp2 = fsdp2_of(planner, job, started)
    return {
        **_figures(planner, job, outcome, tokens),
        "budget_bytes": planner.limit(job),
        "model": type(rehearsal.model_state.model).__name__,
        "parameters": rehearsal.plans.parameters,
        "trained_parameters": rehearsal.plans.trained_parameters,
        "layers": len(rehearsal.layers),
        "device": planner.hardware.device.name,
        **{name: getattr(job, name) for name in ("world_size", "seq", *LAYOUT, "optimizer")},
        "tokens_per_step": rehearsal.tokens * job.microbatches * job.data_ranks,
        "tokens": tokens,
        "accuracy": asdict(accuracy_of(planner, job, outcome)),
        "fsdp2": _figures(planner, job, fsdp2, tokens),
        "remedies": [
            {"changes": each.changes, **_figures(planner, each.job, each.outcome, tokens)}
            for each in (() if outcome.fits else remedies(planner, job))
        ],
        "script": script_of(job, planner.layers),
        "search": None,
        "notes": [*_notes(planner, job), *_fsdp2_notes(planner, job, fsdp2)],
    }


def summarise_search(
    planner: Planner, find: str, answer: Answer, tokens: int | None
) -> dict[str, Any]:
    """Of the job that was found."""
    candidates = [
        {"flags": {name: getattr(job, name) for name in answer.varied}}
        | _figures(planner, job, outcome, tokens)
        for job, outcome in answer.candidates
    ]
    summary = summarise(planner, answer.candidates[0].job, tokens)
    found = candidates[0]["flags"] if summary["fits"] else None
    summary["notes"] += filter(None, [answer.note])
    return summary | {"search": {"find": find, "found": found, "candidates": candidates}}


def _figures(planner: Planner, job: Job, outcome: Outcome, tokens: int | None) -> dict[str, Any]:
    device, calibration = planner.hardware.device, planner.hardware.calibration
    rate = outcome.model_flops / outcome.step_seconds / job.world_size
    # A calibration takes an H100's figures for a device that it does not know.
    is_known = not calibration or peak_flops_of(device.name) == device.peak_flops
    has_peak = is_known and device.peak_flops >= device.flops_per_second["bfloat16"]
    seconds = tokens and tokens / outcome.tokens_per_second
    return outcome.as_json() | {
        "model_flops_per_second_per_rank": rate,
        "mfu": rate / device.peak_flops if has_peak else None,
        "total_seconds": seconds,
        "gpu_hours": seconds and seconds * job.world_size / 3600,
    }


def _notes(planner: Planner, job: Job) -> list[str]:
    hardware, model = planner.hardware, planner.rehearsal(job).model_state.model
    notes = [*dict.fromkeys(note for _, note in planner.links(job)), *_parallel_notes(planner, job)]
    if (measured := hardware.calibration) and job.param_dtype not in measured.dtypes:
        notes.append(
            f"The calibration has no rate for {job.param_dtype}, so unless --tflops gave one it is "
            f"the {measured.preset} preset's."
        )
    if padded := planner.padded(job):
        worst, factor = padded
        notes.append(
            f"Padding makes the weights {factor:.1f} times as large: no dimension of {worst.name}, "
            f"{list(worst.shape)}, suits {worst.comm.size} ranks. Try more --replicas."
        )
    elif padded := planner.padded(job, pads=True):
        worst, factor = padded
        notes.append(
            f"Padding makes FSDP2's weights {factor:.1f} times as large: {worst.name} has "
            f"{(*worst.shape, 1)[0]} rows to share among {worst.comm.size} ranks. Its "
            "shard_placement_fn can choose another dimension."
        )
    if planner.source.is_spent:
        notes.append(
            f"{planner.source.name} gave the same modules twice, so recomputation and smaller "
            "batches were not tried, nor a dense loss for FSDP2. Build a new model at each call."
        )
    config, name = getattr(model, "config", None), type(model).__name__
    if (asked := getattr(config, "architectures", None)) and name not in asked:
        notes.append(f"The config names {asked[0]}, and this is the forecast for {name}.")
    if getattr(config, "quantization_config", None):
        instead = "--load-in-4bit alone quantizes" if job.lora else "every weight is trained"
        notes.append(f"The config's quantization is left out: {instead}.")
    return [note for note in (*notes, *_workload_notes(planner, job)) if note]


def _fsdp2_notes(planner: Planner, job: Job, fsdp2: Outcome) -> Iterator[str]:
    state = planner.state(replace(job, host_budget=0), pads=True)
    whole = state.shards + state.reference + state.update.state + 2 * state.gradients
    if fsdp2.fits_device and job.optimizer == "adamw" and whole > planner.limit(job):
        yield (
            "Both columns step AdamW in small groups. Under FSDP2 give it fused=True or "
            f"foreach=False: one foreach step of all shards would take {show_bytes(whole)}."
        )


def _workload_notes(planner: Planner, job: Job) -> Iterator[str]:
    rehearsal = planner.rehearsal(job)
    model = rehearsal.model_state.model
    yield rehearsal.note
    if planner.source.is_config and has_vision(model) and not rehearsal.note:
        yield "The rows hold no images, so the vision tower does not run. --images adds some."
    if job.lora and rehearsal.plans.experts:
        yield f"Stacked experts are no linear layers, so they stay frozen, in {job.param_dtype}."
    if job.host_budget is None and not job.offload and planner.plan(job)[0].host_bytes:
        limit = show_bytes(planner.host_limit(job))
        yield f"The host is assumed to spare {limit} for each rank. --host-budget changes that."
    offloaded = [w.layer for w in planner.weights(job) if w.group.offloads]
    if offloaded and not job.offload:
        yield f"The shards of {offloaded[0]} to {offloaded[-1]} do not fit, and are on the host."
    if offloaded:
        yield f"The host's optimizer is assumed to move {HOST_MEMORY / 1e9:g} GB/s for each rank."
    config = getattr(model, "config", None)
    most = getattr(getattr(config, "text_config", config), "max_position_embeddings", None)
    if isinstance(most, int) and 0 < most < (job.seq or 0):
        yield f"--seq {job.seq} is more than the config's max_position_embeddings, {most:,}."


def _parallel_notes(planner: Planner, job: Job) -> Iterator[str]:
    rehearsal = planner.rehearsal(job)
    weights = rehearsal.model_state.weights
    whole = (weight.shape.numel() for weight in weights if weight.name not in rehearsal.split)
    if job.tensor_parallel > 1 and (share := sum(whole) / rehearsal.plans.parameters) > 0.25:
        has_experts = job.expert_parallel == 1 and bool(rehearsal.plans.experts)
        yield (
            f"The tp_plan leaves {share:.0%} of the parameters whole, so tensor-parallel ranks "
            f"repeat that work.{' Try --expert-parallel.' * has_experts}"
        )
    if job.expert_parallel > 1:
        yield "Routing is taken to be even. In a real step the busiest experts set the pace."


def as_text(summary: dict[str, Any], job: Job) -> str:
    group = summary["jammed_microbatches"]
    activations = as_table([LayerLevel(**each) for each in summary["activations"]], group)
    notes = [*Accuracy(**summary["accuracy"]).sentences(), *summary["notes"]]
    parts = [_heading(summary, job), _table(summary, job), activations, _remedies(summary), notes]
    return "\n\n".join("\n".join(lines) for lines in (*_search(summary), *parts) if lines)


def _search(summary: dict[str, Any]) -> Iterator[list[str]]:
    if not (search := summary["search"]):
        return
    sought = _SOUGHT[search["find"]]
    if not search["found"]:
        tried = as_flags(search["candidates"][0]["flags"])
        yield [f"There is no {sought}: nothing fits. This is the forecast for {tried}."]
        return
    yield [f"The {sought} that fits: {as_flags(search['found'])}"]
    rows = [
        (
            as_flags(each["flags"]),
            ("no", "yes")[each["fits"]],
            show_bytes(each["peak_bytes"]),
            f"{each['tokens_per_second']:,.0f}",
        )
        for each in search["candidates"][:_MOST_SHOWN]
    ]
    yield aligned([("Planned", "fits", "peak memory", "tokens/s"), *rows], "<>>>")
    if search["find"] == "layout":
        yield summary["script"]


def _heading(summary: dict[str, Any], job: Job) -> list[str]:
    trained = f", {summary['trained_parameters']:,} of them trained"
    trained *= summary["trained_parameters"] != summary["parameters"]
    layout = f" in {job.replicas} replicas" * (job.replicas > 1)
    layout += "".join(f", {kind} {size}" for kind, size in _parallel(job).items())
    extras = {
        job.optimizer: job.optimizer != "adamw",
        "4-bit base": job.four_bit,
        "offload": job.offload,
    }
    return [
        f"{summary['model']}: {summary['parameters']:,} parameters{trained}, "
        f"{summary['layers']} layers",
        f"{job.world_size} x {summary['device']}{layout}, {summary['tokens_per_step']:,} tokens "
        f"a step in {job.microbatches} microbatch{'es' * (job.microbatches > 1)}, "
        f"{job.param_dtype}, checkpointing: {job.checkpointing}"
        + "".join(f", {words}" for words, holds in extras.items() if holds),
    ]


def _parallel(job: Job) -> dict[str, int]:
    sizes = {"tensor parallel": job.tensor_parallel, "expert parallel": job.expert_parallel}
    return {kind: size for kind, size in sizes.items() if size > 1}


def _table(summary: dict[str, Any], job: Job) -> list[str]:
    both = summary, summary["fsdp2"]
    kinds = dict.fromkeys(kind for each in both for kind in each["peak_bytes_by_kind"])
    speed, memory = (
        summary["accuracy"][f"{k}_error"] for k in ("tokens_per_second", "reserved_bytes")
    )

    def row(title: str, show: Callable[[Any], str], key: str, error: float = 0) -> str:
        values = ((each["peak_bytes_by_kind"] if key in kinds else each).get(key) for each in both)
        cells = "".join(f"{'-' if v is None else show(v):>14}" for v in values)
        return f"{title:<27}{cells}" + f"   +/-{error:.0%}" * bool(error)

    yes = ("no", "yes").__getitem__
    is_tight = any(each["fits_device"] != each["fits"] for each in both)
    whole, run = "{:,.0f}".format, f"time for {_short(summary['tokens'] or 0)} tokens"
    return [
        f"{'Forecast':<27}{'fsdpc':>14}{'FSDP2':>14}",
        row(f"fits in {show_bytes(summary['budget_bytes'])}", yes, "fits"),
        *[row("fits the whole device", yes, "fits_device")] * is_tight,
        *[row("checkpointing", str, "checkpointing")] * (job.checkpointing == AUTO),
        *[row("microbatches in a group", str, "jammed_microbatches")] * (job.microbatches > 1),
        row("peak memory", show_bytes, "peak_bytes"),
        *(row(f"  {kind.replace('_', ' ')}", show_bytes, kind) for kind in kinds),
        row("reserved by the allocator", show_bytes, "reserved_bytes", memory),
        row("CUDA context", show_bytes, "context_bytes"),
        row("NCCL's buffers", show_bytes, "nccl_bytes"),
        *[row("host memory per rank", show_bytes, "host_bytes")] * bool(summary["host_bytes"]),
        row("step time", show_seconds, "step_seconds"),
        row("  compute", show_seconds, "compute_seconds"),
        row("  exposed communication", show_seconds, "exposed_communication_seconds"),
        *(row(f"    {k}", show_seconds, f"{k.replace(' ', '_')}_seconds") for k in _parallel(job)),
        row("  optimizer", show_seconds, "optimizer_seconds"),
        *[row("reference model's part", show_seconds, "reference_seconds")] * job.reference,
        row("tokens/s", whole, "tokens_per_second", speed),
        row("tokens/s per rank", whole, "tokens_per_second_per_rank", speed),
        row("model FLOPs utilisation", "{:.1%}".format, "mfu"),
        row("bytes on the wire", show_bytes, "wire_bytes"),
        *[row(run, _duration, "total_seconds", speed), row("GPU-hours", _hours, "gpu_hours", speed)]
        * bool(summary["tokens"]),
    ]


_NO_MARGIN = ", whose peak leaves the budget no margin for error"


def _remedies(summary: dict[str, Any]) -> list[str]:
    if summary["fits"]:
        return []
    if not summary["remedies"]:
        return [
            f"The job does not fit. Neither checkpointing, a smaller batch, offload nor "
            f"{MOST_RANKS:,} ranks is enough: it needs more memory on each rank."
        ]
    is_narrow = summary["peak_bytes"] <= summary["budget_bytes"]
    return [
        f"The job does not fit, even with the leanest plan{_NO_MARGIN * is_narrow}. It would fit "
        "with, from the fewest GPU-hours:",
        *(
            f"  {as_flags(each['changes'])}  ({show_bytes(each['peak_bytes'])}, "
            f"{each['tokens_per_second_per_rank']:,.0f} tokens/s per rank)"
            for each in summary["remedies"]
        ),
    ]


def _short(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:g}{' KMBT'[power]}".strip()


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return show_seconds(seconds)


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"
