"""What all sharded models of one set of ranks share: the open scopes, and their agreements."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch

from fsdpc.runtime import compat
from fsdpc.runtime.comm import agreement
from fsdpc.runtime.comm.agreement import IN_TURN, OPEN, REQUEST, Agreed, Post, Subject
from fsdpc.runtime.comm.backlog import Backlog
from fsdpc.runtime.comm.ballots import Ballots
from fsdpc.runtime.comm.channel import Merge, each_field, first, if_equal
from fsdpc.runtime.comm.communicator import Peers
from fsdpc.runtime.comm.errors import PeerFailed, RanksDisagree
from fsdpc.runtime.execution.phases import Phase
from fsdpc.runtime.execution.program import start_and_keep
from fsdpc.runtime.params.collectives import Gather, Reduce, Reduction, into_buckets
from fsdpc.runtime.params.comparisons import Comparisons
from fsdpc.runtime.params.copies import Copies
from fsdpc.runtime.params.gradients import Gradients
from fsdpc.runtime.params.optimizer_steps import OptimizerSteps
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.reports import Report
from fsdpc.runtime.profiling.shortages import Shortage
from fsdpc.runtime.profiling.usage import Tally


class Participant(Protocol):
    """What a scope needs of the iterations in it."""

    phase: Phase

    def move_to(self, phase: Phase) -> None: ...

    def paused(self) -> AbstractContextManager[None]: ...

    def finish_program(self) -> None: ...

    def take_reports(self, shortage: Shortage, failed: bool) -> list[tuple[str, Report]]: ...

    def awaits_backward(self) -> bool: ...

    def leave(self, succeeded: bool) -> None: ...


class Learner(Protocol):
    """The methods of a sharded model that are called when a scope closes."""

    def learn(self, kind: str, report: Report, failed: bool) -> None: ...

    def take_tally(self, merged: Tally) -> None: ...

    def measure_again(self) -> None: ...

    def reshard(self) -> None: ...


class _MixedRead(RanksDisagree):
    """The ranks are still in step after it."""


SERVICES: dict[str, Callable[..., Any]] = {}
P = TypeVar("P", bound=Participant)


@dataclass(eq=False)
class Scope(Generic[P]):
    """A forward, a backward, an accumulation step or a method such as `generate`."""

    subject: Subject
    detail: Any  # of all ranks, merged; this rank's own if it is alone
    is_backward: bool
    joint: bool = True  # all ranks opened it together, and will close it together
    iterations: list[P] = field(default_factory=list)

    @property
    def what(self) -> str:
        return self.subject["what"]


class Coordinator(Generic[P]):
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.models: weakref.WeakValueDictionary[int, Learner] = weakref.WeakValueDictionary()
        self.weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self.models_made = self.weights_made = 0
        self.unplanned_bytes = 0  # of all collectives that this rank had to request
        self.gradients = Gradients()
        self.copies = Copies()
        # Kinds of call that run between another's forward and backward, and the bytes they need.
        self.no_grad_peaks: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.scopes: list[Scope[P]] = []
        self.iteration: P | None = None  # the one that is computing
        self.at_loss: weakref.WeakKeyDictionary[P, None] = weakref.WeakKeyDictionary()  # in order
        self.backlog = Backlog()
        self.steps = OptimizerSteps()
        self.tallies: dict[int, Tally] = {}  # by model, for the next close; see Note [Usage]
        self.ballots = Ballots(peers.channel)
        self.comparisons = Comparisons(peers)
        self.retries = peers.platform.allocator_retries()
        self.failure: str | None = None  # after which the ranks can agree on nothing
        self.lock = threading.RLock()
        # A callback that ends work which the script left halfway. Other ranks may be waiting in it.
        self.suspended: Callable[[], None] | None = None

    def add_weight(self, weight: Weight) -> None:
        weight.id, self.weights_made = self.weights_made, self.weights_made + 1
        self.weights[weight.id] = weight

    def end_suspended(self) -> None:
        end, self.suspended = self.suspended, None
        if end is not None:
            end()

    def agree(self, kind: str, subject: Subject, detail: Any = None, merge: Merge = first) -> Any:
        """See Note [Agreements]."""
        self.end_suspended()
        if not subject.get("may_precede_step"):
            self.ballots.abstain()
        if self.failure is not None:
            raise PeerFailed(f"The ranks are out of step since {self.failure}. Restart the job.")
        if kind == OPEN and self.scopes and not self.scopes[0].joint:
            return None  # the other ranks are outside all scopes
        with self.iteration.paused() if self.iteration is not None else contextlib.nullcontext():
            try:
                if self.iteration is not None:
                    self.iteration.finish_program()
                self.backlog.flush()
                post = Post(kind, len(self.scopes), subject, detail, merge)
                return agreement.agree(self.peers.channel, post, self._serve)
            except _MixedRead:
                raise
            except RanksDisagree as error:
                for scope in self.scopes:  # some rank is outside all scopes, and will close none
                    scope.joint = False
                # Optimizer steps that differ between ranks may be the cause, so report them first.
                if (cause := self.compare_steps(None, subject["what"])) is not None:
                    raise cause from error
                raise
            except torch.OutOfMemoryError:
                if not self.scopes:  # no closing agreement will flush the backlog
                    with self.or_give_up():
                        self.backlog.flush()
                raise
            except BaseException as error:
                self.give_up(error)
                self.peers.channel.waits.check(error)
                raise

    def share(self, what: str | Subject, value: Any = None, merge: Merge = first) -> Any:
        """All ranks' values merged, or this rank's own if the others are not here."""
        self.end_suspended()
        subject = {"what": what} if isinstance(what, str) else what
        agreed = self.agree(
            OPEN, subject, [value, self.steps.digest()], each_field(merge, if_equal)
        )
        if agreed is None:
            return value
        value, steps = agreed.detail
        if (error := self.compare_steps(steps, subject["what"])) is not None:
            raise error
        return value

    def compare_steps(self, digest: int | None, what: str) -> RanksDisagree | None:
        """Returns an error if the ranks took different optimizer steps. See Note [Optimizer steps].

        `digest` is the digest of the steps if all ranks posted the same one, and otherwise None.
        """
        if digest is not None:
            self.steps.forget()
            return None
        with self.or_give_up():
            error = self.steps.difference(self.peers.channel, what)
        for model in list(self.models.values()) if error else ():
            model.reshard()  # as the ranks that stepped have done
        return error

    @contextlib.contextmanager
    def or_give_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.give_up(error)
            raise

    def give_up(self, error: BaseException) -> None:
        if not self.peers.alone and self.failure is None:
            self.failure = f"an earlier {type(error).__name__} ({str(error)[:300]})"

    def request(self, op: str, weights: Sequence[Weight]) -> list[Gather]:
        """Has all ranks run collectives that no program offers. Returns those that gather."""
        ids = sorted(weight.id for weight in weights)
        self.unplanned_bytes += sum(weight.unsharded_bytes for weight in weights)
        subject = {"what": f"the {op} of {weights[0].layer!r}", "op": op, "weights": ids}
        is_between_steps = not any(scope.joint for scope in self.scopes)
        return self.agree(REQUEST, subject | {"is_between_steps": is_between_steps})

    def ask(self, what: str, service: str, *args: Any, in_turn: bool) -> Any:
        """Has all ranks call `SERVICES[service](self, *args)`, and returns this rank's result.

        It is for the time between steps. `args` are JSON. See Note [Lone ranks].
        """
        subject = {
            "what": what,
            "op": service,
            "args": args,
            "is_between_steps": True,
            IN_TURN: in_turn,
        }
        return self.agree(REQUEST, json.loads(json.dumps(subject)))

    def _serve(self, requests: list[Subject]) -> list[Any]:
        """Starts the collectives that some rank has requested. Returns each request's gathers, or
        the result of its service.
        """
        answers: list[Any] = []
        self._check_steps(requests)
        for request in requests:
            if request["op"] in SERVICES:
                answers.append(SERVICES[request["op"]](self, *request["args"]))
                continue
            answers.append([])
            for bucket in into_buckets([self.weights[each] for each in request["weights"]]):
                if request["op"] == Gather.kind:
                    answers[-1].append(self._gather(bucket))
                else:
                    self.run_reduction(Reduce(bucket, "reduce"))
        self.backlog.raise_error()
        return answers

    def _check_steps(self, requests: list[Subject]) -> None:
        """Raises if a read between steps would mix shards from before and after an update.

        Inside a scope the closing agreement finds that. See Note [Optimizer steps].
        """
        between = [each for each in requests if each["is_between_steps"]]
        if not between:
            return
        wanted = (self.weights[number] for each in between for number in each.get("weights", ()))
        dtypes = [str(compat.local(weight.param).dtype) for weight in wanted]
        own = [self.steps.digest(), [self.steps.edits, dtypes]]
        steps, edits = self.peers.channel.reduce(own, each_field(if_equal))
        if edits is None:
            self.steps.edits = 0
            raise _MixedRead(
                f"A rank asked for {between[0]['what']}, but only some ranks have changed their "
                "shards in place, as a cast or a merge of adapters does. Do that on every rank."
            )
        if steps is None:
            raise _MixedRead(
                f"A rank asked for {between[0]['what']} alone, while the ranks had taken different "
                "numbers of optimizer steps. Read the weight on every rank, or after the step."
            )

    def _gather(self, bucket: list[Weight]) -> Gather:
        gather, pinned = Gather(bucket, "gather"), not bucket[0].group.reshard_after_backward
        if pinned or all(w in self.copies.wanted and w.copy is None for w in bucket):
            self.backlog.run(functools.partial(start_and_keep, gather, self.copies, pinned))
        else:
            self.backlog.run(gather.start)
        return gather

    def run_reduction(self, reduction: Reduction) -> None:
        self.backlog.run(reduction.start)
        self.backlog.run(functools.partial(self.gradients.receive, reduction))

    def open(self, subject: Subject, detail: Any, merge: Merge, backward: bool) -> Scope[P]:
        """Opens a scope, in which all ranks start with the same copies. See Note [Copies]."""
        self.end_suspended()
        scope = Scope[P](subject, detail, backward)
        if (merged := self.agree_on_copies(subject, detail, merge)) is None:
            scope.joint = False
        else:
            scope.detail = merged.detail
        self.scopes.append(scope)
        return scope

    def agree_on_copies(self, subject: Subject, detail: Any, merge: Merge) -> Agreed | None:
        """An agreement that also leaves the ranks' tables of copies equal."""
        agreed = self.agree(
            OPEN, subject, [detail, own := self.copies.digest()], each_field(merge, if_equal)
        )
        if agreed is None:
            return None
        if agreed.detail[1] != own:
            self.copies.drop(list(self.copies.held))
        return Agreed(agreed.detail[0])
