"""Chooses the subcommand. Each one's module has `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import fsdpc.cli.opt
import fsdpc.cli.plan
import fsdpc.cli.run
from fsdpc.cli.errors import CommandError

_COMMANDS = {"run": fsdpc.cli.run, "plan": fsdpc.cli.plan, "opt": fsdpc.cli.opt}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fsdpc", description="A compiler for fully sharded data parallelism.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        # An abbreviation that works today would break with the next flag.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
    args = parser.parse_args(argv, argparse.Namespace(owns_process=argv is None))
    try:
        return _COMMANDS[args.command].run(args)
    except CommandError as error:
        print(f"fsdpc {args.command}: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        if args.command == "run":  # the script's own, as from a worker that died
            raise
        # As after `| head`. Python would fail again at its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
