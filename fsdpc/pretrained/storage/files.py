"""Reads and writes safetensors files a few rows at a time.

The safetensors package reads and checks the headers, but cannot move rows in bounded memory. For
torch it maps a file writably, which fails for one that is larger than the host's memory. Without
the mapping it reads a whole tensor to give a slice. It writes only from a complete dict.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fsdpc.pretrained.together import listing
from fsdpc.runtime.comm.memory.bits import as_bytes

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
HEADER_BYTES = 100_000_000  # safetensors' own limit, which fsdpc sets for an index too


@dataclass(frozen=True)
class Stored:
    """Where one tensor lies. A 0-dim tensor counts as one row."""

    path: Path
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self, rows: range | None = None) -> Tensor:
        shape = (len(rows), *self.shape[1:]) if rows is not None and self.shape else self.shape
        tensor = torch.empty(shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self._row_offset(rows.start if rows else 0))
            if file.readinto(as_bytes(tensor).numpy().data) != tensor.nbytes:
                raise OSError(f"{self.path} became shorter while it was read. Load it again.")
        return tensor

    def write(self, tensor: Tensor, first_row: int = 0) -> None:
        with self.path.open("r+b") as file:
            file.seek(self._row_offset(first_row))
            file.write(as_bytes(tensor.to("cpu", self.dtype)).numpy().data)

    def _row_offset(self, row: int) -> int:
        return self.offset + row * math.prod(self.shape[1:]) * self.dtype.itemsize


class HeldFile:
    """Keeps a file open, so that `path` gives its bytes even after it is replaced or removed."""

    def __init__(self, name: str) -> None:
        self.name, self.descriptor = name, os.open(name, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.path, self.stamp = Path(f"/dev/fd/{self.descriptor}"), self._stamp()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._stamp() != self.stamp:
            raise OSError(
                f"{self.name} was overwritten before the model that was loaded from it had read "
                "all its weights. Save to another folder, or give fsdpc run --load whole."
            )


def check_size(what: str, size: int) -> None:
    if size > HEADER_BYTES:
        raise ValueError(
            f"{what} has {size:,} bytes, and the limit is {HEADER_BYTES:,}. Check that it is the "
            "right file, or save fewer tensors in it"
        )


def read_header(path: Path) -> dict[str, Stored]:
    """Raises a ValueError that says what is wrong with the file, and the fix."""
    found, size = {}, path.stat().st_size
    with path.open("rb") as raw:
        length = int.from_bytes(raw.read(8), "little")
    if length < 1 << 32 or length < size:  # any other is no length at all
        check_size("its header", length)
    try:
        with safe_open(path, "numpy") as file:
            # The format allows no gaps, so each tensor ends where the next one starts.
            end = size
            for name in reversed(file.offset_keys()):
                entry = file.get_slice(name)
                if (dtype := _DTYPES.get(entry.get_dtype())) is None:
                    raise ValueError(
                        f"{name} is {entry.get_dtype()}, which fsdpc cannot read. "
                        "Give a checkpoint that is not quantised"
                    )
                shape = torch.Size(entry.get_shape())
                end -= shape.numel() * dtype.itemsize
                found[name] = Stored(path, end, shape, dtype)
    except SafetensorError as error:
        problem = _truncation(path, length, size) or f"it is damaged ({error})"
        raise ValueError(f"{problem}. Download or copy it again") from None
    return dict(reversed(found.items()))


def _truncation(path: Path, length: int, size: int) -> str | None:
    """What a file that is too short has lost, which the package does not say."""
    if length > size - 8:
        return "its header is truncated, or it is neither safetensors nor a torch.save file"
    malformed = AttributeError, LookupError, RecursionError, TypeError, ValueError
    with path.open("rb") as file, contextlib.suppress(*malformed):
        file.seek(8)
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        if lost := [k for k, each in header.items() if 8 + length + each["data_offsets"][1] > size]:
            return f"it is truncated at {size} bytes, and has lost {listing(lost)}"
    return None


def create(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """Writes a header for tensors like these. Their rows may then be written in any order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, size = {}, 0
    # Widest first, so that every tensor is aligned with no gaps, which the format forbids.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if tensor.dtype not in _CODES:
            raise ValueError(f"{name} is {tensor.dtype}, which safetensors lacks. Cast it first.")
        starts[name], size = size, size + tensor.nbytes
        offsets = [starts[name], size]
        header[name] = dict(dtype=_CODES[tensor.dtype], shape=tensor.shape, data_offsets=offsets)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    check_size(f"The header of {path.name}", len(text))
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {
        name: Stored(path, 8 + len(text) + starts[name], tensor.shape, tensor.dtype)
        for name, tensor in tensors.items()
    }


def flush(path: Path) -> None:
    """Forces a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
