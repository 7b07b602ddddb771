"""Forecast a job's memory and speed, with no GPU, no weights and no other ranks."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import gc
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from fsdpc.cli.errors import CommandError
from fsdpc.cli.paths import file_path

if TYPE_CHECKING:
    from fsdpc.compiler.offline.hardware import Hardware
    from fsdpc.compiler.offline.job import Job
    from fsdpc.compiler.offline.planning.planner import Planner
    from fsdpc.compiler.offline.search.answer import Answer

_DTYPES = ("bfloat16", "float16", "float32")
_OPTIMIZERS = ("adamw", "adamw-fused", "adamw-8bit", "adafactor", "muon", "sgd")
_LARGEST = 1 << 24
# They default to 1, and a search holds those that are given.
_COUNTS = ("replicas", "tensor_parallel", "expert_parallel", "batch", "microbatches")
# transformers takes a second to import these if it finds them, and no config's forecast uses them.
_UNUSED = ("torchao", "kernels")
_DEVICES = "a100, a100-40gb, h100, h100-pcie, h200, b200, l40s, rtx4090, mi300x"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add: Callable[..., Any] = parser.add_argument
    add("model", help="a Hugging Face config file, folder or model name, or module:function")
    add("--layers", action="append", metavar="CLASS", help="a class of the model's layers")
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    add("--report", type=file_path, metavar="FILE", help="also write the plan's HTML report")

    add = parser.add_argument_group("the question").add_argument
    sought = ("batch", "seq", "world-size", "layout")
    add("--find", choices=sought, help="the largest, longest, smallest or fastest that fits")
    add("--tokens", type=_tokens, metavar="N", help="of the whole run, such as 20B, for its time")

    add = parser.add_argument_group("the job").add_argument
    count: dict[str, Any] = {"type": _count, "metavar": "N"}
    add("--world-size", **count, help="ranks, with one GPU each")
    add("--replicas", **count, help="for HSDP, groups that each shard a copy (1)")
    add("--tensor-parallel", **count, help="ranks that split each layer (1)")
    add("--expert-parallel", **count, help="ranks that divide a layer's experts (1)")
    add("--batch", **count, help="rows in one rank's microbatch (1)")
    add("--seq", **count, help="tokens in a row")
    add("--microbatches", **count, help="in one step (1)")
    add("--global-batch", **count, help="rows in one step, over all ranks; sets the microbatches")
    add("--param-dtype", choices=_DTYPES, default="bfloat16", help="of compute (bfloat16)")
    add("--reduce-dtype", choices=_DTYPES, default="float32", help="of reductions (float32)")
    policies = ("auto", "none", "selective", "full")
    add("--checkpointing", choices=policies, default="auto", help="auto: the planner's (auto)")
    add("--eager-loss", action="store_true", help="the loss is dense, and runs uncompiled")
    add("--eager-layers", action="store_true", help="the layers run uncompiled")
    add("--attention", choices=("flash2", "cudnn", "triton"), help="its kernel, if you know it")
    add("--budget", default="auto", metavar="SIZE", help="auto, min, 40GiB or 80%% (auto)")
    add("--host-budget", default="auto", metavar="SIZE", help="for each rank; 0 for none (auto)")

    add = parser.add_argument_group("the kind of training").add_argument
    add("--optimizer", type=str.lower, choices=_OPTIMIZERS, default="adamw", help="(adamw)")
    add("--lora", type=_count, metavar="RANK", help="train only adapters on the linear layers")
    add("--load-in-4bit", action="store_true", help="with --lora, their frozen weights are NF4")
    add("--offload", action="store_true", help="shards and the optimizer are on the host")
    add("--reference", action="store_true", help="a frozen copy also reads each microbatch")
    add("--images", **count, help="in each row, for a vision-language model")
    add("--image-size", type=_pixels, metavar="PIXELS", help="such as 448 or 1280x720 (448)")

    add = parser.add_argument_group("the hardware").add_argument
    add("--device", metavar="NAME", help=f"{_DEVICES} or a JSON file")
    add("--calibration", type=file_path, metavar="FILE", help="fsdpc.record's calibration.json")
    add("--device-memory", metavar="SIZE", help="of one GPU, such as 40GiB")
    add("--memory-bandwidth", type=_figure, metavar="GB/S", help="of one GPU")
    add("--tflops", type=_figure, metavar="N", help="that a large matrix product reaches")
    add("--power-limit", type=_figure, metavar="WATTS", help="if it is below the card's own")
    add("--no-nvlink", action="store_true", help="a node's GPUs have only PCIe between them")
    add("--link-bandwidth", type=_figure, metavar="GB/S", help="bus bandwidth in a shard group")
    add("--link-latency", type=_figure, metavar="MICROSECONDS", help="of one of its collectives")


def _check(args: argparse.Namespace) -> None:
    """What the flags alone show, before torch is imported."""
    if args.world_size is None and args.find != "world-size":
        raise CommandError("Give --world-size, or --find world-size for the smallest that fits.")
    if args.find and getattr(args, args.find.replace("-", "_"), None):
        raise CommandError(f"--find {args.find} chooses --{args.find}, so leave that flag out.")
    if args.find == "layout" and not args.global_batch:
        raise CommandError("--find layout needs --global-batch, the rows in one step.")
    if args.find not in (None, "seq") and args.global_batch and args.microbatches:
        raise CommandError("In a search --global-batch sets --microbatches, so leave that out.")
    if args.load_in_4bit and not args.lora:
        raise CommandError("--load-in-4bit needs --lora RANK, since 4-bit weights are frozen.")
    if args.image_size and not args.images:
        raise CommandError("--image-size needs --images, the number of them in each row.")
    if args.device is None and args.calibration is None:
        raise CommandError(f"Give --device ({_DEVICES} or a file), or --calibration FILE.")
    if (args.batch or 1) * (args.seq or 1) > _LARGEST:
        raise CommandError(
            f"--batch {args.batch} with --seq {args.seq} is over {_LARGEST:,} tokens. They are "
            "for one rank's microbatch, not the whole step."
        )
    if args.report and (os.path.isdir(args.report) or not os.path.isdir(args.report.parent)):
        raise CommandError(f"--report is {args.report}. Give a file in a folder that exists.")


def run(args: argparse.Namespace) -> int:
    _check(args)
    with _quiet_stdout(), _no_log_warnings(), _rare_collections():
        from fsdpc.compiler.offline.errors import PlanError
        from fsdpc.passes.ir.errors import InvalidIR

        try:
            text = _forecast(args)
        except PlanError as error:
            raise CommandError(str(error)) from None
        except (InvalidIR, OverflowError) as error:  # such as sizes beyond 64 bits
            raise CommandError(f"{args.model} cannot be planned: {error}") from None
    print(text)
    return 0


def _forecast(args: argparse.Namespace) -> str:
    from fsdpc.compiler.offline.models import find_source, names_function
    from fsdpc.compiler.offline.planning.ahead import fsdp2_ahead
    from fsdpc.compiler.offline.planning.planner import Planner
    from fsdpc.compiler.offline.summary import as_text, summarise, summarise_search
    from fsdpc.compiler.offline.workloads.images import Images

    hardware = _hardware(args)
    asked = _job(args, hardware)
    images = Images(args.images or 0, args.image_size)
    if args.owns_process and not args.trust_remote_code and not names_function(args.model):
        for name in _UNUSED:
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    source = find_source(args.model, args.trust_remote_code, images)
    planner = Planner(source, args.layers, hardware)
    if args.find:
        planner.progress = _show_progress
        job = (answer := _search(args, planner, asked)).candidates[0].job
        summary = summarise_search(planner, args.find, answer, args.tokens)
    else:
        with fsdp2_ahead(planner, job := planner.feasible(asked)) as started:
            if not planner.plan(job)[0].fits:  # so remedies are sought
                planner.progress = _show_progress
            summary = summarise(planner, job, args.tokens, started)
    if args.report:
        from fsdpc.compiler.inspect.report.page import write_report

        title = f"{summary['model']} on {job.world_size} x {summary['device']}"
        try:
            stages = planner.plan(job)[1].stages()
            write_report(args.report, stages, title=title, microbatches=job.microbatches)
        except OSError as error:
            raise CommandError(f"{args.report} cannot be written ({error.strerror}).") from None
    return json.dumps(summary, indent=2) if args.json else as_text(summary, job)


def _search(args: argparse.Namespace, planner: Planner, job: Job) -> Answer:
    from fsdpc.compiler.offline.search import layouts, sizes

    if args.find == "world-size":
        return sizes.smallest_cluster(planner, planner.feasible(job))
    if args.find == "layout":
        return layouts.best_layout(planner, job, [name for name in _COUNTS if vars(args)[name]])
    return (sizes.largest_batch if args.find == "batch" else sizes.longest_rows)(planner, job)


def _show_progress(doing: str, job: Job) -> None:
    from fsdpc.compiler.offline.search.answer import LAYOUT, as_flags

    names = ("world_size", *LAYOUT, "seq", "checkpointing")
    values = {name: getattr(job, name) for name in names}
    shown = {
        name: value for name, value in values.items() if value is True or value not in (1, "auto")
    }
    print(f"fsdpc plan: {doing} {as_flags(shown)}".rstrip(), file=sys.stderr, flush=True)


def _job(args: argparse.Namespace, hardware: Hardware) -> Job:
    from fsdpc.compiler.offline.job import Job
    from fsdpc.passes.ir.formulas import show_bytes

    budget = _budget(args.budget, hardware.device.memory_bytes)
    # An H100 has a little less than the 80 GiB of its name.
    if isinstance(budget, int) and budget > 1.02 * (most := hardware.device.memory_bytes):
        raise CommandError(
            f"--budget {args.budget} is more than the device's {show_bytes(most)}. Lower it, or "
            "give --device-memory."
        )
    counts: dict[str, Any] = {name: vars(args)[name] or 1 for name in _COUNTS}
    job = Job(
        args.world_size or 1,
        **counts,
        seq=args.seq,
        param_dtype=args.param_dtype,
        reduce_dtype=args.reduce_dtype,
        checkpointing=args.checkpointing,
        compiled_loss=not args.eager_loss,
        chunked_loss=not args.eager_loss,
        budget=budget,
        host_budget=_host_budget(args.host_budget),
        compiled_layers=not args.eager_layers,
        global_batch=args.global_batch,
        optimizer=args.optimizer,
        offload=args.offload,
        lora=args.lora or 0,
        four_bit=args.load_in_4bit,
        reference=args.reference,
    )
    if job.fault and args.find not in ("world-size", "layout"):  # those two arrange the ranks
        raise CommandError(job.fault)
    if args.microbatches not in (None, job.microbatches):
        raise CommandError(
            f"--global-batch {job.global_batch} makes {job.microbatches} microbatches, and "
            f"--microbatches is {args.microbatches}. Leave one out."
        )
    return job


def _hardware(args: argparse.Namespace) -> Hardware:
    """A flag overrides the calibration, which overrides the preset."""
    from fsdpc.compiler.offline.calibration import read_calibration
    from fsdpc.compiler.offline.devices import Device, find_device
    from fsdpc.compiler.offline.hardware import Hardware

    preset = None if args.device is None else find_device(args.device)
    calibration = args.calibration and read_calibration(args.calibration, preset)
    device = calibration.device if calibration else preset
    assert device is not None
    if args.power_limit:
        device = device.limited_to(args.power_limit)
    if args.attention:
        device = device.attending(args.attention)
    if args.no_nvlink:
        device = device.on_pcie()
        calibration = calibration and replace(calibration, is_capped=True)
    if args.device_memory is not None:
        size = _device_memory(args.device_memory)
        device = replace(device, memory_bytes=size, measured_usable=None)
    if args.memory_bandwidth:
        rate = args.memory_bandwidth * 1e9  # the card's own figure, of which kernels reach a share
        device = replace(device, memory_bytes_per_second=rate, memory_share=Device.memory_share)
    if args.tflops:
        rates = {**device.flops_per_second, args.param_dtype: args.tflops * 1e12}
        device = replace(device, flops_per_second=rates)
    bandwidth = args.link_bandwidth and args.link_bandwidth * 1e9
    return Hardware(device, calibration, bandwidth, args.link_latency and args.link_latency / 1e6)


def _budget(text: str, total: int) -> int | str:
    from fsdpc.compiler.options import Options, parse_budget

    with contextlib.suppress(ValueError):
        return Options(memory_budget=parse_budget(text)).budget_on(total)
    raise CommandError(
        f"--budget is {text!r}. Give auto, min, a size such as 40GiB, 40G or 40GB, or a share of "
        "the device's memory such as 80%."
    )


def _host_budget(text: str) -> int | None:
    from fsdpc.compiler.options import parse_host_budget

    with contextlib.suppress(ValueError):
        return parse_host_budget(text)
    raise CommandError(f"--host-budget is {text!r}. Give auto, 0, or a size such as 100GiB.")


def _device_memory(text: str) -> int:
    from fsdpc.compiler.options import parse_budget

    with contextlib.suppress(ValueError):
        if isinstance(size := parse_budget(text), int):
            return size
    raise CommandError(f"--device-memory is {text!r}. Give a size such as 40GiB, 40G or 40GB.")


def _count(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 1 <= int(text) <= _LARGEST:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {_LARGEST}")


def _tokens(text: str) -> int:
    if match := re.fullmatch(r"((?:\d{1,19}\.?\d*|\.\d+)(?:e\+?\d\d?)?)([kmbt]?)", text.lower()):
        count = int(Fraction(match[1]) * 1000 ** " kmbt".index(match[2] or " "))
        if 1 <= count <= 10**18:
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is no count of tokens, such as 500M, 20B or 1.5T")


def _pixels(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([1-9]\d{0,3})(?:x([1-9]\d{0,3}))?", text.lower()):
        return int(match[1]), int(match[2] or match[1])
    raise argparse.ArgumentTypeError(f"{text!r} is no size such as 448 or 1280x720, up to 9999")


def _figure(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1e-6 <= float(text) <= 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1e-6 to 1e9")


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Searching torch's and transformers' objects for garbage would take a fifth of the time."""
    before = gc.get_threshold()
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # Python searches them again as it exits
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def _no_log_warnings() -> Iterator[None]:
    """They are about kernels that will not run, as torchao's are when transformers imports it."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _quiet_stdout() -> Iterator[None]:
    """What a model's code prints goes to stderr, even from C or a child process."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
