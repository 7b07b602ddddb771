"""The cost model of `fsdpc plan`, against figures that others measured."""

import argparse
import json
from dataclasses import replace

import pytest

from benchmarks.published.__main__ import main as published
from benchmarks.published.runs import read_runs
from fsdpc.cli import plan as command
from fsdpc.compiler.offline.calibration import read_calibration
from fsdpc.compiler.offline.devices import PRESETS, Ring, find_device
from fsdpc.compiler.offline.gpus.roofline import Kernel
from fsdpc.compiler.offline.hardware import Hardware
from fsdpc.compiler.offline.job import Job
from fsdpc.compiler.offline.models import find_source
from fsdpc.compiler.offline.planning.fsdp2 import fsdp2_of
from fsdpc.compiler.offline.planning.planner import Planner
from tests.cli.test_plan_command import CALIBRATION, HERE, QUICK, ROOT

H100, GIB = PRESETS["h100"], 2**30


def test_small_products_and_short_rows_are_slower_as_measured():
    def cube(side):
        kernel = Kernel(6 * side**2, 2 * side**3, "bfloat16", shape=(1, side, side, side))
        return kernel.flops / PRESETS["a100"].seconds(kernel)

    def attention(keys):
        kernel = Kernel(1, 1e13, "bfloat16", True, (64, keys, keys, 128))
        return 1 / H100.attending("flash2").seconds(kernel)

    # TFLOP/s, from Azure's benchmarking guide and from cudnn-frontend.
    for side, measured in {1024: 119.4, 2048: 221.8, 4096: 228.0, 8192: 253.7}.items():
        assert cube(side) / cube(16384) == pytest.approx(measured / 256.5, rel=0.15)
    assert attention(4096) / attention(32768) == pytest.approx(297 / 346, rel=0.05)


def test_collectives_take_what_nccl_was_measured_to():
    # An all-reduce's bus bandwidth in a node of A100s, from Azure's benchmarking guide.
    for size, measured in {2**22: 71.4, 2**26: 167, 2**30: 228}.items():
        link = PRESETS["a100"].link(Ring(1), 8, size)
        seconds = link.all_reduce_latency + size * link.all_reduce_seconds_per_byte
        assert 2 * 7 / 8 * size / seconds / 1e9 == pytest.approx(measured, rel=0.25)

    def bandwidth(device, ranks):
        return (ranks - 1) / ranks / device.link(Ring(ranks), 1, 2**40).gather_seconds_per_byte

    assert [bandwidth(PRESETS["rtx4090"], n) for n in (4, 8)] == pytest.approx([24e9, 10e9])
    assert bandwidth(H100.on_pcie(), 8) == pytest.approx(28e9) == bandwidth(H100.on_pcie(), 16)
    assert bandwidth(PRESETS["mi300x"], 2) == pytest.approx(48e9)


def test_a_collective_slows_only_the_compute_that_hides_it():
    def lost(busy, world_size=8):
        rate = H100.link(Ring(8), 1).gather_seconds_per_byte
        return Hardware(H100).slowdown(Ring(8), world_size, busy / rate * 7 / 8, 1.0)

    assert [lost(busy) for busy in (0, 0.5, 1, 2)] == pytest.approx([0, 0.15, 0.3, 0])
    assert lost(0, world_size=64) == pytest.approx(3 * H100.lag)


def test_published_runs_are_forecast_as_the_docs_say(capsys, plan, tmp_path):
    pytest.importorskip("transformers")
    published(["--model", "mpt-125m"])
    row = capsys.readouterr().out.splitlines()[2]
    assert row in (ROOT / "docs/internals/forecast-model.md").read_text()
    (run,) = (each for each in read_runs() if each.model == "mpt-125m")
    (tmp_path / "config.json").write_text(json.dumps(run.config()))
    flags = "--world-size 8 --device a100 --batch 32 --seq 2048 --microbatches 2"
    found = plan(tmp_path, f"{flags} --checkpointing none --reduce-dtype bfloat16 --eager-loss")
    fsdp2, accuracy = found["fsdp2"], found["accuracy"]
    error = fsdp2["tokens_per_second_per_rank"] / run.tokens_per_second - 1
    assert row.split(" | ")[8] == f"{error:+.0%}"
    assert abs(error) < accuracy["tokens_per_second_error"] and not accuracy["outside"]
    rates = accuracy["tokens_per_second_by_attention"]
    assert rates["triton"] < found["tokens_per_second"] < rates["flash2"]
    logits = 32 * 2048 * 50368 * 4
    assert logits < fsdp2["reserved_bytes"] - fsdp2["peak_bytes"] < logits + GIB
    assert fsdp2["context_bytes"] + fsdp2["nccl_bytes"] == 2 * GIB


def test_a_file_and_flags_describe_the_same_device(plan, tmp_path):
    changes = {"like": "h100", "power_limit": 350, "fabric": "pcie", "attention": "cudnn"}
    (path := tmp_path / "Mine.json").write_text(json.dumps(changes | {"memory_gib": 20}))
    job = "--world-size 2 --batch 2 --seq 512 --checkpointing none --eager-layers --device"
    flags = "H100 --power-limit 350 --no-nvlink --attention cudnn --device-memory 20GiB"
    by_file, by_flags = (plan(f"{HERE}:Tied", f"{job} {each}") for each in (path, flags))
    assert by_file["fsdp2"] == by_flags["fsdp2"] and by_file["device"] == "Mine"
    outside = " ".join(by_file["accuracy"]["outside"])
    assert all(words in outside for words in ("Mine", "NVLink", "cuDNN", "small", "host"))
    assert find_device(str(path)).flops_per_second["bfloat16"] == pytest.approx(
        H100.flops_per_second["bfloat16"] / 2 ** (1 / 3)
    )
    path.write_text(json.dumps({"like": "h100", "gpus_per_node": 4, "network_gbit": 100}))
    small = Hardware(find_device(str(path)))
    within, across = (small.link(Ring(n), 1)[0].gather_seconds_per_byte for n in (4, 8))
    assert within == H100.link(Ring(4), 1).gather_seconds_per_byte < across / 30


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("v100", "rtx4090, mi300x or a JSON file"),
        ("h100 --power-limit 900", "between 175 and 700 W"),
        ("mi300x --attention cudnn", "Give flash2"),
        ({}, "no 'like'"),
        ({"like": "h100", "tflop": 1}, "'tflop' = 1. Give only these keys"),
        ({"like": "h100", "tflops": float("nan")}, "'tflops' = nan"),
        ({"like": "h100", "gpus_per_node": 0}, "a whole number"),
        ({"like": "l40s", "fabric": "nvlink"}, "give its 'node_bandwidth'"),
    ],
    ids=str,
)
def test_a_bad_device_gets_one_line(device, words, refusal, tmp_path):
    if isinstance(device, dict):
        (path := tmp_path / "device.json").write_text(json.dumps(device))
        device = path
    assert words in refusal(f"{HERE}:Tied", f"--world-size 2 --device {device}")


def test_a_calibration_finds_its_preset_by_the_cards_name(tmp_path):
    names = {"NVIDIA H100 PCIe": "h100-pcie", "NVIDIA GeForce RTX 4090": "rtx4090", "cpu": "h100"}
    for name, preset in names.items():
        (path := tmp_path / "calibration.json").write_text(
            json.dumps(CALIBRATION | {"device": name})
        )
        assert (found := read_calibration(path, None)).preset == preset
    # A CPU has no launches, waves or power limit, so it runs at the measured rates.
    kernel = Kernel(10**9, 0, "bfloat16", shape=(1, 8, 8, 8))
    assert [found.device.seconds(kernel._replace(flops=n)) for n in (0, 1e12)] == [1e-3, 1]


def test_a_job_may_be_over_its_budget_and_still_fit_the_device():
    tied = Planner(find_source(f"{HERE}:Tied", False), None, Hardware(H100))
    job = Job(2, batch=2, seq=512, checkpointing="none")
    peak, fits = fsdp2_of(tied, job).peak_bytes, []
    for share in (1, 0.97, 0.93):
        device = replace(H100, measured_usable=int(share * peak))
        planner = Planner(tied.source, None, Hardware(device))
        planner.rehearsals = tied.rehearsals
        fits.append(((column := fsdp2_of(planner, job)).fits, column.fits_device))
    assert fits == [(True, True), (False, True), (False, False)]


def test_a_forecast_says_that_a_window_is_priced_as_a_dense_mask(plan, tmp_path):
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, vocab_size=64)
    config = dict(model_type="mistral", num_attention_heads=8, sliding_window=32, **sizes)
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = plan(tmp_path, "--world-size 2 --device h100 --batch 1 --seq 64 --eager-layers")
    assert "sliding window" in " ".join(found["accuracy"]["outside"])


def calibrated(tmp_path, *flags, **changes):
    link = dict.fromkeys(CALIBRATION["link"], 1e-15)
    data = CALIBRATION | {"device": "NVIDIA H100 PCIe", "link": link} | changes
    (path := tmp_path / "calibration.json").write_text(json.dumps(data))
    command.add_arguments(parser := argparse.ArgumentParser())
    return command._hardware(parser.parse_args(["model", "--calibration", str(path), *flags]))


def test_flags_mean_the_same_beside_a_calibration(tmp_path):
    flags = "--device", "h100", "--no-nvlink", "--memory-bandwidth", "3350"
    hardware = calibrated(tmp_path, *flags)
    assert hardware.link(Ring(2), 1)[0][:4] == H100.on_pcie().link(Ring(2), 1)[:4]
    kernel = Kernel(10**9, 0, "bfloat16")
    assert hardware.device.seconds(kernel) == H100.seconds(kernel)


def test_a_measured_network_says_nothing_of_a_node(tmp_path):
    hardware = calibrated(tmp_path, "--device", "h100", ranks=16)
    link, note = hardware.link(Ring(8), 2)
    assert link == H100.link(Ring(8), 2) and "measured across nodes" in note
    assert hardware.link(Ring(16), 1)[0].gather_seconds_per_byte == 1e-15


def test_a_calibrated_card_that_is_known_has_a_utilisation(plan, tmp_path):
    calibrated(tmp_path)
    flags = f"--world-size 2 --calibration {tmp_path}/calibration.json {QUICK}"
    assert plan(f"{HERE}:wide", flags)["mfu"] > 0
