"""What all sharded models of one set of ranks share: the open scopes, and their agreements."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch

from fsdpc.runtime.comm import agreement
from fsdpc.runtime.comm.agreement import OPEN, REQUEST, Agreed, Post, Round, Subject
from fsdpc.runtime.comm.backlog import Backlog
from fsdpc.runtime.comm.ballots import Ballots
from fsdpc.runtime.comm.channel import Merge, each_field, first, if_equal
from fsdpc.runtime.comm.communicator import Peers
from fsdpc.runtime.comm.errors import PeerFailed, RanksDisagree
from fsdpc.runtime.execution import predictions
from fsdpc.runtime.execution.phases import Phase
from fsdpc.runtime.execution.predictions import Missed, Prediction, Predictions
from fsdpc.runtime.execution.program import Program
from fsdpc.runtime.execution.staleness import Staleness
from fsdpc.runtime.params.collectives import Gather, Reduce, Reduction, into_buckets
from fsdpc.runtime.params.comparisons import Comparisons
from fsdpc.runtime.params.gradients import Gradients
from fsdpc.runtime.params.optimizer_steps import OptimizerSteps
from fsdpc.runtime.params.residents import Residents
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.reports import Report
from fsdpc.runtime.profiling.shortages import Shortage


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

    def measure_again(self) -> None: ...

    def reshard(self) -> None: ...


P = TypeVar("P", bound=Participant)


@dataclass(eq=False)
class Scope(Generic[P]):
    """A forward, a backward, an accumulation step or a method such as `generate`."""

    subject: Subject
    detail: Any  # of all ranks, merged; this rank's own if it is alone
    is_backward: bool
    joint: bool = True  # all ranks opened it together, and will close it together
    prediction: Prediction | None = None  # set if some rank has already started its program
    posted: Callable[[], Round] | None = None  # the opening that runs in the background
    stale: bool = False  # the others computed on shards that this rank has changed since
    iterations: list[P] = field(default_factory=list)

    @property
    def what(self) -> str:
        return self.subject["what"]

    @property
    def awaited(self) -> bool:
        """Whether `detail` is merged from all ranks, and not assumed."""
        return self.joint and self.prediction is None


class Coordinator(Generic[P]):
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.models: weakref.WeakValueDictionary[int, Learner] = weakref.WeakValueDictionary()
        self.weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self.models_made = self.weights_made = 0
        self.unplanned_bytes = 0  # of all collectives that this rank had to request
        self.gradients = Gradients()
        self.residents = Residents()
        # Kinds of call that run between another's forward and backward, and the bytes they need.
        self.no_grad_peaks: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.scopes: list[Scope[P]] = []
        self.iteration: P | None = None  # the one that is computing
        self.at_loss: weakref.WeakKeyDictionary[P, None] = weakref.WeakKeyDictionary()  # in order
        self.backlog = Backlog()
        self.predictions = Predictions()
        self.steps = OptimizerSteps()
        self.ballots = Ballots(peers.channel)
        self.staleness = Staleness()
        self.comparisons = Comparisons(peers)
        self.missed: Missed | None = None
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
        self.ballots.abstain()
        if self.failure is not None:
            raise PeerFailed(f"The ranks are out of step since {self.failure}. Restart the job.")
        with self.iteration.paused() if self.iteration is not None else contextlib.nullcontext():
            try:
                if self.iteration is not None:
                    self.iteration.finish_program()
                self.backlog.flush()
                if self.scopes and (posted := self.scopes[0].posted) is not None:
                    self.scopes[0].posted = None
                    self.predictions.review(posted())
                post = Post(kind, len(self.scopes), subject, detail, merge)
                return agreement.agree(self.peers.channel, post, self)
            except RanksDisagree as error:
                self._forget_agreements()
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
                raise

    def _forget_agreements(self) -> None:
        """Drops all predictions, and marks the open scopes as no longer joint.

        Some rank is outside all scopes, so no closing agreement can take place.
        """
        self.predictions.clear()
        if self.missed is not None and self.missed.prediction.backward:
            self.gradients.forget_all()  # as the ranks that were in that backward do
        self.missed = None
        for scope in self.scopes:
            scope.joint = False

    def share(self, what: str | Subject, value: Any = None, merge: Merge = first) -> Any:
        """All ranks' values merged, or this rank's own if the others are not here."""
        self.end_suspended()
        subject = {"what": what} if isinstance(what, str) else what
        agreed = self.agree(
            OPEN, subject, [value, self.steps.digest()], each_field(merge, if_equal)
        )
        if not self.scopes:
            self.predictions.clear()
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
        return self.agree(REQUEST, subject)

    def serve(self, requests: list[Subject], unanimous: bool) -> list[list[Gather]]:
        """Starts the collectives that some rank has requested. Returns each request's gathers."""
        if not self.scopes:
            self.predictions.previous = None
            for request in () if unanimous else requests:
                self.predictions.bar(self.weights[request["weights"][0]].model)
        answers: list[list[Gather]] = []
        for request in requests:
            answers.append([])
            for bucket in into_buckets([self.weights[each] for each in request["weights"]]):
                if request["op"] == Gather.kind:
                    answers[-1].append(gather := Gather(bucket, "gather"))
                    keeps = all(w in self.residents.keeps and not w.resident for w in bucket)
                    self.backlog.run(
                        functools.partial(self.residents.fill, gather) if keeps else gather.start
                    )
                    if not gather.group.reshard_after_backward:
                        self.backlog.run(gather.retain)
                else:
                    reduction = Reduce(bucket, "reduce")
                    reduction.sends_zeros = self.missed is not None
                    self.run_reduction(reduction)
        self.backlog.raise_error()
        return answers

    def run_reduction(self, reduction: Reduction) -> None:
        self.backlog.run(reduction.start)
        self.backlog.run(functools.partial((self.missed or self.gradients).receive, reduction))

    def catch_up(self, post: Post, result: Round) -> Agreed | None:
        """See Note [Predictions]."""
        prediction = self.predictions.next()
        assert prediction is not None
        self.predictions.review(result)
        if (post.kind, post.subject) == (OPEN, prediction.subject):
            return Agreed(prediction.detail, prediction)
        with self.or_give_up():
            self.missed = predictions.sit_out(prediction, self.backlog, self.give_up)
            self.missed.checksum = predictions.checksum(prediction)
        return None

    def open(self, subject: Subject, detail: Any, merge: Merge, backward: bool) -> Scope[P]:
        self.end_suspended()
        self.ballots.abstain()
        post, prediction = Post(OPEN, 0, subject, detail, merge), self.predictions.next()
        scope = Scope[P](subject, detail, backward)
        if self.missed is not None and self.missed.prediction.subject == subject:
            scope.prediction, scope.detail = self.missed.prediction, self.missed.prediction.detail
            scope.stale = self.missed.checksum != predictions.checksum(self.missed.prediction)
        elif prediction and prediction.holds_for(post) and not (self.scopes or self.failure):
            scope.prediction = prediction
            scope.posted = agreement.post_ahead(self.peers.channel, post)
        elif (agreed := self.agree(OPEN, subject, detail, merge)) is not None:
            scope.detail, scope.prediction = agreed
        else:
            scope.joint = False
        self.scopes.append(scope)
        return scope

    def follows(self, program: Program | None) -> bool:
        """Whether this rank may run `program` in the scope that it has just opened.

        If other ranks are running a predicted program that this rank cannot follow, this rank runs
        that program's collectives with no compute, and the result is False.
        """
        prediction = self.scopes[-1].prediction
        if prediction is None or (self.missed is None and program is not None):
            return True
        with self.or_give_up():
            missed = self.missed or predictions.sit_out(prediction, self.backlog, self.give_up)
        self.missed = None
        for reduction in missed.reductions:
            self.backlog.run(functools.partial(self.gradients.receive, reduction))
        return False

    def predict(self, model: int, program: Program) -> None:
        """Records that all ranks run `program` in this scope, so they may assume it next time."""
        scope = self.scopes[-1]
        if len(self.scopes) == 1 and scope.prediction is None and not self.peers.alone:
            prediction = Prediction(scope.subject, scope.detail, model, program, scope.is_backward)
            self.predictions.remember(prediction)
