"""Keeps a job's measured costs and plans in a file, for its next start. See Note [Restarts]."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import sys
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fsdpc.runtime
from fsdpc.runtime.comm.startup import world
from fsdpc.runtime.model.state import ModelState

_MOST_JOBS, _MOST_VALUES = 64, 16  # the latest files in the folder, and values in each table
_OFF = ("0", "off", "false", "no", "none")
_SUFFIX = ".plans"
_LIBRARIES = ("transformers", "diffusers", "peft", "triton")


def cache_folder() -> Path | None:
    if (given := os.environ.get("FSDPC_CACHE", "").strip()).lower() in _OFF:
        return None
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fsdpc")
    return Path(os.path.expanduser(given or default))


class FileStore:
    """`describe` returns all that the job's costs depend on, but for what a step shows."""

    def __init__(self, describe: Callable[[], Any], is_first_rank: bool) -> None:
        self.describe, self.is_first_rank = describe, is_first_rank
        self.path: Path | None = None
        self.last_run: dict[str, dict[str, Any]] = {}
        self.tables: dict[str, dict[str, Any]] = {}  # this run's

    def read(self) -> Any:
        if not self.is_first_rank or (folder := cache_folder()) is None:
            return None
        self.path = folder / (digest(self.describe())[:32] + _SUFFIX)
        return _entry_in(self.path)

    def adopt(self, entry: Any) -> None:
        self.last_run = entry or {}

    def get(self, table: str, key: str) -> Any:
        return self.last_run.get(table, {}).get(key)

    def put(self, table: str, key: str, value: Any) -> None:
        if self.path is not None:
            self.tables[table] = _joined(self.tables.get(table, {}), {key: value})

    def write(self) -> None:
        """A folder that is full or read-only costs only the next start's time."""
        if (path := self.path) is None:
            return
        # A reference model has the same file as the model that it is a copy of.
        old = _entry_in(path) or {}
        tables = old | {name: _joined(old.get(name, {}), new) for name, new in self.tables.items()}
        draft = path.with_name(f"{uuid.uuid4().hex}{_SUFFIX}")
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft.write_bytes(zlib.compress(json.dumps([path.name, tables]).encode(), 1))
            draft.replace(path)
            files = sorted(path.parent.glob("[0-9a-f]" * 32 + _SUFFIX), key=os.path.getmtime)
            for old in files[:-_MOST_JOBS]:
                old.unlink()


def _entry_in(path: Path) -> Any:
    try:  # zlib's checksum finds damage
        name, entry = json.loads(zlib.decompress(path.read_bytes()))
    except (OSError, ValueError, TypeError, zlib.error):
        return None
    return entry if name == path.name else None


def _joined(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    kept = [item for item in old.items() if item[0] not in new]
    return dict([*kept, *new.items()][-_MOST_VALUES:])


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def describe_job(model_state: ModelState) -> Any:
    """The code, the model and the machine. Host names are left out: a requeued job gets others."""
    model, platform = model_state.model, model_state.peers.platform
    kinds = {base for module in model.modules() for base in type(module).__mro__}
    modules = {"__main__", *(kind.__module__ for kind in kinds)}  # the script may hold the loss
    files = {getattr(sys.modules.get(name), "__file__", None) for name in modules}
    configs = {id(each): each for m in model.modules() if (each := vars(m).get("config"))}
    return (
        _own_code(),
        [_digest_of_file(each) for each in sorted(filter(None, files))],
        [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES],
        (torch.__version__, torch.get_num_threads(), torch.get_float32_matmul_precision()),
        (type(platform).__name__, platform.name(), platform.total_bytes()),
        (len(model_state.peers.ranks), world.local_ranks(), dist.get_backend_config()),
        repr(model),
        list(map(_settings, configs.values())),
        [
            (w.name, w.shape, w.dtype, w.compute_dtype, w.comms.table, type(w.layout).__name__)
            for w in model_state.weights
        ],
        [(each.name, each.group.policy, each.group.offloads) for each in model_state.boundaries],
    )


def _settings(config: Any) -> str:
    """A resumed job may load the same model from another folder."""
    values = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    kept = {
        str(k): v for k, v in values.items() if not str(k).endswith(("path", "hash", "version"))
    }
    return json.dumps(kept, default=lambda each: type(each).__name__, skipkeys=True)


@functools.cache
def _own_code() -> list[str]:
    root = Path(fsdpc.runtime.__path__[0]).parent
    folders = (root / name for name in ("compiler", "passes", "runtime"))
    return [_digest_of_file(path) for each in folders for path in sorted(each.rglob("*.py"))]


def _digest_of_file(path: str | Path) -> str:
    with contextlib.suppress(OSError):  # such as a notebook's cell
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return ""
