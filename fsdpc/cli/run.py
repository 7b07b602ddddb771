"""Runs a script as it is, and shards the models of each trainer or Accelerator that it makes."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
from typing import Any

from torch.distributed.fsdp import CPUOffloadPolicy

from fsdpc.cli.errors import CommandError
from fsdpc.compiler.options import Options
from fsdpc.integrations.launch import Launch, serve_lone_ranks
from fsdpc.runtime.model.optimizers import steps

_OPTIONS = {
    "memory_budget": "of each device: auto, min, a size such as 60G, or a share such as 80%%",
    "host_budget": "the host memory that each rank may fill; 0 for none",
    "layers": "the names of the layers' classes, with commas between them",
    "gather_dtype": "int8 or float8, to round the gathered weights",
    "kernels": "inductor or eager",
    "dump": "a folder for the IR and the reports",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [the script's arguments]"
    for name, text in _OPTIONS.items():
        parser.add_argument(
            _flag(name), action="append" if name == "layers" else "store", help=text
        )
    parser.add_argument("--no-recompute", action="store_true", help="keep every activation")
    parser.add_argument("--offload", action="store_true", help="keep the shards on the host")
    parser.add_argument(
        "--load",
        choices=("auto", "sharded", "whole"),
        default="auto",
        help="how from_pretrained loads; by default a model that is large loads sharded",
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def run(args: argparse.Namespace) -> int:
    is_module = args.module is not None
    # argparse ends the rest of `-m` at a "--", and keeps one that stands before a script.
    command = (
        [*args.module, *args.script] if is_module else args.script[args.script[:1] == ["--"] :]
    )
    if not command:
        raise CommandError(
            "Give a script, as in `fsdpc run train.py --lr 1e-5`, or -m and a module."
        )
    target = command[0] if is_module else os.path.expanduser(command[0])
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    try:
        Launch(_options(args), args.load).install()
    except ValueError as error:
        raise CommandError(error) from None
    _check_exists(target, is_module)
    sys.argv = [target, *command[1:]]
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except SystemExit as ending:
        if ending.code or {"-h", "--help"}.intersection(command):
            raise
    if not steps.has_sharded():
        raise CommandError(
            f"{target} has ended, and no model was sharded. fsdpc run shards a model when a "
            "transformers Trainer trains it, or when it is given to accelerator.prepare. In a loop "
            "of your own, or in Lightning's configure_model, add "
            'model = torch.compile(model, backend="fsdpc").'
        )
    serve_lone_ranks()
    return 0


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    if "layers" in options:
        options["layers"] = " ".join(options["layers"]).replace(",", " ").split()
    for name, value in options.items():
        try:
            Options.parse({name: value})
        except ValueError as error:
            raise ValueError(str(error).replace(f"options[{name!r}]", _flag(name), 1)) from None
    options |= {"recompute": False} if args.no_recompute else {}
    return options | ({"offload_policy": CPUOffloadPolicy()} if args.offload else {})


def _check_exists(target: str, is_module: bool) -> None:
    try:
        exists = importlib.util.find_spec(target) if is_module else os.path.exists(target)
    except (ImportError, ValueError):
        exists = False
    if not exists:
        fix = "Check its name, and that it is installed" if is_module else "For a module, add -m"
        raise CommandError(f"There is no {'module' if is_module else 'file'} {target!r}. {fix}.")
