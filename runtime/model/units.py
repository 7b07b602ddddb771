"""Finds a model's layers, and groups what lies outside them by the module that uses it."""

from __future__ import annotations

import difflib
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from fsdpc.runtime import compat
from fsdpc.runtime.params.weight import Slot

LayerName = str | type
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass
class Unit:
    """A module whose entry and exit are boundaries, and the modules whose weights it gathers.

    A "layer" or a "part" owns everything nested in it. A "trunk" holds the layers and loops over
    them. A "shell" is any module above that.
    """

    name: str
    module: nn.Module
    role: Literal["layer", "part", "trunk", "shell"]
    owners: list[nn.Module]


def slots_of(modules: Sequence[nn.Module]) -> Iterator[Slot]:
    for module in modules:
        table = compat.parameter_table(module)
        yield from ((table, name) for name, param in table.items() if param is not None)


def parse_layer_names(value: Any, source: str) -> tuple[LayerName, ...]:
    if isinstance(value, (str, type)):
        value = [value]
    if isinstance(value, Iterable) and not isinstance(value, (bytes, Mapping, nn.Module)):
        names = list(value)
        valid = all(
            isinstance(name, str) or (isinstance(name, type) and issubclass(name, nn.Module))
            for name in names
        )
        if names and valid:
            return tuple(sorted(set(names), key=_display))
    raise ValueError(
        f"{source} is {value!r}. Give a class name such as 'LlamaDecoderLayer', an nn.Module "
        "class, or a non-empty list, tuple or set of them."
    )


def find_units(
    model: nn.Module, names: Sequence[LayerName] | None, taken: Collection[nn.Module] = ()
) -> list[Unit]:
    """Splits `model` into units, parents before their children.

    If `taken` is given, its modules are the layers. They are sharded already, and get no new unit.
    """
    layers = set(taken) or _find_layers(model, names)
    units: dict[nn.Module, Unit] = {}

    def holds_layers(module: nn.Module) -> bool:
        return any(each in layers for each in module.modules())

    def visit(name: str, module: nn.Module, parent: Unit | None) -> None:
        if module in layers and parent is not None and parent.role == "shell":
            parent.role = "trunk"
        if module in units or module in taken or not _has_weights(module):
            return
        if parent is not None and isinstance(module, NEVER_CALLED):
            parent.owners.append(module)
        elif module in layers or (parent is not None and not holds_layers(module)):
            role: Any = "layer" if module in layers else "part"
            units[module] = Unit(name, module, role, list(module.modules()))
            return
        else:
            parent = units[module] = Unit(name, module, "shell", [module])
        for child_name, child in module.named_children():
            visit(f"{name}.{child_name}" if name else child_name, child, parent)

    visit("", model, None)
    return list(units.values())


def _find_layers(model: nn.Module, names: Sequence[LayerName] | None) -> set[nn.Module]:
    if names is not None:
        return _named_layers(model, names, "options['layers']")
    if listed := list(dict.fromkeys(_listed_layers(model, _with_weights(model)))):
        return _named_layers(model, listed, "_no_split_modules")
    return set(_repeated_blocks(model))


def _listed_layers(module: nn.Module, present: Sequence[nn.Module]) -> list[LayerName]:
    """Wrappers such as PEFT's, and models of several towers, keep the lists on submodules."""
    if listed := compat.no_split_names(module):
        names = parse_layer_names(listed, f"{type(module).__name__}._no_split_modules")
        # The list is a class's, so it may name modules that this config does not use.
        if used := [name for name in names if any(_matches(each, name) for each in present)]:
            return used
    return [name for child in module.children() for name in _listed_layers(child, present)]


def _named_layers(model: nn.Module, names: Sequence[LayerName], source: str) -> set[nn.Module]:
    modules = _with_weights(model)
    found = [name for name in names if any(_matches(module, name) for module in modules)]
    if not found:
        present = sorted({type(module).__name__ for module in modules})
        closest = dict.fromkeys(
            match
            for name in names
            for match in difflib.get_close_matches(_display(name), present, n=3, cutoff=0)
        )
        raise ValueError(
            f"{source} asks for {_listed(names)}, but no such module in {type(model).__name__} "
            f"has parameters. The closest classes in the model are {_listed(closest)}. "
            "Name the class of its repeated block in options={'layers': ...}."
        )
    if skipped := [name for name in names if name not in found]:
        warnings.warn(
            f"fsdpc skipped {_listed(skipped)} from {source}: this model has no such module with "
            f"parameters. Its layers are {_listed(found)}.",
            stacklevel=2,
        )
    matched = {module for module in modules if any(_matches(module, name) for name in found)}
    # A wrapper model may list itself. As a layer it would swallow all the others.
    return set(_callable(matched - {model} or matched))


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in module.children() if _has_weights(child)]
    counts = Counter(type(child) for child in children)
    for child in children:
        repeated = isinstance(module, _CONTAINERS) and counts[type(child)] > 1
        if repeated and not isinstance(child, NEVER_CALLED):
            yield child
        else:
            yield from _repeated_blocks(child)


def _callable(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """A container has no forward to cut at, so its children stand in for it."""
    for module in modules:
        if isinstance(module, NEVER_CALLED):
            yield from _callable(module.children())
        else:
            yield module


def _matches(module: nn.Module, name: LayerName) -> bool:
    if isinstance(name, type):
        return isinstance(module, name)
    return any(cls.__name__ == name for cls in type(module).__mro__)


def _with_weights(model: nn.Module) -> list[nn.Module]:
    return list(filter(_has_weights, model.modules()))


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _display(name: LayerName) -> str:
    return name if isinstance(name, str) else name.__name__


def _listed(names: Iterable[LayerName]) -> str:
    return ", ".join(repr(_display(name)) for name in names)
