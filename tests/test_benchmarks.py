"""The benchmark harness, and that its peers train correctly. Nothing here reads a clock."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from benchmarks import gpu_check
from benchmarks.budgets import __main__ as budgets
from benchmarks.budgets import report
from benchmarks.budgets.study import Study, setup_of, spread_budgets
from benchmarks.contenders import names as contenders
from benchmarks.contenders.peers import build_peer
from benchmarks.contenders.trainers import Fsdpc, Trainer
from benchmarks.curves import __main__ as curves
from benchmarks.curves.job import Curve
from benchmarks.harness import link
from benchmarks.harness.jobs import Cluster, Job
from benchmarks.harness.models import build_batches, build_model
from benchmarks.harness.results import Forecast, Peak, Result, merge_ranks
from benchmarks.harness.slow_link import SlowLinks
from benchmarks.harness.workloads import WORKLOADS, Workload
from benchmarks.race import options
from benchmarks.race.peaks import Peaks
from benchmarks.reports import summary
from benchmarks.reports.table import format_race
from benchmarks.wire import __main__ as wire
from benchmarks.wire.job import Traffic
from fsdpc.compiler.options import Options
from fsdpc.runtime.comm.streams import CudaStreams
from fsdpc.runtime.model.sharding.ranks import COORDINATORS
from tests.support.ranks import DEVICE

JOB = Job(Cluster("cpu", 2), WORKLOADS["reference"], (), (link.LOOPBACK,), (1,), steps=2)


def result(name: str, seconds: float = 1.0, **fields: object) -> Result:
    base = Result(name, "loopback", 1, 100, [9.0], [seconds, 2 * seconds], [1.0, 1.0])
    return replace(base, **({"losses": [8.0, 7.0]} | fields))


def test_reference_workload_has_118_mb_of_weights() -> None:
    model = build_model(WORKLOADS["reference"], torch.device("meta"))
    assert round(sum(weight.nbytes for weight in model.parameters()) / 1e6) == 118


@pytest.mark.parametrize(
    ("text", "size"), [("123", 123), ("400MB", 400_000_000), ("1.5 gib", 3 * 2**29)]
)
def test_budgets_take_bytes_or_text(text: str, size: int) -> None:
    assert contenders.fsdpc_options(f"fsdpc:{text}")["memory_budget"] == size


def test_sweep_lies_strictly_between_the_peaks() -> None:
    assert contenders.sweep_names(100, 500, 3) == ["fsdpc:200", "fsdpc:300", "fsdpc:400"]
    assert contenders.sweep_names(100, 100, 3) == []


def test_sweep_brings_both_ends_and_memory() -> None:
    args = options.parse(["--contenders", "fsdp2", "fsdpc", "--sweep", "2"])
    assert args.contenders == ["fsdp2", "fsdpc", "fsdpc-min"]
    assert args.memory


@pytest.mark.parametrize(
    "argv", ["--contenders zero", "--contenders fsdpc:lots", "--link 2mbps", "--microbatches 0"]
)
def test_bad_arguments_are_named(argv: str, capsys: pytest.CaptureFixture[str]) -> None:
    with pytest.raises(SystemExit):
        options.parse(argv.split())
    assert repr(argv.split()[1]) in capsys.readouterr().err


def test_links_derive_from_the_floor() -> None:
    slow = link.slow_rate(weight_bytes=125_000_000, floor_seconds=1.5)
    rates = [link.resolve(n, slow).bits_per_second for n in ("slow", "very-slow", "800mbit")]
    assert rates == [2e9, 1e9, 8e8]


def test_only_a_private_namespace_is_shaped(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("BENCHMARKS_OUTER_NETNS", raising=False)
    monkeypatch.setattr(link, "subprocess", None)  # no command can run, whatever happens
    link.shape(link.LOOPBACK)
    with pytest.raises(RuntimeError, match="own namespace"):
        link.shape(link.Link("1gbit", 1e9))


def test_bytes_sent_are_those_of_the_loopback_device() -> None:
    table = "Inter-| Receive\n wlo: 1 0 0 0 0 0 0 0 2 0\n    lo:30 0 0 0 0 0 0 0 40 0\n"
    assert link.parse_bytes_sent(table) == 40


def test_ranks_merge_to_the_slowest_the_highest_and_the_mean_loss() -> None:
    first = result("ddp", 1.0, losses=[8.0, 6.0], peak=Peak(10, 9))
    second = result("ddp", 2.0, losses=[6.0, 4.0], peak=Peak(11, 8))
    merged = merge_ranks([first, second])
    assert (merged.seconds, merged.losses, merged.peak) == ([2, 4], [7, 5], Peak(11, 9))


def test_summary_gives_ratios_and_forecast_errors() -> None:
    ours = result(
        "fsdpc", 2.0, wire_bytes=[200, 200], forecast=Forecast(1, 190, 2.2), peak=Peak(60, 50, 51)
    )
    (race,) = summary.summarize(JOB, [result("floor", losses=[1.0, 1.0]), result("fsdp2", 3), ours])
    row = race["contenders"][2]
    assert (row["times_floor"], row["speedup_over_fsdp2"], row["wire"]) == (2.0, 1.5, 2.0)
    errors = [row["time_error"], row["wire_error"], row["peak_error"]]
    assert errors == pytest.approx([0.1, -0.05, 0.02])
    assert summary.problems(race) == []
    assert "+10.0%" in format_race(json.loads(json.dumps(race)))


def test_host_time_is_a_share_of_the_fair_peers() -> None:
    job = replace(JOB, cluster=Cluster("cpu", 8, fake=True))
    (race,) = summary.summarize(job, [result("floor"), result("fair", 5), result("fsdpc", 2)])
    row = race["contenders"][2]
    assert (row["seconds_over_floor_per_layer"], row["host_time_against_fair"]) == (1 / 8, 1 / 4)
    assert "of fair's" in format_race(race)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"losses": [8.0, 7.1]}, "other losses than fsdp2"),
        ({"losses": [8.0, float("nan")]}, "other losses than fsdp2"),
        ({"peak": Peak(all_steps=101, steady=90)}, "above its budget"),
        ({"late_graphs": 1}, "during the timed steps"),
    ],
)
def test_problems_are_reported(fields: dict[str, object], complaint: str) -> None:
    (race,) = summary.summarize(JOB, [result("fsdpc:100", **fields), result("fsdp2")])
    (problem,) = summary.problems(race)
    assert "fsdpc:100" in problem
    assert complaint in problem


def test_rounded_gathers_may_move_the_loss_a_little() -> None:
    assert Options.parse(contenders.fsdpc_options("fsdpc-int8")).gather_dtype == "int8"
    near, far = result("fsdpc-int8", losses=[8.0, 7.02]), result("fsdpc-float8", losses=[8.0, 7.2])
    (race,) = summary.summarize(JOB, [near, far, result("fsdpc")])
    (problem,) = summary.problems(race)
    assert "fsdpc-float8" in problem and problem.endswith("other losses than fsdpc")


def test_the_curves_count_only_if_something_was_rounded(tmp_path) -> None:
    exact = Curve("exact", [3.0, 2.0, 1.0], [0, 0, 0], [10**6] * 3, [3.0, 1.5])
    rounded = replace(exact, gather_dtype="int8", losses=[3.0, 1.75, 1.125], rounded=[0, 0.5, 0.5])
    assert curves.problems([exact, rounded]) == []
    assert "slower --link" in curves.problems([exact, replace(exact, gather_dtype="int8")])[0]
    assert "| int8 | 50% | 1 | -0.2500 | 3.0000 | 1.5000 |" in curves.report.table([exact, rounded])
    curves.report.plot([exact, rounded], "a title", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_full_run_covers_shapes_links_and_counts() -> None:
    args = options.parse(["--full", "--workload", "deep"])
    links = tuple(link.resolve(name, 1e9) for name in args.link)
    job = replace(JOB, links=links, microbatches=tuple(args.microbatches), loops_on_one_link=True)
    assert args.workload == ["deep"] and args.memory and args.compile_time
    assert [(each.name, count) for each, count in job.races()] == [
        *(("very-slow", count) for count in (1, 4, 16)),
        ("slow", 1),
        ("loopback", 1),
    ]


def test_every_ablation_is_a_pipeline() -> None:
    names = options.parse(["--ablation"]).contenders[2:]
    pipelines = {Options.parse(contenders.fsdpc_options(name)).passes for name in names}
    assert len(pipelines) == len(contenders.ABLATIONS)


def test_the_gpu_check_reports_each_outcome(tmp_path) -> None:
    stages = [
        gpu_check.Stage("hangs", "-c 'import time; time.sleep(600)'", 1),
        gpu_check.Stage("works", "-c 'print(6 * 7)'", 300),
        gpu_check.Stage("breaks", "-c 'raise SystemExit(3)'", 300),
    ]
    assert not gpu_check.check(stages, tmp_path, seconds=300, gpus=0)
    text = (tmp_path / "report.md").read_text()
    assert re.search("hangs.*OUT OF TIME.*works.*passed.*42.*breaks.*FAILED", text, re.DOTALL)


@pytest.mark.parametrize("gpus", [1, 8])
def test_the_gpu_checks_commands_are_valid(gpus: int, tmp_path) -> None:
    commands = [stage.arguments for stage in gpu_check.stages_for(gpus, tmp_path)]
    named = re.findall(r"(tests/\S+\.py)(?:::(\w+))?", " ".join(commands))
    assert len(named) == 15
    for file, name in named:
        assert f"def {name}" in (gpu_check.ROOT / file).read_text()
    races = [each.split()[2:] for each in commands if "benchmarks.race" in each]
    devices = [options.cluster_of(options.parse(each), gpus).device for each in races]
    assert devices == ["cuda"] * (4 if gpus == 1 else 2)


def train_beside_one_process(name: str, workload: Workload, microbatches: int) -> None:
    """Plain SGD, because AdamW would hide a gradient of the wrong scale."""
    world, cpu = dist.get_world_size(), torch.device("cpu")
    job = replace(JOB, cluster=Cluster("cpu", world), workload=workload, eager=True)
    model = build_model(workload, cpu)
    is_peer = not contenders.is_fsdpc(name)
    ours = build_peer(name, model, job) if is_peer else Fsdpc(name, model, job, microbatches)
    alone = Trainer(build_model(workload, cpu), job)
    batches = [build_batches(workload, microbatches, rank, cpu) for rank in range(world)]
    for trainer, mine in ((ours, batches[dist.get_rank()]), (alone, sum(batches, []))):
        trainer.optimizer = torch.optim.SGD(trainer.optimizer.param_groups[0]["params"], lr=0.5)
        for _ in range(3):
            trainer.step(mine)
    for found, expected in zip(ours.model.parameters(), alone.model.parameters(), strict=True):
        whole = found.full_tensor() if isinstance(found, DTensor) else found
        torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-5)


SMALL = replace(WORKLOADS["tiny"], layers=2)
LORA = replace(SMALL, lora_rank=8)
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="these are gloo's collectives")


def train_on_the_cuda_path() -> None:
    known = dict(COORDINATORS)  # a contender forgets them, and these ranks serve other tests
    try:
        train_beside_one_process(contenders.CUDA_PATH, replace(SMALL, layers=1), 1)
        (coordinator,) = COORDINATORS[dist.group.WORLD].values()
        assert isinstance(coordinator.peers.streams, CudaStreams)
    finally:
        COORDINATORS.clear()
        COORDINATORS.update(known)


@on_the_cpu
@pytest.mark.parametrize("name", [*contenders.HAND_TUNED, "fair-tuned", "fsdp2", "fsdp2-tuned"])
def test_fsdp2_settings_match_one_process(ranks, name: str) -> None:
    ranks(2, "cpu").run(train_beside_one_process, name, SMALL, 1)


@on_the_cpu
def test_the_cuda_path_matches_one_process(ranks) -> None:
    ranks(2, "cpu").run(train_on_the_cuda_path)


@pytest.mark.sampled(3)
@on_the_cpu
@pytest.mark.parametrize(
    ("name", "workload", "world"),
    [
        ("fair", SMALL, 3),
        ("fair-tuned", SMALL, 2),
        ("fair-chunked-all", replace(SMALL, tied=True), 2),
        ("fair-chunked-selective", replace(SMALL, family="gpt2", tied=True), 2),
        ("fair", LORA, 2),
        ("fair-chunked-half", LORA, 2),
        ("fair-frozen-whole", LORA, 2),
    ],
)
def test_the_fair_peer_accumulates(ranks, name: str, workload: Workload, world: int) -> None:
    ranks(world, "cpu").run(train_beside_one_process, name, workload, 3)


def test_the_long_workload_and_lora_are_as_documented() -> None:
    long, lora = (build_model(WORKLOADS[name], torch.device("meta")) for name in ("long", "lora"))
    assert round(sum(weight.nbytes for weight in long.parameters()) / 1e6) == 55
    assert sum(w.numel() for w in lora.parameters() if w.requires_grad) == 8 * 2 * 2 * 8 * 512


def test_workloads_share_the_reference_link() -> None:
    measured = []

    def run(job: Job) -> list[Result]:
        measured.append(job.workload.name)
        return [result("floor")]

    links = SlowLinks(SimpleNamespace(run=run))
    jobs = [replace(JOB, workload=WORKLOADS[name]) for name in ("long", "lora", "reference")]
    assert len({links.resolve(job, ["slow"]) for job in jobs}) == 1
    assert measured == ["reference"]


def test_the_targets_cover_every_workload_and_take_overrides() -> None:
    runs = options.runs(["--targets"])
    assert [(*run.workload, *run.link, *run.microbatches) for run in runs] == [
        ("tight", "slow", 8),
        ("ragged", "slow", 8),
        ("reference", "slow", 1),
        ("reference", "loopback", 1),
        ("reference", "very-slow", 4),
        ("lora", "slow", 1),
        ("long", "slow", 1),
        ("reference", "slow", 1, 4),
        ("split", "slow", 1),
        ("tiny", "loopback", 1),
    ]
    assert runs[-1].fake_world == 8 and not runs[-1].memory
    assert options.runs(["--targets", "host", "--ranks", "2"])[0].fake_world is None
    assert all(run.memory and {"floor", "fair", "fsdpc"} <= {*run.contenders} for run in runs[2:7])
    assert runs[2].cold_starts == ["fair", "fsdpc"]
    (run,) = options.runs(["--targets", "lora", "--steps", "2", "--times-only"])
    assert (run.workload, run.steps, run.memory, run.cold_starts) == (["lora"], 2, False, [])


def test_a_peers_peak_becomes_a_budget_and_is_measured_once() -> None:
    measured = []

    def run(job: Job) -> list[Result]:
        measured.append(job.contenders)
        return [result("fair", peak=Peak(100 * job.microbatches[0], 1))]

    peaks, raced = Peaks(SimpleNamespace(run=run)), result("fair")
    job = replace(JOB, contenders=("fair", "fsdpc@fair"), microbatches=(1, 4))
    found = [peaks.with_budgets(part).contenders for part in job.by_count()]
    peaks.add(job, [raced])
    assert found == [("fair", "fsdpc:100"), ("fair", "fsdpc:400")]
    assert raced.peak.all_steps == 100 and measured == [("fair",)] * 2


@pytest.mark.parametrize(
    ("given", "count", "expected"),
    [
        ([300], 5, [100, 200, 300, 400, 500]),
        ([50, 900], 4, [50, 100, 300, 900]),
        ([300, 400], 0, [300, 400]),
    ],
)
def test_budgets_fill_the_widest_gaps(given: list[int], count: int, expected: list[int]) -> None:
    assert spread_budgets(given, 100, 500, count) == expected


def saved_study(tmp_path: Path) -> list[str]:
    """Writes a finished study, in which one budget was refused. Returns its arguments."""
    argv = f"--settings fair fair-all --budgets 3 --steps 2 --json {tmp_path}/s.json".split()
    job = budgets.job_of(budgets.parse(argv))
    study = Study(setup_of(job), link.LOOPBACK, {})
    for name, seconds, megabytes in [
        *(("floor", 1.0, 900), ("fair", 3.0, 700), ("fair-all", 4.0, 100)),
        *(("fsdpc-min", 3.5, 200), ("fsdpc", 2.0, 600)),
        *(("fsdpc:208000000", 3.0, 209), ("fsdpc:700000000", 2.0, 630)),
    ]:
        study.results[name] = result(name, seconds, peak=Peak(megabytes * 10**6, 1))
    study.results["fsdpc:100000000"] = Result("fsdpc:100000000", "loopback", 1, 0, refusal="no")
    study.save(job.file)
    return argv


def test_a_finished_study_is_reported_without_measuring(tmp_path, monkeypatch, capsys) -> None:
    monkeypatch.setattr(budgets, "_measure", None)
    assert budgets.main(saved_study(tmp_path)) == 1
    assert re.findall("PROBLEM: (.*)", capsys.readouterr().out) == [
        "fsdpc:208000000 peaked at 209000000 bytes, above its budget"
    ]
    tables = (tmp_path / "s.md").read_text()
    assert "| fair FSDP2 | 700.0 | 3.00 | 67% | 630.0 | 2.00 | 67% | 1.50 |" in tables
    assert "| all checkpointed | 100.0 | 4.00 | 67% | refused |" in tables
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")


def test_a_study_resumes_only_what_is_missing(tmp_path) -> None:
    argv = saved_study(tmp_path)

    def left(more: str) -> tuple[list[str], int]:
        args = budgets.parse(argv + more.split())
        job = budgets.job_of(args)
        study = budgets.resume(job, args)
        return study.unmetered(job), study.rounds(job)

    assert left("--budgets 4") == (["fsdpc:416000000"], 2)
    assert left("--again times") == ([], 0)
    assert left("--again fsdpc") == (["fsdpc-min", "fsdpc"], 0)
    for more, complaint in [("--seq 8", "seq=512, not 8"), ("--link 1gbit", "not '1gbit'")]:
        with pytest.raises(SystemExit, match=f"{complaint}.*--again all"):
            left(more)
    (tmp_path / "s.json").write_text("[]")
    with pytest.raises(SystemExit, match="no study of budgets"):
        left("")


def test_a_study_marks_a_plan_that_changed_and_other_losses(tmp_path) -> None:
    job = budgets.job_of(budgets.parse(saved_study(tmp_path)))
    study = Study.load(job.file)
    ours = study.results["fsdpc"]
    ours.peak, ours.forecast = replace(ours.peak, forecast=100), Forecast(110, 0, 1.0)
    ours.losses = [8.0, 7.1]
    assert "| 600.0\\* |" in report.tables(study, job)
    assert "fsdpc learned other losses than fair-all" in report.problems(study, job)


def test_the_wire_counts_only_if_the_results_agree() -> None:
    peer = Traffic("fair", 1.0, 1.0, 1.0, [8.0], [[1, 2]])
    ours = replace(peer, contender="fsdpc")
    assert wire.problems(JOB, [peer, ours]) == []
    assert len(wire.problems(JOB, [peer, replace(ours, tokens=[[1, 3]], losses=[7.0])])) == 2
