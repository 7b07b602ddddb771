"""Finds a checkpoint's tensors, in a folder or on the hub, and checks that they are all there."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsdpc.pretrained.storage.formats import Entry, read_json, read_tensors
from fsdpc.pretrained.together import listing

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DIFFUSERS = "diffusion_pytorch_"  # begins the names of that library's files
ADAPTER = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
# In the order of transformers and PEFT, which a save relies on.
_MODEL_FILES = (
    *(SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *(DIFFUSERS + SINGLE, DIFFUSERS + INDEX, DIFFUSERS + "model.bin"),
)
_ADAPTER_FILES = (ADAPTER, "adapter_model.bin")

Fetch = Callable[[str], Path | None]


@dataclass
class Adapter:
    tensors: dict[str, Entry]
    config: dict[str, Any]


@dataclass
class Checkpoint:
    model: dict[str, Entry] = field(default_factory=dict)
    adapters: dict[str, Adapter] = field(default_factory=dict)  # by their names in the model
    left_out: list[str] = field(default_factory=list)  # adapters that the model does not have


def open_checkpoint(source: str | os.PathLike[str], adapters: Collection[str] = ()) -> Checkpoint:
    """`adapters` are the names of the model's own."""
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source):
        raise TypeError(f"name_or_folder is {source!r}. Give a model's name, or a folder.")
    path, name, checkpoint = Path(source).expanduser(), os.fspath(source), Checkpoint()
    if path.is_file():
        folder, fetch = path.parent, _from_folder(path.parent)
        whole, top = (None, path) if path.name in _ADAPTER_FILES else (path, None)
        named: dict[str, Path] = {}
    else:
        folder, fetch = path, _from_folder(path) if path.is_dir() else _from_hub(source)
        whole = _first(fetch, _MODEL_FILES)
        top = _first(fetch, _ADAPTER_FILES) if adapters or not whole or path.is_dir() else None
        # PEFT puts each adapter but "default" in a folder of its name.
        subfolders = {*adapters, *(each.parent.name for each in path.glob("*/adapter_model.*"))}
        found = {each: _first(fetch, _ADAPTER_FILES, f"{each}/") for each in sorted(subfolders)}
        named = {each: file for each, file in found.items() if file}
    if whole:
        checkpoint.model = _open(name, whole, fetch)
    for each, file in named.items():
        if each not in adapters:
            checkpoint.left_out.append(each)
        else:
            checkpoint.adapters[each] = _open_adapter(name, file, fetch, f"{each}/")
    if top:
        free = [each for each in adapters if each not in named]
        fitting = [each for each in (folder.resolve().name, "default") if each in free]
        if fitting or len(adapters) == len(free) == 1:
            checkpoint.adapters[(fitting or free)[0]] = _open_adapter(name, top, fetch, "")
        else:
            checkpoint.left_out.insert(0, "default")
    if not checkpoint.model and not checkpoint.adapters:
        raise _nothing_to_load(name, path, checkpoint.left_out, adapters)
    return checkpoint


def _nothing_to_load(
    name: str, path: Path, saved: list[str], adapters: Collection[str]
) -> Exception:
    if saved and not adapters:
        return ValueError(
            f"{name!r} holds only adapters, and the model has none. Add them with "
            "peft.get_peft_model before you shard it, or give the base model's folder."
        )
    if saved:
        return ValueError(
            f"{name!r} holds the adapters {listing(saved)}, but the model's are "
            f"{listing(list(adapters))}. Name them alike, or give one adapter's own folder."
        )
    if not path.is_dir():
        fix = "Check the name, your access and your connection to the hub, or give a folder"
    elif (path / ".metadata").exists():
        fix = "It is a distributed checkpoint, so load it with torch.distributed.checkpoint.load"
    else:
        fix = f"It holds {listing(sorted(os.listdir(path))) or 'nothing'}. Give the weights' file"
    return FileNotFoundError(
        f"{name!r} has neither {', '.join(_MODEL_FILES[:5])} nor {ADAPTER}. {fix}."
    )


def _first(fetch: Fetch, files: tuple[str, ...], prefix: str = "") -> Path | None:
    return next(filter(None, (fetch(prefix + file) for file in files)), None)


def _open_adapter(source: str, path: Path, fetch: Fetch, prefix: str) -> Adapter:
    config = fetch(prefix + ADAPTER_CONFIG)
    return Adapter(_open(source, path, fetch), read_json(config) if config else {})


def _open(source: str, path: Path, fetch: Fetch) -> dict[str, Entry]:
    problems: list[str] = []
    if path.suffix != ".json":
        tensors = _read(path, path.name, None, problems)
    else:
        tensors = {}
        for file, keys in read_index(path).items():
            tensors |= _read(fetch(file), file, keys, problems)
    if problems:
        raise ValueError(f"The checkpoint {source!r} cannot be read. {listing(problems, 3, '. ')}.")
    return tensors


def read_index(path: Path) -> dict[str, list[str]]:
    """The keys in each file."""
    table, files = read_json(path).get("weight_map"), dict[str, list[str]]()
    if not isinstance(table, dict) or {type(file) for file in table.values()} != {str}:
        raise ValueError(
            f"{path} is not an index: it has no weight_map from keys to files. "
            "Give the model's folder, or download the index again."
        )
    for key, file in table.items():
        files.setdefault(file, []).append(key)
    return files


def _read(
    path: Path | None, file: str, keys: list[str] | None, problems: list[str]
) -> dict[str, Entry]:
    try:
        if path is None:
            raise ValueError("the file is missing. Download or copy it again")
        header = read_tensors(path)
    except ValueError as error:
        problems.append(f"{file}{f', which holds {listing(keys)},' if keys else ''} fails: {error}")
        return {}
    if absent := [key for key in keys or () if key not in header]:
        problems.append(
            f"{file} lacks {listing(absent)}, which the index lists. Download or copy both again"
        )
    return {key: header[key] for key in keys or header if key in header}


def _from_folder(folder: Path) -> Fetch:
    return lambda file: folder / file if (folder / file).is_file() else None


def _from_hub(source: str | os.PathLike[str]) -> Fetch:
    name = os.fspath(source)
    if not isinstance(source, str) or name[0] in "./~" or name.count("/") > 1:
        raise FileNotFoundError(
            f"The folder {name!r} does not exist. Give one that every rank can read."
        )
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ImportError(
            f"{name!r} is not a folder, and downloading it needs huggingface_hub. "
            "Run pip install 'fsdpc[transformers]', or give a folder."
        ) from None

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # Offline, the cache cannot tell a file that does not exist from one not yet fetched.
            may_lack = Path(file).name in (*_MODEL_FILES, *_ADAPTER_FILES)
            if may_lack and isinstance(error, errors.LocalEntryNotFoundError):
                return None
            raise FileNotFoundError(
                f"{name!r} is not a folder, and the hub did not give its {file} ({error}). "
                "Check the name and your access to it, or give a folder."
            ) from error

    return fetch
