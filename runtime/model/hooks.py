"""Looks at a unit's hooks for what its boundary must do differently."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from fsdpc.runtime import compat
from fsdpc.runtime.model.units import Unit


class Hooks:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.tables = [table for each in unit.owners for table in compat.hook_tables(each)]
        self.seen: list[int] | None = None
        self.checkpoint: list[Any] = []  # the composable checkpoint's two hooks
        self.checkpoints_inside = False

    def refresh(self) -> None:
        if list(itertools.chain(*self.tables)) == self.seen:
            return
        # The composable checkpoint recomputes by calling the module, so it must wrap the boundary.
        self.checkpoint = compat.take_checkpoint_hooks(self.unit.module) or self.checkpoint
        self.seen = list(itertools.chain(*self.tables))
        hooks = [hook for table in self.tables for hook in table.values()]
        self.checkpoints_inside = any(map(compat.is_checkpoint_hook, hooks))

    @contextlib.contextmanager
    def checkpointing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        before, after = self.checkpoint
        before(self.unit.module, args, kwargs)
        try:
            yield
        finally:
            after(self.unit.module, args, None)
