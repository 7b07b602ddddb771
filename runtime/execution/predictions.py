"""Lets a steady step start its forward and backward without waiting for the other ranks.

Note [Predictions]
All ranks remember which scope followed which. A rank that opens just what followed last time
posts in the background, and starts the same program at once. So a steady step waits twice: where
its forward ends, and where its backward does. Those agreements stay, because a rank that left
early could wait in the script's own collective for one that still needs serving.

A rank that comes with anything else waits for the result, as at any agreement. If nobody went
ahead, that is all. Otherwise it catches up:

- It follows the program if that fits its own inputs.
- If not, it runs the program's collectives with no compute, and then requests what it needs.
- If it is not at that scope yet, it does the same, and joins the scope when it gets there. Its
  shards must not change in between, since the others have used them. So once a rank has gathered
  a weight alone between scopes, all ranks wait at the start of that model's scopes.
"""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fsdpc.runtime import compat
from fsdpc.runtime.comm.agreement import Post, Round, Subject
from fsdpc.runtime.comm.backlog import Backlog
from fsdpc.runtime.comm.errors import PeerFailed
from fsdpc.runtime.execution.program import END, Cursor, Machine, Program
from fsdpc.runtime.params.collectives import Reduction
from fsdpc.runtime.params.group import Settings
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.trace import LOSS


class Prediction:
    """A scope, the details that all ranks assume for it, and the program that they then run."""

    def __init__(
        self, subject: Subject, detail: Any, model: int, program: Program, backward: bool
    ) -> None:
        self.model = model
        self.subject, self.detail, self.backward = subject, detail, backward
        self.program = weakref.ref(program)  # a prediction must not keep a model alive
        self.dtypes = [(w.compute_dtype, w.reduce_dtype) for w in program.weights.values()]

    def holds_for(self, post: Post) -> bool:
        return (post.subject, post.detail) == (self.subject, self.detail)


def is_predictable(params: ParamSet, settings: Settings) -> bool:
    """Whether ranks may start this model's program without waiting for each other.

    A rank that mispredicts must run the program's collectives with no compute. That is impossible
    if the program needs what an earlier scope left on the rank. It is also impossible for a
    partitioned model, since the rank would be missing from the layers' own collectives.
    """
    return not params.is_partitioned and not any(
        each.keys() & {"reshard_to", "retain", "retained"}
        or ("all_reduce" in each and "sync" not in each)
        for each in (dict(items) for _, items in settings)
    )


@dataclass
class Missed:
    """A scope that the other ranks are in, and whose program this rank has run with no compute."""

    prediction: Prediction
    reductions: list[Reduction] = field(default_factory=list)  # to receive on joining
    checksum: int | None = None  # of the shards that the others got

    def receive(self, reduction: Reduction) -> None:
        """Takes a reduction without writing to `.grad`, which the script may still zero."""
        if reduction.is_last:
            reduction.wait()
            self.reductions.append(reduction)
        else:
            reduction.finish(into_grad=False)


class Predictions:
    """The table of which scope followed which.

    The table is equal on all ranks, because only the results of agreements change it.
    """

    def __init__(self) -> None:
        self.barred: set[int] = set()  # ids of the models whose scopes are never predicted
        self.table: dict[str, Prediction] = {}  # by the scope before
        self.previous: str | None = None
        self.surprised = False  # a rank brought other details to this scope than were assumed

    def next(self) -> Prediction | None:
        return self.table.get(self.previous or "")

    def remember(self, prediction: Prediction) -> None:
        if self.previous is not None and prediction.model not in self.barred:
            self.table[self.previous] = prediction

    def review(self, result: Round) -> None:
        """Takes the result of the agreement at which some ranks went ahead."""
        prediction = self.next()
        assert prediction is not None
        if result.digest is None:
            self.bar(prediction.model)
        elif result.detail != prediction.detail:
            del self.table[self.previous or ""]
            self.surprised = True

    def end_scope(self, key: str | None) -> None:
        """Records the scope that has ended, as the key of the next prediction.

        After a misprediction the next scope is not predicted, since a rank may lack the memory to
        run the predicted collectives.
        """
        self.previous, self.surprised = None if self.surprised else key, False

    def bar(self, model: int) -> None:
        self.barred.add(model)
        self.clear()

    def clear(self) -> None:
        self.table, self.previous = {}, None


def sit_out(
    prediction: Prediction, backlog: Backlog, give_up: Callable[[BaseException], None]
) -> Missed:
    """Runs the predicted collectives. They send this rank's shards, and zeros for gradients."""
    missed, program = Missed(prediction), prediction.program()
    if program is None:
        raise PeerFailed(
            f"The other ranks started {prediction.subject['what']}, whose model this rank has "
            "deleted. Every rank must run the same forwards and backwards."
        )

    machine = Machine(program, missed.receive, backlog, sends_zeros=True)
    cursor = Cursor(machine, 1, LOSS, give_up)
    with _dtypes(list(program.weights.values()), prediction.dtypes), torch.no_grad():
        machine.dry = prediction.backward
        cursor.finish_despite_errors()
        if prediction.backward:
            machine.dry, cursor.until = False, END
            cursor.finish_despite_errors()
    return missed


def checksum(prediction: Prediction) -> int:
    program, total = prediction.program(), 0
    with compat.no_torch_function():
        for weight in program.weights.values() if program else ():
            raw = weight.shard().cpu().contiguous().view(torch.uint8)
            total = zlib.crc32(raw.numpy().data, total)
    return total


@contextlib.contextmanager
def _dtypes(weights: list[Weight], dtypes: list[tuple[torch.dtype, torch.dtype]]) -> Iterator[None]:
    """Gives the weights the predicted dtypes during the block.

    A rank that alone has cast its model must still send as many bytes as the others expect.
    """
    own = [(weight.compute_dtype, weight.reduce_dtype) for weight in weights]
    try:
        for weight, pair in zip(weights, dtypes, strict=True):
            weight.compute_dtype, weight.reduce_dtype = pair
        yield
    finally:
        for weight, pair in zip(weights, own, strict=True):
            weight.compute_dtype, weight.reduce_dtype = pair
