"""Runs passes and the verifier on IR text, and prints the module or its Python."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import os
import sys
from pathlib import Path

from fsdpc.cli.errors import CommandError
from fsdpc.cli.paths import file_path
from fsdpc.compiler.inspect.report.files import write_whole
from fsdpc.compiler.schedule.emitter import emit
from fsdpc.passes.analysis.verify import Verify
from fsdpc.passes.ir.errors import InvalidIR, PassError
from fsdpc.passes.ir.source import Source, place_of
from fsdpc.passes.ir.structure import pending
from fsdpc.passes.pipeline import (
    BY_NAME,
    PIPELINE,
    Pass,
    blame,
    check_order,
    pass_name,
    run_passes,
    user_pass,
)
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.passes.upgrade import upgrade


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", help="a step's module, as in a dump, or - for stdin")
    add("-o", "--output", type=file_path, metavar="FILE", default="-", help="stdout by default")
    add("--emit-python", action="store_true", help="write the program in place of the module")
    add(
        "--locations",
        action=argparse.BooleanOptionalAction,
        help="write each op's loc(...); by default, if FILE has them",
    )
    add("--no-verify", action="store_true", help="check the structure, but no other rule")
    add("--list-passes", action="store_true", help="print the passes in pipeline order, and exit")
    add = parser.add_argument_group("passes, which run in the order given").add_argument
    add(
        "--passes",
        action="extend",
        type=lambda text: [name.strip() for name in text.split(",") if name.strip()],
        metavar="A,B",
        help="names of passes, module:function for your own, or all for the pipeline",
    )
    add(
        "--start-after",
        dest="passes",
        action="extend",
        type=_passes_after,
        metavar="PASS",
        help="the rest of the pipeline, for the dump of that pass",
    )
    for name, transform in BY_NAME.items():
        add(f"--{name}", dest="passes", action="append_const", const=name, help=_job(transform))


def run(args: argparse.Namespace) -> int:
    if args.list_passes:
        for name, transform in BY_NAME.items():
            print(f"{name:24}{_job(transform)}")
        return 0
    if args.file is None:
        raise CommandError("give a FILE of IR, or - for stdin")
    if args.no_verify and args.emit_python:
        raise CommandError("--emit-python needs a verified module; drop --no-verify")
    name = "<stdin>" if args.file == "-" else args.file
    # What a user's pass prints must not end up in the module's text.
    with contextlib.redirect_stdout(sys.stderr):
        passes = [transform for each in args.passes or () for transform in _find(each)]
        text = _read(args.file, name)
        try:
            result = _transform(text, passes, args)
        except InvalidIR as error:
            line, column = place_of(error)
            raise CommandError(f"{name}:{line}:{column}: [{error.rule}] {error.message}") from None
        except PassError as error:
            raise CommandError(f"{name}: {error}") from None
    _write(args.output, result)
    return 0


def _transform(text: str, passes: list[Pass], args: argparse.Namespace) -> str:
    source = Source(text)
    upgrade(source.step)
    check_order(list(map(pass_name, passes)), source.step)
    try:
        step = run_passes(source.step, passes)
    except MemoryBudgetError as error:
        raise InvalidIR(str(error), "budget", source.step.location) from None
    try:
        if not args.no_verify:
            Verify(so_far=not args.emit_python)(step)
    except InvalidIR as error:
        error.message += blame(passes, failed=False)
        if args.emit_python and (waiting := pending(step)):
            error.message += f". The module still needs {', '.join(waiting)}"
        raise
    if args.emit_python:
        return emit(step)
    return source.text(source.has_locations if args.locations is None else args.locations)


def _job(transform: Pass) -> str:
    summary = (sys.modules[type(transform).__module__].__doc__ or "").partition(".")[0]
    return summary[:1].lower() + summary[1:]


def _passes_after(name: str) -> list[str]:
    stages = ["import", *BY_NAME]
    if name not in stages:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(stages)}")
    return stages[stages.index(name) + 1 :]


def _find(name: str) -> tuple[Pass, ...]:
    if name == "all":
        return PIPELINE
    if name in BY_NAME:
        return (BY_NAME[name],)
    module, _, attribute = name.partition(":")
    if not attribute:
        raise CommandError(
            f"there is no pass {name!r}. Give all, module:function, or one of {', '.join(BY_NAME)}"
        )
    # `python -m fsdpc` finds modules in the current folder, and so must the `fsdpc` script.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:  # importing runs the user's code
        raise CommandError(f"cannot load {name!r}: {type(error).__name__}: {error}") from None
    if isinstance(function, type) or not callable(function):
        raise CommandError(f"{name!r} is {function!r}. Name a function that takes the step.")
    return (user_pass(function),)


def _read(path: str, name: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return data.decode("utf-8").removeprefix("\N{BYTE ORDER MARK}")
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        column = error.start - data.rfind(b"\n", 0, error.start)
        raise CommandError(f"{name}:{line}:{column}: [syntax] IR must be UTF-8 text") from None


def _write(path: Path, text: str) -> None:
    if str(path) == "-":
        sys.stdout.write(text)
        return
    try:
        write_whole(path, text)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
