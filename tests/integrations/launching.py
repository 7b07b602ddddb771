"""Runs `fsdpc run`, or a script by itself, in new processes. The patches last as long as those."""

import runpy
import sys

from fsdpc.cli.main import main
from tests.integrations.jobs import launched
from tests.support.ranks import Ranks


def in_new_ranks(size, function, *args, **kwargs):
    pool = Ranks(size)
    try:
        return pool.run(function, *args, **kwargs)
    finally:
        pool.stop(kill=True)


def _command(arguments):
    with launched():
        return main(["run", "--kernels", "eager", *map(str, arguments)])


def run(size, *arguments):
    assert in_new_ranks(size, _command, arguments) == [0] * size


def _plainly(arguments):
    is_module = arguments[0] == "-m"
    sys.argv = list(map(str, arguments[is_module:]))
    with launched():
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


def run_alone(*arguments):
    """The oracle: one process, with no fsdpc."""
    in_new_ranks(1, _plainly, arguments)
