"""The lines of a training script that run a job's layout."""

from __future__ import annotations

from fsdpc.compiler.offline.job import AUTO, Job


def script_of(job: Job, layers: list[str] | None = None) -> list[str]:
    lines, options = list[str](), dict[str, str]()
    tensor, experts = job.tensor_parallel, job.expert_parallel
    data = {"replicate": job.replicas} if job.replicas > 1 else {}
    if tensor > 1 or data:
        dense = data | {"shard": job.span // tensor}
        lines.append(_mesh("mesh", dense | ({"tp": tensor} if tensor > 1 else {})))
        options["mesh"] = f"mesh[{_quoted(dense)}]" if tensor > 1 else "mesh"
    if experts > 1:
        lines.append(_mesh("experts", data | {"efsdp": job.span // experts, "ep": experts}))
    axes = ['mesh["tp"]'] * (tensor > 1) + ['experts["ep"]'] * (experts > 1)
    if axes:
        lines.append(f"# Split the model over {' and '.join(axes)}, as docs/parallelism.md shows.")
    dtypes = f"torch.{job.param_dtype}, torch.{job.reduce_dtype}"
    options["mp_policy"] = f"fsdpc.MixedPrecisionPolicy({dtypes})"
    if layers:
        options["layers"] = repr(layers)
    if job.offload:
        options["offload_policy"] = "fsdpc.CPUOffloadPolicy()"
    if job.budget != "auto":
        options["memory_budget"] = str(job.budget) if isinstance(job.budget, int) else '"min"'
    if job.host_budget is not None:
        options["host_budget"] = str(job.host_budget)
    if job.checkpointing != AUTO:
        options["recompute"] = "False"
    if job.checkpointing not in (AUTO, "none"):
        lines.append(f"# Give each layer {job.checkpointing} checkpointing.")
    count, rows = job.microbatches, f"{job.batch} row{'s' * (job.batch > 1)}"
    return [
        *lines,
        "options = {",
        *(f'    "{name}": {value},' for name, value in options.items()),
        "}",
        'model = torch.compile(model, backend="fsdpc", options=options)',
        f"step = fsdpc.forward_backward(model, loss_fn)  # give it {count} x {rows} on each rank",
    ]


def _mesh(name: str, sizes: dict[str, int]) -> str:
    shape = tuple(sizes.values())
    return f'{name} = init_device_mesh("cuda", {shape}, mesh_dim_names=({_quoted(sizes)}))'


def _quoted(names: dict[str, int]) -> str:
    return ", ".join(f'"{name}"' for name in names)
