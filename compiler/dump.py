"""Writes the IR after each pass, and the emitted program."""

from __future__ import annotations

import itertools
from pathlib import Path

import torch.distributed as dist

from fsdpc.passes.mlir import Step


class Dump:
    """One plan's folder, `rank<r>/plan<n>`. Ranks, plans and reruns never overwrite each other."""

    def __init__(self, root: Path) -> None:
        rank = root / f"rank{dist.get_rank()}"
        rank.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            self.folder = rank / f"plan{number}"
            if not self.folder.exists():
                self.folder.mkdir()
                break
        self.files = 0

    def path(self, name: str) -> Path:
        self.files += 1
        return self.folder / f"{self.files - 1:02d}-{name}"

    def module(self, name: str, step: Step) -> None:
        self.path(f"{name}.mlir").write_text(step.text(), encoding="utf-8")
