"""Reaches the tensors in a batch or a model's output, whatever holds them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, cast

from torch import Tensor


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copies only the containers in which something changed."""
    if isinstance(value, Tensor):
        return change(value)
    items: dict[Any, Any]
    if isinstance(value, (list, tuple)):
        items = dict(enumerate(value))
    elif isinstance(value, Mapping):
        items = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    else:
        return value
    changed = {
        key: new for key, old in items.items() if (new := map_tensors(old, change)) is not old
    }
    return _with_changes(value, items | changed, changed) if changed else value


def _with_changes(value: Any, items: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        # A named tuple takes its items one by one, except through `_make`.
        return getattr(type(value), "_make", type(value))(items.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items
    if isinstance(value, Mapping) and not (isinstance(value, dict) or hasattr(value, "__copy__")):
        # A shallow copy would share the dict that it wraps. The memo leaves the items uncopied.
        result = copy.deepcopy(value, {id(each): each for each in value.values()})
    else:
        result = copy.copy(value)
    if getattr(value, "__dict__", None) is value:  # its items are its attributes
        result.__dict__ = cast(Any, result)
    for key, new in changed.items():
        if isinstance(result, (list, MutableMapping)):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found
