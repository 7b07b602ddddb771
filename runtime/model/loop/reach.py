"""Finds the state that a model's code and a loss function can reach, beside their arguments.

From the model, every attribute counts. From the script's own functions, the globals, closure
variables, imports and attributes that their code names do. If any of them can write under a name
that it computes, all of their globals and attributes count. The code of the libraries below is not
read.

Watching everything that the globals reach would need no names. But a script's data loader and logs
are among those, and would then rule out interleaved forwards for most scripts.
"""

from __future__ import annotations

import functools
import random
import sys
import threading
import types
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fsdpc.runtime import compat
from fsdpc.runtime.model.loop.names import imported_modules, names_in

# These keep no state of a model's between its layers, except on its modules.
_LIBRARIES = {"torch", "fsdpc", "numpy", "transformers", "accelerate", "trl", "peft"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__"}
# An object of these libraries, such as a config or a KV cache, counts with all its attributes.
_HOLDERS = ("transformers.", "peft.")
_TRAINERS = "transformers.train"  # the start of the modules that no forward writes to
_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_SCALARS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device}
_MODULE_TABLES = frozenset(vars(nn.Module()))
_WRITES_ANY_NAME = {"globals", "vars", "setattr", "delattr", "__dict__", "__setattr__", "exec"}
_DEEPEST, _MOST_ITEMS = 8, 1000


def _is_own(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] not in _LIBRARIES


def _is_holder(kind: type) -> bool:
    module = str(kind.__module__)
    is_of_library = module.startswith(_HOLDERS) and not module.startswith(_TRAINERS)
    return is_of_library or issubclass(kind, (UserDict, UserList))


class Reach:
    """Each table maps an object's id to the object, and to a name for it that the script knows."""

    def __init__(self, model: nn.Module, functions: Iterable[Any], backward: bool = True) -> None:
        """Without `backward`, the code that only a backward runs is left out."""
        self.model, self.functions, self.backward = model, functions, backward
        self.dicts: dict[int, tuple[dict[Any, Any], str]] = {}
        self.sequences: dict[int, tuple[Any, str]] = {}  # lists, deques and sets
        self.tensors: dict[int, tuple[Tensor, str]] = {}
        self.generators: dict[int, tuple[Any, str]] = {}
        self.opaque: dict[int, tuple[Any, str]] = {}  # arrays, and containers too long to copy
        self.logs: set[int] = set()  # those containers that the model does not hold
        self.attributes: dict[tuple[int, str], tuple[Any, str]] = {}  # single ones, by id and name
        self.thread_local = self.iterator = ""  # the name of one, if there is any
        self.seen: dict[int, Any] = {}
        self.names: set[str] = set()
        self.owners: list[tuple[Any, str, int]] = []  # of which only the named attributes count
        self.dicts.update((id(table), (table, "hooks")) for table in compat.global_hook_tables())
        for self.in_model, roots in ((True, [model]), (False, functions)):
            for root in roots:
                self._visit(root, "model" if self.in_model else "", 0)
            self._visit_named()
        for owner, name, _ in () if self.names.isdisjoint(_WRITES_ANY_NAME) else self.owners:
            if type(owner) is types.ModuleType:
                self._watch_globals(vars(owner))
            elif type(held := getattr(owner, "__dict__", None)) is dict:
                self.dicts[id(held)] = held, name

    def _watch_globals(self, table: dict[str, Any]) -> None:
        """Python and Dynamo keep entries of their own there, whose names start with "__"."""
        keys = (key for key in table if not key.startswith("__"))
        self.attributes.update(((id(table), key), (table, key)) for key in keys)

    def forward_may_read(self, owner: int, item: Any) -> bool:
        """Whether a forward can reach the object with this id, or this item of it."""
        own = Reach(self.model, self.functions, backward=False)
        for module in self.model.modules():
            if id(vars(module)) == owner and _is_own(type(module).__module__):
                return item in own.names
        found = own.dicts, own.sequences, own.opaque
        if owner in self.tensors:  # by name, since each search gives an array a new tensor
            return any(name == self.tensors[owner][1] for _, name in own.tensors.values())
        return any(owner in each for each in found) or (owner, item) in own.attributes

    def _visit(self, value: Any, name: str, depth: int) -> None:
        kind = type(value)
        if kind in _SCALARS or id(value) in self.seen or depth > _DEEPEST:
            return
        self.seen[id(value)] = value
        if issubclass(kind, Tensor):
            if compat.storage_id(value) and value.grad_fn is None and not value.is_meta:
                self.tensors[id(value)] = value, name
        elif issubclass(kind, _GENERATORS):
            if not issubclass(kind, random.SystemRandom):  # which has no state
                self.generators[id(value)] = value, name
        elif issubclass(kind, threading.local):
            self.thread_local = name
        elif issubclass(kind, numpy.ndarray):
            if value.dtype.kind in "biuf" and value.flags.carray and value.dtype.isnative:
                tensor = torch.from_numpy(value)
                self.tensors[id(tensor)] = tensor, name
            else:
                self.opaque[id(value)] = value, name
        elif issubclass(kind, Iterator) and not hasattr(kind, "write"):
            self.iterator = name
        elif issubclass(kind, nn.Module):
            self._visit_module(value, name, depth)
        else:
            for each, its_name in self._parts(value, name, depth):
                self._visit(each, its_name, depth + 1)

    def _visit_module(self, module: nn.Module, name: str, depth: int) -> None:
        own, buffers = vars(module), compat.buffer_table(module)
        hooks = [*compat.hook_tables(module), *compat.backward_hook_tables(module) * self.backward]
        tables = own, buffers, compat.child_table(module)
        self.dicts.update((id(table), (table, name)) for table in tables if table)
        self.dicts.update((id(table), (table, f"{name}.hooks")) for table in hooks)
        for key in own.keys() - _MODULE_TABLES:
            self._visit(own[key], f"{name}.{key}", depth + 1)
        for key, each in (*buffers.items(), *compat.child_table(module).items()):
            self._visit(each, f"{name}.{key}", depth)
        for each in (type(module), *(hook for table in hooks for hook in table.values())):
            self._visit(each, "", depth)

    def _parts(self, value: Any, name: str, depth: int) -> Iterator[tuple[Any, str]]:
        kind = type(value)
        if issubclass(kind, (dict, list, set, deque, tuple)):
            if len(value) > _MOST_ITEMS:
                self.opaque[id(value)] = value, name
                self.logs.update([] if self.in_model else [id(value)])
                return
            if not issubclass(kind, tuple):
                (self.dicts if issubclass(kind, dict) else self.sequences)[id(value)] = value, name
            items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
            yield from ((each, f"{name}[{key!r:.40}]") for key, each in items)
        elif kind is types.FunctionType:
            yield from self._function_parts(value)
        elif kind in (types.MethodType, staticmethod, classmethod):
            yield value.__func__, name
            if kind is types.MethodType and _is_own(getattr(value, "__module__", None)):
                yield value.__self__, "self"
        elif issubclass(kind, functools.partial):
            yield from (
                (each, name) for each in (value.func, *value.args, *value.keywords.values())
            )
        elif kind is types.ModuleType or issubclass(kind, type):
            for each in value.__mro__ if issubclass(kind, type) else [value]:
                if _is_own(getattr(each, "__module__", each.__name__)):
                    self.owners.append((each, each.__name__, depth))
                    keys = ("forward", "__call__", *["backward"] * self.backward)
                    called = (vars(each).get(key) for key in keys)
                    yield from ((function, name) for function in called)
        elif kind in (types.SimpleNamespace, Namespace) or _is_own(kind.__module__):
            yield kind, name
            self.owners.append((value, name, depth))
            if self.in_model:
                self.names.update(getattr(value, "__dict__", ()))
        elif _is_holder(kind) and type(own := getattr(value, "__dict__", None)) is dict:
            self.dicts[id(own)] = own, name
            yield from ((each, f"{name}.{key}") for key, each in own.items())
        elif callable(value):  # a library's wrapper
            yield getattr(value, "__dict__", {}).get("__wrapped__"), name

    def _function_parts(self, function: types.FunctionType) -> Iterator[tuple[Any, str]]:
        yield vars(function).get("__wrapped__"), ""
        if not _is_own(function.__globals__.get("__name__")):
            return
        names, logs, imports = names_in(function.__code__, self.backward)
        # A loss function's own log gets its entries in the written order, and nothing reads them.
        names = names if self.in_model else names - logs
        self.names |= names
        for name in names:
            self.attributes[id(function.__globals__), name] = function.__globals__, name
            yield function.__globals__.get(name), name
        yield from ((module, "") for module in imported_modules(function, imports))
        if not names.isdisjoint(_WRITES_ANY_NAME):
            self._watch_globals(function.__globals__)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name in names:
                self.attributes[id(cell), "cell_contents"] = cell, name
                yield read(cell, "cell_contents"), name
        self.owners.append((function, function.__name__, 0))
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        yield from ((each, function.__name__) for each in defaults)

    def _visit_named(self) -> None:
        """Each function that is found may name more attributes, so this repeats until none does."""
        done = None
        while done != (done := (len(self.owners), len(self.names))):
            for owner, name, depth in list(self.owners):
                held = getattr(owner, "__dict__", None) or getattr(owner, "__slots__", ())
                if type(held) is dict and type(owner) not in (types.ModuleType, types.FunctionType):
                    self.attributes.update(
                        ((id(held), k), (held, f"{name}.{k}")) for k in self.names
                    )
                for key in self.names.intersection(held):
                    if type(held) is not dict or (id(held), key) not in self.attributes:
                        self.attributes[id(owner), key] = owner, f"{name}.{key}"
                    self._visit(read(owner, key), f"{name}.{key}", depth + 1)


ABSENT = object()


def read(owner: Any, key: Any) -> Any:
    """An item of a dict or an attribute of anything else, with no property or descriptor run."""
    if isinstance(owner, dict):
        return dict.get(owner, key, ABSENT)
    try:
        return vars(owner).get(key, ABSENT) if hasattr(owner, "__dict__") else getattr(owner, key)
    except (AttributeError, ValueError):  # an empty slot or cell
        return ABSENT


def write(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(key, None) if value is ABSENT else owner.__setitem__(key, value)
    elif value is ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
