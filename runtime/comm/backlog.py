"""Keeps a rank that ran out of memory in step with its peers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import torch


class Backlog:
    """Queues an op that ran out of memory, and all later ops, since the peers still expect them.

    The ops run before the next agreement, by when the error has freed the activations.
    """

    def __init__(self) -> None:
        self.ops: deque[Callable[[], object]] = deque()
        self.error: BaseException | None = None  # not raised yet
        # An op may have half run, so the scope fails even if the script catches the error.
        self.cause: str | None = None

    def run(self, op: Callable[[], object]) -> None:
        if self.ops:
            self.ops.append(op)
            return
        try:
            op()
        except torch.OutOfMemoryError as error:
            # Raised here it would end the program's generator, and lose the ops that follow.
            self.ops.append(op)
            self.error, self.cause = error, str(error)

    def raise_error(self) -> None:
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None

    def flush(self) -> None:
        while self.ops:
            self.ops[0]()
            self.ops.popleft()
