"""Writes a file whole or not at all, since a job may crash at any moment."""

from __future__ import annotations

import shutil
import uuid
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """A link's target is written, and a file that exists keeps its permissions."""
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    # Ranks may be given the same path.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
