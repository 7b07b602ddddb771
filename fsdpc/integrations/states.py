"""Saves and loads training state under the names that Accelerate gives FSDP2's.

So a job can resume from what it saved before it used fsdpc. Call each function on every rank.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.optim import Optimizer

from fsdpc.pretrained.load import load_weights


def _numbered(stem: str, index: int, suffix: str) -> str:
    return f"{stem}_{index}{suffix}" if index else stem + suffix


def save_model(model: nn.Module, folder: Path, index: int = 0) -> None:
    state = {"model": state_dicts.get_model_state_dict(model)}
    dcp.save(state, checkpoint_id=folder / f"pytorch_model_fsdp_{index}")


def remove_model(folder: Path, index: int) -> None:
    """Removes the shards of an earlier save, which a load would prefer to newer whole weights."""
    shutil.rmtree(folder / f"pytorch_model_fsdp_{index}", ignore_errors=True)


def load_model(model: nn.Module, folder: Path, index: int = 0) -> bool:
    """False if the folder has none of Accelerate's files for this model."""
    if (sharded := folder / f"pytorch_model_fsdp_{index}").is_dir():
        state = {"model": state_dicts.get_model_state_dict(model)}
        dcp.load(state, checkpoint_id=sharded)
        state_dicts.set_model_state_dict(model, state["model"])
        return True
    for stem in (
        ("model", ".safetensors"),
        ("pytorch_model_fsdp", ".bin"),
        ("pytorch_model", ".bin"),
    ):
        if (whole := folder / _numbered(stem[0], index, stem[1])).is_file():
            load_weights(model, whole, resumes=True)
            return True
    return False


def save_optimizer(
    models: Sequence[nn.Module], optimizer: Optimizer, folder: Path, index: int = 0
) -> None:
    optimizer = _innermost(optimizer)
    with _as_it_is(optimizer):
        state = state_dicts.get_optimizer_state_dict(_holder(models, optimizer), optimizer)
    dcp.save({"optimizer": state}, checkpoint_id=folder / f"optimizer_{index}")


def load_optimizer(
    models: Sequence[nn.Module], optimizer: Optimizer, folder: Path, index: int = 0
) -> bool:
    """False if the folder has no state for this optimizer."""
    optimizer = _innermost(optimizer)
    holder = _holder(models, optimizer)
    if (sharded := folder / f"optimizer_{index}").is_dir():
        contents = dcp.FileSystemReader(sharded).read_metadata()
        is_fresh = not any(k.startswith("optimizer.state.") for k in contents.state_dict_metadata)
        if is_fresh:  # it was saved before its first step
            optimizer.state.clear()
        with _as_it_is(optimizer) if is_fresh else contextlib.nullcontext():
            state = {"optimizer": _state_of(holder, optimizer)}
            _make_room(state["optimizer"], optimizer, contents)
            dcp.load(state, checkpoint_id=sharded)
            options = state_dicts.StateDictOptions(strict=not is_fresh)
            state_dicts.set_optimizer_state_dict(
                holder, optimizer, state["optimizer"], options=options
            )
        return True
    for suffix in (".pt", ".bin"):
        if (whole := folder / _numbered("optimizer", index, suffix)).is_file():
            saved = torch.load(whole, map_location="cpu", mmap=True, weights_only=True)
            named = _by_name(saved, _state_of(holder, optimizer), whole)
            # A parameter that never had a gradient has no state, and plain SGD has none at all.
            is_full = any(named["state"].values())
            options = state_dicts.StateDictOptions(full_state_dict=is_full, strict=False)
            state_dicts.set_optimizer_state_dict(holder, optimizer, named, options=options)
            for name, param in _params_by_name(named, optimizer).items():
                if not named["state"].get(name):  # it has the state of torch's step at a rate of 0
                    optimizer.state.pop(param, None)
            return True
    return False


@contextlib.contextmanager
def _as_it_is(optimizer: Optimizer) -> Iterator[None]:
    """Keeps torch from making missing state by a step, which the optimizer would count."""
    if is_fresh := not optimizer.state:
        optimizer.state.update({p: {} for group in optimizer.param_groups for p in group["params"]})
    try:
        yield
    finally:
        if is_fresh:
            optimizer.state.clear()


def _state_of(holder: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's state. torch makes a missing one by a step at a rate of 0, at which Adafactor
    may still decay the weights, so their decay is off meanwhile.
    """
    if not optimizer.state:
        with contextlib.ExitStack() as stack:
            for group in optimizer.param_groups:
                stack.enter_context(mock.patch.dict(group, weight_decay=0.0))
            state_dicts.get_optimizer_state_dict(holder, optimizer)
    return state_dicts.get_optimizer_state_dict(holder, optimizer)


def _make_room(own: dict[str, Any], optimizer: Optimizer, contents: dcp.Metadata) -> None:
    """Adds the entries that the optimizer made only after its first step. `dcp.load` would skip any
    that `own` lacks.
    """
    params = _params_by_name(own, optimizer)
    for key, (_, table, place, *names) in contents.planner_data.items():
        entries = own[table].get(place) if table == "state" else own[table][place]
        if entries is None or len(names) != 1 or names[0] in entries:
            continue
        saved, entries[names[0]] = contents.state_dict_metadata[key], None
        if isinstance(saved, dcp.TensorStorageMetadata):
            is_sharded = table == "state" and params[place].shape == saved.size
            empty = torch.empty_like(params[place]) if is_sharded else torch.empty(saved.size)
            entries[names[0]] = empty.to(saved.properties.dtype)


def _params_by_name(state: dict[str, Any], optimizer: Optimizer) -> dict[str, torch.Tensor]:
    groups = zip(state["param_groups"], optimizer.param_groups, strict=True)
    return {n: p for a, b in groups for n, p in zip(a["params"], b["params"], strict=True)}


def _innermost(optimizer: Any) -> Optimizer:
    while "param_groups" not in vars(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _holder(models: Sequence[nn.Module], optimizer: Optimizer) -> nn.Module:
    """A module that has a name for each of the optimizer's parameters."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for model in models:
        if set(map(id, params)) <= set(map(id, model.parameters())):
            return model
    return nn.ParameterList(params)


def _by_name(saved: dict[str, Any], own: dict[str, Any], file: Path) -> dict[str, Any]:
    """An unsharded optimizer numbers its parameters, in the order of its groups."""
    sizes = [[len(group["params"]) for group in each["param_groups"]] for each in (saved, own)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"{str(file)!r} has groups of {sizes[0]} parameters, but the optimizer's have "
            f"{sizes[1]}. Build the optimizer as the job that saved it did."
        )
    names = {
        key: name if isinstance(key, int) else key
        for theirs, ours in zip(saved["param_groups"], own["param_groups"], strict=True)
        for key, name in zip(theirs["params"], ours["params"], strict=True)
    }
    return {
        "state": {names[key]: state for key, state in saved["state"].items()},
        "param_groups": [
            group | {"params": [names[key] for key in group["params"]]}
            for group in saved["param_groups"]
        ],
    }
