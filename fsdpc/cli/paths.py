"""Paths as a user types them."""

from __future__ import annotations

import argparse
import os
from pathlib import Path


def file_path(text: str) -> Path:
    """A shell leaves the `~` in `--flag=~/file`, and `Path` would drop a folder's last slash."""
    if not os.path.basename(text):
        raise argparse.ArgumentTypeError(f"{text!r} names no file. Add the file's name.")
    return Path(os.path.expanduser(text))
