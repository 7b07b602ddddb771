"""`python -m benchmarks.curves`: fine-tunes a model with and without `gather_dtype`."""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.curves import report
from benchmarks.curves.job import EXACT, Curve, CurveJob
from benchmarks.harness import link
from benchmarks.harness.arguments import positive
from benchmarks.harness.jobs import Cluster, Launcher, say
from benchmarks.harness.workloads import WORKLOADS

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    add = parser.add_argument
    add("--model", default=_MODEL, help=f"a name on the Hub, or a folder (default: {_MODEL})")
    dtypes = ["int8", "float8", "float8_e5m2"]
    add("--dtypes", nargs="+", choices=dtypes, default=dtypes[:2], help="default: int8 float8")
    add("--link", type=link.parse_rate, default="400mbit", metavar="RATE", help="default: 400mbit")
    add("--ranks", type=positive, default=2, help="default: 2")
    add("--steps", type=positive, default=24, help="default: 24")
    add("--batch", type=positive, default=1, help="sequences for each rank (default: 1)")
    add("--seq", type=positive, default=128, help="default: 128")
    add("--lr", type=float, default=1e-4, help="AdamW's (default: 1e-4)")
    add("--json", type=Path, default=Path("results/curves.json"), metavar="FILE")
    add("--plot", type=Path, default=Path("results/curves.png"), metavar="FILE")
    args = parser.parse_args(argv)
    if args.ranks < 2 or args.steps < 3:
        parser.error("nothing would be rounded: give --ranks 2 or more, and --steps 3 or more")
    return args


def problems(curves: list[Curve]) -> list[str]:
    return [
        f"the planner rounded nothing to {each.gather_dtype}: give a slower --link"
        for each in curves[1:]
        if not any(each.rounded)
    ]


def _download(model: str) -> str:
    """Now, because the namespace has no network."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return model
    files = ["*.json", "*.txt", "*.model", "*.safetensors"]
    return snapshot_download(
        model, allow_patterns=files, ignore_patterns="*/*", local_files_only=link.is_private()
    )


def main(argv: list[str]) -> int:
    args = parse(argv)
    folder = _download(args.model)
    if obstacle := link.enter_namespace(["-m", "benchmarks.curves", *argv]):
        raise SystemExit(
            f"Slowing the link needs a network namespace ({obstacle}). "
            "Install iproute2, and run as root or allow user namespaces."
        )
    job = CurveJob(
        Cluster("cpu", args.ranks),
        replace(WORKLOADS["tiny"], name=args.model, batch=args.batch, seq=args.seq),
        (EXACT, *dict.fromkeys(args.dtypes)),
        links=(link.Link(f"{args.link / 1e9:g} Gbit/s", args.link),),
        microbatches=(1,),
        steps=args.steps,
        model=folder,
        learning_rate=args.lr,
    )
    with tempfile.TemporaryDirectory(prefix="curves-") as scratch:
        launcher = Launcher(Path(scratch))
        curves = launcher.run(job)
    wrong = launcher.failures + problems(curves)
    document = {"arguments": argv, "curves": [*map(asdict, curves)], "problems": wrong}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps(document, indent=1) + "\n")
    if curves:
        say("\n" + report.table(curves))
        report.plot(curves, f"{args.model}, {args.ranks} CPU ranks, {job.links[0].name}", args.plot)
    for problem in wrong:
        say(f"PROBLEM: {problem}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
