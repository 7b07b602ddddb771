"""Tells cheaply whether a sharded model in the process may have gained or lost a parameter."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import nn

from fsdpc.runtime import compat
from fsdpc.runtime.model.checks.wrappers import check_wrapper


class Registrations:
    def __init__(self) -> None:
        self.count = 0
        # Only these modules' new children count: a forward that slices a ModuleList registers some.
        self.watched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        compat.watch_registrations(self._note_parameter, self._note_child)

    def _note_parameter(self, *_: Any) -> None:
        """Counts a new parameter on any module, watched or not.

        A container's `insert` puts a new module into a model without calling a registration hook.
        """
        self.count += 1

    def _note_child(self, owner: nn.Module, _: str, child: nn.Module | None) -> None:
        check_wrapper(owner, child)
        self.count += id(owner) in self.watched

    def watch(self, model: nn.Module) -> int:
        self.watched.update((id(each), each) for each in model.modules())
        return self.count


registrations = functools.cache(Registrations)  # one for the process, as torch's hooks are
