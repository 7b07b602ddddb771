"""`make gpu-check`: the CUDA tests and a race with FSDP2, on whatever GPUs there are."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent

# What only a GPU can show of the values: Triton's kernels, cuBLAS's mixed products, attention.
_KERNEL_TESTS = (
    "parity/test_recompute.py::test_a_llama_under_inductor_with_each_level_and_the_chunked_loss",
    "parity/test_chunked_loss.py::test_the_heads_gradient_in_16_bits_is_as_exact_as_a_dense_one",
    "compiler/test_masks.py::test_one_graph_gives_torchs_values_for_every_length",
    "parity/test_tiles.py::test_with_jamming",
)
_STREAM_TESTS = (
    "runtime/test_runtime.py::test_random_delays_change_nothing",
    "parity/test_training.py::test_one_rank",
    "runtime/test_budget.py::test_budgets_hold_and_the_forecast_is_close",
    "parity/test_training.py::test_mixed_precision",
    "api/test_fully_shard.py::test_offload",
)
_VALUE_TESTS = (
    "parity/test_products.py::test_a_gpu_multiplies_straight_into_the_dtype_of_the_reduction",
    "parity/test_autograd.py::test_checkpointing_costs_no_extra_gather[wrapper-eager]",
    "parity/test_jammed_state.py::test_draws_logs_and_collectives_keep_their_order",
    "parity/test_jammed_state.py::test_a_gpu_undoes_a_cancelled_forwards_write_that_moved_no_version",
    "runtime/test_cuda_platform.py::test_a_pinned_input_may_be_refilled_at_once",
)
_TIGHT_PARAMETERS, _TIGHT_ROOM = 750_000_000, 4_000_000_000
_PEERS = "--contenders fsdp2 fsdp2-tuned fsdpc"
_TIGHT = "--batch 1 --microbatches 8 --sequential --contenders"
# The first link is as fast as NVLink among 8 H100s, and the second as one InfiniBand port.
_FAST, _SLOW = (f"--fake-world 8 --link {rate}gbit" for rate in (2800, 400))
_ON_ONE_GPU = {
    "8b": f"--workload 8b --seq 4096 {_FAST} --sequential {_PEERS}",
    "1b": f"--workload 1b {_FAST} 400gbit {_PEERS} --steps 20",
    # Its shards, gradients and state take 12 GB.
    "offload": "--workload 1b --layers 8 --sequential --contenders fsdp2-offload fsdpc:11GB",
    # Its budget has no room for the whole weights or gradients. It takes over 3 minutes, so it
    # comes last, and has all the time that is left.
    "tight": f"--workload 8b {_SLOW} {_TIGHT} fsdpc:30GB expert fsdp2 --steps 3",
}


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: str  # of Python
    share: float  # of the time that is left when it starts, among the stages that are left


def stages_for(gpus: int, folder: Path) -> list[Stage]:
    """The tests' ranks use NCCL, and share GPUs if there are too few. One GPU races as a rank of
    eight, on the link of `harness/paced_link.py`.
    """

    def race(name: str, arguments: str) -> Stage:
        common = f"--fused --steps 5 --json {shlex.quote(str(folder / f'{name}.json'))}"
        share = {"tight": 3, "8b": 2}.get(name, 1.3)
        return Stage(f"the race `{name}`", f"-m benchmarks.race {common} {arguments}", share)

    model, state = "--workload 1b --layers 8", 16 * _TIGHT_PARAMETERS // max(gpus, 1)
    races = {
        "1b": f"{model} --sequential {_PEERS}",
        "tight": f"{model} --seq 512 {_TIGHT} fsdpc:{state + _TIGHT_ROOM} expert fsdp2",
    }
    if gpus < 2:
        races = _ON_ONE_GPU if gpus else {"tiny": f"--workload tiny --link loopback {_PEERS}"}
    paths = *_KERNEL_TESTS, *_VALUE_TESTS, *_STREAM_TESTS, "runtime/cluster/test_nccl.py"
    workers = max((os.cpu_count() or 1) // 3, 1)
    tests = f"-m pytest -q -rfE -p no:cacheprovider -n {workers} --dist worksteal "
    launch = f"-m torch.distributed.run --standalone --nproc-per-node {gpus} " * (gpus > 1)
    transports = f"{launch}-m benchmarks.transports --workload {'8b' if gpus else 'tiny'}"
    return [
        Stage("kernels, streams and NCCL", tests + " ".join(f"tests/{p}" for p in paths), 2.5),
        Stage("coalesced against packed", transports, 0.5),
        *(race(*each) for each in races.items()),
    ]


def run_stage(stage: Stage, seconds: float, log: Path, device: str) -> str:
    """The outcome. A stage that overruns is killed, with all of its ranks."""
    command = [sys.executable, *shlex.split(stage.arguments)]
    environment = os.environ | {"FSDPC_TEST_DEVICE": device, "PYTHONUNBUFFERED": "1"}
    with log.open("a") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, cwd=ROOT, env=environment, start_new_session=True
        )
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def check(stages: list[Stage], folder: Path, seconds: float, gpus: int) -> bool:
    """Each stage's output goes to log.txt as it comes, and the report is rewritten after each. So
    an interrupted check keeps what it found.
    """
    machine = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "no GPU: a rehearsal only"
    lines = ["# GPU check", "", f"{machine}; torch {torch.__version__}"]
    deadline, passed, log = time.monotonic() + seconds, True, folder / "log.txt"
    log.write_text("")
    for index, stage in enumerate(stages):
        print(f"[{index + 1}/{len(stages)}] {stage.name}", flush=True)
        began, start = time.monotonic(), log.stat().st_size
        allowed = (deadline - began) * stage.share / sum(each.share for each in stages[index:])
        outcome = run_stage(stage, allowed, log, "cuda" if gpus else "cpu")
        passed &= outcome == "passed"
        outcome += f" in {time.monotonic() - began:.0f} s"
        print(f"      {outcome}", flush=True)
        ending = log.read_bytes()[start:].decode(errors="replace").splitlines()[-25:]
        lines += ["", f"## {stage.name}", "", outcome]
        lines += ["", "```", f"$ python {stage.arguments}", *ending, "```"]
        (folder / "report.md").write_text("\n".join(lines) + "\n")
    return passed


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check"), metavar="FOLDER")
    parser.add_argument("--minutes", type=float, default=12, help="for all stages together")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU")
    args = parser.parse_args(argv)
    gpus = 0 if args.rehearse else torch.cuda.device_count()
    if not gpus and not args.rehearse:
        parser.error(
            f"torch {torch.__version__} sees no GPU. Install a CUDA build of torch, or add "
            "--rehearse to try the check on the CPU."
        )
    args.out = args.out.resolve()  # the stages run in the project's folder
    args.out.mkdir(parents=True, exist_ok=True)
    passed = check(stages_for(gpus, args.out), args.out, args.minutes * 60, gpus)
    print(f"The report is {args.out / 'report.md'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
