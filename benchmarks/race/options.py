"""The command line."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from benchmarks.contenders import names as contenders
from benchmarks.harness import arguments, link
from benchmarks.harness.arguments import checked, positive
from benchmarks.harness.jobs import Cluster, Job
from benchmarks.harness.workloads import WORKLOADS, Workload
from benchmarks.race import targets

_QUICK = ["floor", "fsdp2", "fair", "fsdpc"]
_PLAIN = {"workload": ["reference"], "microbatches": [1]}
_FULL = {
    "workload": ["reference", "wide", "deep"],
    "link": ["very-slow", "slow", "loopback"],
    "microbatches": [1, 4, 16],
    "steps": 4,
    "compile_time": True,
    "json": Path("results/bench.json"),
    "plot": Path("results/bench.png"),
}
INSTALL_SIMPLEFSDP = (
    "SimpleFSDP is not installed, so it cannot race. To add it: "
    "pip install --no-deps torchtitan==0.3.0 spmd_types==0.2.3 && pip install tyro"
)


def runs(argv: list[str]) -> list[argparse.Namespace]:
    """One for each target, in which the given arguments override the target's own."""
    args = parse(argv)
    if args.targets is None:
        return [args]
    own = [targets.TARGETS[name] for name in dict.fromkeys(args.targets or targets.TARGETS)]
    if args.ranks or _under_torchrun():
        own = [each.replace(targets.FAKE_WORLD, "") for each in own]
    return [parse([*f"{targets.SHARED} {each}".split(), *argv]) for each in own]


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.race",
        description="Race fsdpc against FSDP2, SimpleFSDP and DDP.",
    )
    add = parser.add_argument_group("what to race").add_argument
    add(
        "--targets",
        nargs="*",
        choices=targets.TARGETS,
        help="these races of `make bench`, or all, with peaks and cold starts, written to results/",
    )
    add("--workload", nargs="+", choices=WORKLOADS, help="default: reference")
    add(
        "--contenders",
        nargs="+",
        type=checked(contenders.check_name),
        metavar="NAME",
        help=f"{', '.join(contenders.NAMES)}, fsdpc:<budget> as in fsdpc:400MB, or "
        "fsdpc@fair for the budget that is this peer's peak (default: all but the fair-* settings "
        "for memory and for frozen weights)",
    )
    add(
        "--link",
        nargs="+",
        type=checked(link.check_name),
        help="slow (default: a copy of the weights takes a third of the floor step), very-slow "
        "(half that rate), loopback, or a rate such as 2gbit",
    )
    add("--microbatches", nargs="+", type=positive, metavar="M", help="default: 1")
    add(
        "--ablation",
        action="store_true",
        help=f"race fsdpc with one thing left out: {', '.join(contenders.ABLATIONS)}",
    )
    add("--offload", action="store_true", help="keep FSDP2's and fsdpc's shards on the host")
    arguments.add_sizes(add)
    arguments.add_kernels(add)
    add("--graph-break", action="store_true", help="break the graph in the middle of every layer")
    add("--fused", action="store_true", help="use fused AdamW, not foreach")

    add = parser.add_argument_group("where").add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda where there is a GPU")
    add("--ranks", type=positive, help="default: 2 on CPU, else one per GPU")
    add(
        "--fake-world",
        type=positive,
        metavar="N",
        help="one process as rank 0 of N, with no peers; on a GPU its collectives take the time "
        "that --link gives them",
    )
    add(
        "--sequential",
        action="store_true",
        help="one contender after another, each in new processes, for models that do not fit "
        "together; on GPUs this also gives the peaks",
    )

    add = parser.add_argument_group("what to measure").add_argument
    add("--steps", type=positive, help="timed steps per contender (default: 8)")
    add("--quick", action="store_true", help=f"default to 3 steps and to {', '.join(_QUICK)}")
    add(
        "--full",
        action="store_true",
        help="three shapes on three links, 4 and 16 microbatches on the slowest, memory and "
        "compile times, written to results/; it takes hours on a CPU",
    )
    add("--memory", action="store_true", help="measure peaks, in separate processes")
    add(
        "--sweep",
        type=positive,
        default=0,
        metavar="N",
        help="add N budgets between the forecast peaks of fsdpc-min and fsdpc; implies --memory",
    )
    add(
        "--compile-time",
        action="store_true",
        help="time first steps in separate processes, with empty caches and then with full ones",
    )
    add("--times-only", action="store_true", help="leave out the peaks and the compile times")
    add("--json", type=Path, metavar="FILE", help="write every measurement")
    add("--plot", type=Path, metavar="FILE", help="draw speed against memory; implies --memory")

    args = parser.parse_args(argv)
    if args.ranks and args.fake_world:
        parser.error("give either --ranks or --fake-world")
    if _under_torchrun() and (args.ranks or args.fake_world):
        parser.error("torchrun gives the ranks: leave out --ranks and --fake-world")
    if args.full and args.quick:
        parser.error("give either --full or --quick")
    if args.targets is not None and (args.full or args.quick):
        parser.error("give --targets without --full or --quick")
    if args.times_only and (args.plot or args.full):
        parser.error("a plot needs the peaks: give --times-only without --plot or --full")
    for name, value in (_FULL if args.full else _PLAIN).items():
        setattr(args, name, getattr(args, name) or value)
    if not all(map(contenders.is_installed, args.contenders or ())):
        parser.error(INSTALL_SIMPLEFSDP)
    names = args.contenders or (_QUICK if args.quick else contenders.DEFAULT)
    if args.ablation:
        names = [*(args.contenders or ["floor"]), "fsdpc", *contenders.ABLATIONS]
    args.left_out = [name for name in names if not contenders.is_installed(name)]
    names = [name for name in names if name not in args.left_out]
    args.contenders = list(dict.fromkeys([*names, *(["fsdpc-min", "fsdpc"] if args.sweep else [])]))
    args.steps = args.steps or (3 if args.quick else 8)
    args.memory = bool(args.memory or args.sweep or args.plot) and not args.times_only
    args.cold_starts = [
        name
        for name in args.contenders
        if args.compile_time and not args.times_only and not contenders.matched_peer(name)
        if args.targets is None or name in targets.COLD_STARTS
    ]
    return args


def workloads_of(args: argparse.Namespace) -> list[Workload]:
    return [replace(arguments.sized(w, args), graph_break=args.graph_break) for w in args.workload]


def jobs_of(args: argparse.Namespace, cluster: Cluster) -> list[Job]:
    """One for each workload. They have no links yet."""
    split = [each for each in workloads_of(args) if each.tensor_parallel > 1]
    if split and (cluster.world < 4 or {"floor", "ddp", "simplefsdp"} & set(args.contenders)):
        raise SystemExit(
            f"{split[0].name} is tensor-parallel: give --ranks 4, and only FSDP2 and fsdpc as "
            "--contenders"
        )
    names, counts = tuple(args.contenders), tuple(dict.fromkeys(args.microbatches))
    same = {n: getattr(args, n) for n in ("sweep", "fused", "offload", "eager", "compiled_loss")}
    return [
        Job(cluster, workload, names, (), counts, args.steps, loops_on_one_link=args.full, **same)
        for workload in workloads_of(args)
    ]


def cluster_of(args: argparse.Namespace, gpus: int) -> Cluster:
    device = args.device or ("cuda" if gpus else "cpu")
    if device == "cuda" and gpus < (args.ranks or 1):
        raise SystemExit(
            f"NCCL needs a GPU per rank, and there are {gpus}: use --fake-world or --device cpu"
        )
    if _under_torchrun():
        return Cluster(device, int(os.environ["WORLD_SIZE"]), torchrun=True)
    if args.fake_world:
        return Cluster(device, args.fake_world, fake=True)
    return Cluster(device, args.ranks or (gpus if device == "cuda" else 2))


def _under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ
