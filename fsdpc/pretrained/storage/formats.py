"""Reads a file by what it holds, whatever its name, or says what it is instead."""

from __future__ import annotations

import contextlib
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.pretrained.storage.files import HeldFile, Stored, check_size, read_header
from fsdpc.pretrained.together import listing

_ZIP = re.compile(rb"PK\x03\x04")
_OLD_TORCH = re.compile(rb"\x80.{,10}\x8a\x0al\xfc\x9cF", re.S)  # torch's magic number, pickled
_SAFETENSORS = re.compile(rb".{4}\0{4}", re.S)  # a header's length
_IMPOSTORS = {
    rb"\Z": "it is empty. Download or copy it again",
    rb"\W*version https://git-lfs": (
        "it is a git-lfs pointer, whose file has not been fetched. Run `git lfs pull` in its "
        "repository"
    ),
    rb"[\s\xef\xbb\xbf]*<[!?a-zA-Z]": (
        "it is an HTML or XML page, such as a server's error or login page. Check the address and "
        "your access, and download it again"
    ),
    rb"GGUF": "it is a GGUF file. Give the model as safetensors",
}


@dataclass(frozen=True)
class Unpickled:
    """A tensor of a `torch.save` file. It is mapped, unless the file predates torch 1.6."""

    tensor: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.tensor.dtype, device="meta")

    def read(self, rows: range | None = None) -> Tensor:
        part = self.tensor
        if rows is not None and self.shape:
            part = part[rows.start : rows.stop]
        return part.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Held:
    """A tensor that may be read long after the script has done other things with its file."""

    entry: Stored | Unpickled
    file: HeldFile

    @property
    def shape(self) -> torch.Size:
        return self.entry.shape

    def meta(self) -> Tensor:
        return self.entry.meta()

    def read(self, rows: range | None = None) -> Tensor:
        self.file.check_unchanged()
        return self.entry.read(rows)


Entry = Stored | Unpickled | Held


def read_tensors(path: Path) -> Mapping[str, Stored | Unpickled]:
    """Raises a ValueError that says what is wrong with the file, and the fix."""
    start = _checked_start(path)
    is_torch = _ZIP.match(start) or _OLD_TORCH.match(start)
    tensors = _unpickle(path, bool(_ZIP.match(start))) if is_torch else read_header(path)
    if not tensors:
        raise ValueError("it holds no tensors. Save the model again")
    return tensors


def read_for_later(name: str) -> Mapping[str, Entry]:
    file = HeldFile(name)
    return {
        key: Held(replace(each, path=file.path) if isinstance(each, Stored) else each, file)
        for key, each in read_tensors(Path(name)).items()
    }


def read_json(path: Path) -> dict[str, Any]:
    try:
        check_size("it", path.stat().st_size)
        _checked_start(path)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}.") from None
    try:
        return {**json.loads(path.read_bytes())}
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a JSON object ({error}). Download or copy it again."
        ) from None


def _checked_start(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(256)
    for pattern, problem in _IMPOSTORS.items():
        if re.match(pattern, start) and not _SAFETENSORS.match(start):
            raise ValueError(problem)
    return start


def _unpickle(path: Path, is_zip: bool) -> dict[str, Unpickled]:
    if is_zip:
        check_size("its header", _pickled_bytes(path))
    # torch would go by a misleading name, and it maps only a file that it opens itself.
    mapped = is_zip and path.suffix != ".safetensors"
    try:
        with path.open("rb") as file:
            state = torch.load(path if mapped else file, "cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"it is a torch.save file that holds {found[1] if found else 'more than tensors'}, "
            "and unpickling that could run code. Save the model's state_dict() alone"
        ) from None
    except Exception as error:
        raise ValueError(
            f"it is a truncated or damaged torch.save file, or another archive ({error}). "
            "Download or copy it again"
        ) from None
    _check_state_dict(state)
    return {k: Unpickled(v.detach()) for k, v in state.items() if isinstance(v, Tensor)}


def _pickled_bytes(path: Path) -> int:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return sum(each.file_size for each in archive.infolist() if each.filename.endswith(".pkl"))
    return 0


def _check_state_dict(state: Any) -> None:
    fix = "Save the model's state_dict() alone"
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise ValueError(f"it is a torch.save file of a {type(state).__name__}. {fix}")
    others = {k: v for k, v in state.items() if v is not None and not isinstance(v, Tensor)}
    if extra := [key for key in others if key.endswith("_extra_state")]:
        raise ValueError(
            f"its {listing(extra)} is no tensor, and only tensors can be loaded this way. Remove "
            "that key, or give the file to model.load_state_dict"
        )
    if nested := [key for key, value in others.items() if isinstance(value, Mapping)]:
        raise ValueError(f"it is a torch.save file with dicts under {listing(nested)}. {fix}")
    for key, value in state.items():
        if isinstance(value, DTensor):
            raise ValueError(
                f"it is a torch.save file with only one rank's shard of {key}. Give each rank's "
                "own file to model.load_state_dict, and export with fsdpc.save_pretrained"
            )
        if isinstance(value, Tensor) and (
            value.is_meta or value.is_quantized or value.layout != torch.strided
        ):
            raise ValueError(f"its {key} is on 'meta', sparse or quantised. Save dense values")
