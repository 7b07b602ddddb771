"""Replaces the save in a folder, so that at every moment it holds one whole set of weights.

Everything is written to a staging folder first. A reader takes model.safetensors if it exists, and
otherwise the index, so one rename or one unlink switches it to the new weights.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fsdpc.pretrained.checkpoint import ADAPTER_CONFIG, DIFFUSERS, INDEX, SINGLE, read_index
from fsdpc.pretrained.storage import files

FILE_BYTES = 50 * 10**9  # as in transformers

_STAGING = ".fsdpc-saving"
_PART = re.compile(r"-\d{5}-of-\d{5}\.safetensors")


def begin(folder: str | os.PathLike[str]) -> Path:
    """Returns an empty staging folder."""
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise TypeError(f"folder is {folder!r}. Give the path of a folder.")
    staging = Path(folder).expanduser() / _STAGING
    discard(staging)  # what a killed save left
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise OSError(
            f"Cannot save into {os.fspath(folder)!r} ({error.strerror}). "
            "Give a folder that you can write to."
        ) from None
    return staging


def discard(staging: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)


def lay_out(
    staging: Path, tensors: Mapping[str, Tensor], prefix: str = ""
) -> dict[str, files.Stored]:
    """Creates one file, or several and their index. The file that readers open has the `prefix`."""
    if (staging.parent / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{str(staging.parent)!r} holds adapters, which loading would apply on top of this "
            "model. Save it into another folder."
        )
    parts: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if parts[-1] and size + tensor.nbytes > FILE_BYTES:
            parts.append({})
            size = 0
        parts[-1][name], size = tensor, size + tensor.nbytes
    if len(parts) == 1:
        return files.create(staging / (prefix + SINGLE), tensors)
    # With the usual names, a trainer's copy of a checkpoint for the Hub replaces the one before.
    # But the folder's previous index must find its own files until it is replaced.
    stem, stored = f"{prefix}model", dict[str, files.Stored]()
    ends = [f"-{number + 1:05}-of-{len(parts):05}.safetensors" for number in range(len(parts))]
    if not {stem + end for end in ends}.isdisjoint(_weight_files(staging.parent, prefix)):
        stem = f"model-fsdpc{uuid.uuid4().hex[:8]}"
    for end, part in zip(ends, parts, strict=True):
        stored |= files.create(staging / (stem + end), part)
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: each.path.name for name, each in stored.items()},
    }
    (staging / (prefix + INDEX)).write_text(json.dumps(index, indent=2))
    return stored


def commit(staging: Path) -> None:
    folder = staging.parent
    staged = {str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()}
    if (folder / "README.md").exists():
        staged.discard("README.md")  # PEFT's template
    prefixes = [each for each in ("", DIFFUSERS) if staged & {each + SINGLE, each + INDEX}]
    stale = [name for prefix in prefixes for name in _weight_files(folder, prefix)]
    for name in staged:
        files.flush(staging / name)
    # Parts, which nothing names yet, then configs, and last the files that readers start from.
    for name in sorted(staged, key=lambda n: (not _PART.search(n), "safetensors" in n, n)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staging / name, folder / name)
    files.flush(folder)
    for name in stale:
        if name not in staged:
            (folder / name).unlink(missing_ok=True)


def _weight_files(folder: Path, prefix: str) -> list[str]:
    listed: set[str] = set()
    with contextlib.suppress(OSError, ValueError):
        index = read_index(folder / (prefix + INDEX))
        listed = {name for name in index if name.endswith(".safetensors")}
    # A killed save may have left parts that no index lists.
    any_part = re.compile(rf"({prefix}model|model-fsdpc[0-9a-f]{{8}}){_PART.pattern}")
    parts = [name for name in os.listdir(folder) if name in listed or any_part.fullmatch(name)]
    return [prefix + SINGLE, prefix + INDEX, *parts]
