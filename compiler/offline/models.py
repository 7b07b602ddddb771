"""Builds the model that a command line names, on the meta device, and a batch for it."""

from __future__ import annotations

import inspect
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fsdpc.compiler.offline.errors import PlanError, one_line
from fsdpc.compiler.offline.limits import MOST_FILE_BYTES, check_counts, few_tensors
from fsdpc.compiler.offline.workloads.images import NO_IMAGES, Images, with_images
from fsdpc.runtime import compat
from fsdpc.runtime.compat.nested import tensors_in
from fsdpc.runtime.model.assembly import inner_model_states

# transformers' classes that train on token ids, and the table of each. The first that fits wins.
_HEADS = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
}
*_TEXT_HEADS, _IMAGE_HEAD = _HEADS


@dataclass
class Example:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    note: str = ""  # on what the inputs hold

    @property
    def tokens(self) -> int:
        """The first input's elements if they are integers, and otherwise its rows."""
        first = next(iter(tensors_in((self.args, self.kwargs))), None)
        if first is None or not first.ndim:
            return 1
        return len(first) if first.is_floating_point() else first.numel()


class _SkipInitialisers(TorchFunctionMode):
    """A meta tensor has no values to set, but its kernels for that are slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_init = getattr(func, "__module__", None) == "torch.nn.init" and "tensor" in kwargs
        return kwargs["tensor"] if is_init and kwargs["tensor"].is_meta else func(*args, **kwargs)


@dataclass
class Source:
    name: str
    build: Callable[..., Any]
    takes: tuple[str, ...] = ()  # of "batch" and "seq"
    is_spent: bool = False  # it gave modules that an earlier rehearsal has sharded
    is_config: bool = False  # so each model is a new one
    images: Images = NO_IMAGES
    prepared: dict[tuple[int, int | None], Example] = field(default_factory=dict)

    def prepare(self, batch: int, seq: int | None) -> Example:
        """To look at. The next `example` of this size is the same one."""
        self.prepared[batch, seq] = self.example(batch, seq)
        return self.prepared[batch, seq]

    def example(self, batch: int, seq: int | None) -> Example:
        if (batch, seq) in self.prepared:
            return self.prepared.pop((batch, seq))
        sizes = {name: size for name, size in (("batch", batch), ("seq", seq)) if size}
        try:
            with torch.device("meta"), _SkipInitialisers():
                made = self.build(**{name: sizes[name] for name in self.takes if name in sizes})
        except PlanError:
            raise
        except Exception as error:
            raise PlanError(f"{self.name} gives no model ({one_line(error)}).") from error
        model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise PlanError(
                f"{self.name} gave a {type(model).__name__}. It must return an nn.Module that "
                "has parameters, or a pair of one and its inputs."
            )
        model = compat.unwrap(model).train()
        if inner_model_states(model):
            self.is_spent = True
            raise PlanError(f"{self.name} gave a sharded model. It must build a new, plain one.")
        if inputs is None:
            return _with_token_ids(model, batch, seq, self.images)
        if self.images.number:
            raise PlanError(f"{self.name} makes its own inputs, so leave --images out.")
        for name, size, default in (("batch", batch, 1), ("seq", seq, None)):
            if size != default and name not in self.takes:
                raise PlanError(
                    f"{self.name} makes its own inputs, so --{name} {size} would change nothing. "
                    f"Give the function a parameter named {name}, or leave the flag out."
                )
        if isinstance(inputs, Mapping):
            return Example(model, (), dict(inputs))
        return Example(model, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


def names_function(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", name)) and not os.path.exists(name)


def find_source(name: str, trust_remote_code: bool, images: Images = NO_IMAGES) -> Source:
    if names_function(name):
        function = _imported(name)
        parameters = inspect.signature(function).parameters
        takes = tuple(each for each in ("batch", "seq") if each in parameters)
        return Source(name, function, takes, images=images)
    if re.fullmatch(r".*\.py(:[\w.]+)?", name):
        raise PlanError(
            f"{name} is a path to Python code. Give module:function, such as folder.model:build "
            "for the function build in folder/model.py."
        )
    try:
        import transformers
    except ImportError:
        raise PlanError(f"Reading {name} needs transformers: pip install transformers") from None
    config = _config(transformers, name, trust_remote_code)
    head = _head(transformers, config, name, trust_remote_code, bool(images.number))
    # A config may name kernels on a hub, which are code too. None asks for torch's own.
    kernels = {"attn_implementation": None, "experts_implementation": None}
    options = {"dtype": torch.float32, "trust_remote_code": trust_remote_code, **kernels}
    build = few_tensors(name)(lambda: head.from_config(config, **options))
    return Source(name, build, is_config=True, images=images)


def _with_token_ids(model: nn.Module, batch: int, seq: int | None, images: Images) -> Example:
    if seq is None:
        raise PlanError("Give --seq, the number of tokens in each row of a batch.")
    ids = torch.empty(batch, seq, dtype=torch.long, device="meta")
    parameters = inspect.signature(model.forward).parameters
    more, note = with_images(model, images, batch, seq) if images.number else ({}, "")
    if "input_ids" not in parameters:
        return Example(model, (ids,), {})
    offered = {"input_ids": ids, "labels": ids, "use_cache": False, **more}
    return Example(model, (), {k: value for k, value in offered.items() if k in parameters}, note)


def _imported(name: str) -> Callable[..., Any]:
    if os.getcwd() not in sys.path:  # the script, unlike `python -m`, starts without it
        sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(name.replace(".py:", ":"))
    except Exception as error:
        raise PlanError(
            f"{name} cannot be imported ({one_line(error)}). Give module:function, with a "
            "module that Python finds from this folder."
        ) from error
    if not callable(found) or isinstance(found, nn.Module):
        raise PlanError(f"{name} is a {type(found).__name__}. Name a function that builds a model.")
    return found


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_FILE_BYTES + 1)
        if len(text) > MOST_FILE_BYTES:
            raise PlanError(f"{path} is larger than the limit of {MOST_FILE_BYTES >> 20} MiB.")
        data = json.loads(text)
    except OSError as error:
        raise PlanError(f"{path} cannot be read ({error.strerror}).") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path} is not JSON ({one_line(error)}).") from None
    if not isinstance(data, dict):
        raise PlanError(f"{path} must hold a JSON object, not a {type(data).__name__}.")
    return data


def _config(transformers: Any, name: str, trusted: bool) -> Any:
    path = Path(os.path.expanduser(name))
    on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not name.endswith(".json")
    if os.path.exists(path) or not on_hub:
        name = str(path := path / "config.json" if os.path.isdir(path) else path)
        data = read_json(path)
    else:
        try:
            read_json(Path(transformers.utils.cached_file(name, "config.json")))  # for its size
            data = transformers.PretrainedConfig.get_config_dict(name)[0]
        except PlanError:
            raise
        except Exception as error:
            raise PlanError(
                f"{name} is no file or folder, and the hub gave no config ({one_line(error)})."
            ) from error
    check_counts(data, name)
    kind = data.get("model_type")
    known = isinstance(kind, str) and kind in transformers.CONFIG_MAPPING
    remote = "auto_map" in data
    if remote and not known and not trusted:
        raise PlanError(
            f"{name} needs code that comes with the model. If you trust it, pass "
            "--trust-remote-code."
        )
    if not known and not remote:
        raise PlanError(
            f"{name} has the model_type {kind!r}, which transformers {transformers.__version__} "
            "does not know. Give a Hugging Face config, or module:function."
        )
    try:
        if remote and trusted:
            place = str(path.parent) if path.name == "config.json" else name
            config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=True)
        else:
            config = transformers.CONFIG_MAPPING[kind].from_dict(data)
        config.use_cache = False
    except Exception as error:
        raise PlanError(f"{name} is not a valid {kind} config ({one_line(error)}).") from error
    return config


def _head(transformers: Any, config: Any, name: str, trusted: bool, has_images: bool) -> Any:
    tables = {head: getattr(transformers, table) for head, table in _HEADS.items()}
    remote = [head for head in _HEADS if trusted and head in getattr(config, "auto_map", ())]
    fitting = [head for head, table in tables.items() if type(config) in table]
    asked = config.architectures or ()
    named = [head for head in fitting if tables[head][type(config)].__name__ in asked]
    # A model may have a class for text alone, which leaves its vision tower out.
    wanted = [_IMAGE_HEAD] if has_images else _TEXT_HEADS
    heads = sorted([*remote, *named, *fitting], key=lambda head: head not in wanted)
    if not heads:
        raise PlanError(
            f"{name} describes a {config.model_type}, which is no language model. Give "
            "module:function, where the function returns the model and its inputs."
        )
    return getattr(transformers, heads[0])
