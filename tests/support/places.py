"""The source lines that a stand-in for the GPU blames for what it finds."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

import fsdpc

_HERE = os.path.dirname(__file__)
_PLUMBING = (__file__, f"{_HERE}/sim/", f"{_HERE}/cuda/", f"{torch.__path__[0]}/", "<frozen")
_PYTHON = sysconfig.get_path("stdlib")
_FSDPC = tuple(f"{each.__path__[0]}/" for each in (fsdpc, fsdpc.compiler, fsdpc.runtime))


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self):
        return f"{'/'.join(Path(self.file).parts[-2:])}:{self.number} ({self.function})"


class Place(tuple):
    """A few lines of a stack, innermost first."""

    def __str__(self):
        return " < ".join(map(str, self)) or "torch"


@functools.cache
def _is_plumbing(file):
    standard = file.startswith(_PYTHON) and "site-packages" not in file
    return standard or file.startswith(_PLUMBING)


def here():
    """The callers, without torch, the standard library and the stand-ins."""
    frame, lines = sys._getframe(1), []
    while frame and len(lines) < 5:
        code = frame.f_code
        if not _is_plumbing(code.co_filename):
            lines.append(Line(code.co_filename, frame.f_lineno, code.co_qualname))
        frame = frame.f_back
    return Place(lines)


def is_fsdpc(file):
    return file.startswith(_FSDPC)
