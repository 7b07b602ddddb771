"""The passes, in order."""

import contextlib
import functools
import gc
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_mlir.passmanager import PassManager

from fsdpc.passes.analysis.verify import Verify
from fsdpc.passes.ir.bindings import context, diagnosed
from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import ESSENTIAL, PENDING, pending
from fsdpc.passes.transforms.apply_reshard_settings import ApplyReshardSettings
from fsdpc.passes.transforms.assign_streams import AssignStreams
from fsdpc.passes.transforms.bucket import Bucket
from fsdpc.passes.transforms.defer_products import DeferProducts
from fsdpc.passes.transforms.gather_early import GatherEarly
from fsdpc.passes.transforms.hoist_gathers import HoistGathers
from fsdpc.passes.transforms.insert.all_gathers import InsertAllGathers
from fsdpc.passes.transforms.insert.all_reduces import InsertAllReduces
from fsdpc.passes.transforms.insert.recomputes import InsertRecomputes
from fsdpc.passes.transforms.insert.reduce_scatters import InsertReduceScatters
from fsdpc.passes.transforms.jam import Jam
from fsdpc.passes.transforms.keep_weights import KeepWeights
from fsdpc.passes.transforms.overlap_reductions import OverlapReductions
from fsdpc.passes.transforms.peel import Peel
from fsdpc.passes.transforms.place_reshards import PlaceReshards
from fsdpc.passes.transforms.plan import Plan
from fsdpc.passes.transforms.prefetch import Prefetch
from fsdpc.passes.transforms.sink_reduce_scatters import SinkReduceScatters
from fsdpc.passes.user_pass import UserPass

Pass = Callable[[Step], None]

PIPELINE: tuple[Pass, ...] = (
    DeferProducts(),
    Bucket(),
    Jam(),
    Peel(),
    InsertAllGathers(),
    InsertReduceScatters(),
    Plan(),
    KeepWeights(),
    HoistGathers(),
    SinkReduceScatters(),
    PlaceReshards(),
    Prefetch(),
    OverlapReductions(),
    InsertAllReduces(),
    ApplyReshardSettings(),
    InsertRecomputes(),
    GatherEarly(),
    AssignStreams(),
    Verify(),
)


def pass_name(transform: Callable[[Step], object]) -> str:
    """`InsertAllGathers()` is "insert-all-gathers". The name can be part of a file's."""
    if isinstance(transform, UserPass):
        return transform.name
    if isinstance(transform, functools.partial):
        return pass_name(transform.func)
    name = str(getattr(transform, "__name__", type(transform).__name__))
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return "-".join(words).lower()[:60] or "pass"


BY_NAME = {pass_name(transform): transform for transform in PIPELINE}
# Training also needs the plan's forecast, and the settings that a script made by hand.
_NEEDED = (*ESSENTIAL, "plan", "apply-reshard-settings", "verify")
_OPTIONAL = [name for name in BY_NAME if name not in _NEEDED]


def user_pass(function: Callable[[Step], object]) -> UserPass:
    """Its name is never a built-in pass's, so that a dump's or an error's is not mistaken."""
    name = pass_name(function)
    return UserPass(f"user-{name}" if name in (*BY_NAME, "import") else name, function)


def customised(edits: Sequence[Any], source: str) -> tuple[Pass, ...]:
    """The pipeline with a user's edits. `source` says, in errors, where they were given."""
    forms = 'a function, a pair such as ("prefetch", function), or a string such as "-prefetch"'
    if isinstance(edits, (str, bytes)) or not isinstance(edits, Sequence):
        raise ValueError(f"{source} must be a list, not {edits!r}. Each item is {forms}.")
    *built_in, verify = PIPELINE
    names = [pass_name(each) for each in built_in]
    added: dict[str | None, list[Pass]] = {}
    omitted = set()
    for edit in edits:
        match edit:
            case str() if edit.startswith("-"):
                if edit[1:] not in _OPTIONAL:
                    why = "must run" if edit[1:] in _NEEDED else "is not a pass"
                    raise ValueError(
                        f"{source} has {edit!r}, but {edit[1:]} {why}. "
                        f"These can be left out: {', '.join(_OPTIONAL)}."
                    )
                omitted.add(edit[1:])
            case type() | (str(), type()):
                raise ValueError(f"{source} has a class in {edit!r}. Give an instance of it.")
            case (str(name), function) if callable(function):
                if name not in names:
                    raise ValueError(
                        f"{source} has {edit!r}, but no pass can run after {name!r}. "
                        f"Name one of: {', '.join(names)}."
                    )
                added.setdefault(name, []).append(user_pass(function))
            case _ if callable(edit):
                added.setdefault(None, []).append(user_pass(edit))
            case _:
                raise ValueError(f"{source} cannot have {edit!r}. Each item is {forms}.")
    passes: list[Pass] = []
    for name, transform in zip(names, built_in, strict=True):
        passes += [transform] * (name not in omitted) + added.get(name, [])
    return (*passes, *added.get(None, ()), verify)


@functools.cache
def _all_needs(name: str) -> tuple[str, ...]:
    """The passes that a built-in one declares in `needs`, and those that they need in turn."""
    direct = getattr(BY_NAME.get(name), "needs", ())
    return tuple(dict.fromkeys(each for need in direct for each in (*_all_needs(need), need)))


def check_order(names: Sequence[str], step: Step) -> None:
    """A pass may run without one that it needs, as when the user leaves that out, but never ahead
    of it. It would find nothing to do, or leave the other's ops where they should not be.
    """
    waiting = pending(step)
    for index, name in enumerate(names):
        for need in (each for each in _all_needs(name) if each not in names[:index]):
            is_due = need in waiting and need in getattr(BY_NAME[name], "needs", ())
            if need in names[index:] or is_due:
                message = f"{name} needs what {need} gives. Run {need} before it."
                raise InvalidIR(message, "precondition", step.location)


def run_passes(
    step: Step,
    passes: Sequence[Pass] = PIPELINE,
    after_each: Callable[[str, Step], None] | None = None,
) -> Step:
    """Runs them under MLIR's PassManager, which verifies the module after each, and keeps
    `fsdp.pending` up to date. An InvalidIR names the passes that may have caused it.
    """
    waiting, begun, errors = pending(step), list[Pass](), list[BaseException]()

    def run(transform: Pass, name: str, _: Any, handle: Any) -> None:
        begun.append(transform)
        try:
            transform(step)
            waiting[:] = [each for each in waiting if name not in (each, "verify")]
            step.put(PENDING, waiting or None)
            if after_each is not None:
                after_each(name, step)
        except BaseException as error:  # it must not unwind through C++
            errors.append(error)
            handle.signal_pass_failure()

    manager = PassManager("any", context())
    manager.enable_verifier(True)
    for transform, name in zip(passes, map(pass_name, passes), strict=True):
        manager.add(functools.partial(run, transform, name), name=name, argument=name)
    try:
        with diagnosed(), _no_collections():
            manager.run(step.module.operation)
    except InvalidIR as complaint:
        errors.append(complaint)
    if not errors:
        return step
    del errors[1:]  # after a pass has raised, MLIR says only that it failed
    if isinstance(errors[0], OverflowError):  # sizes that each fit in 64 bits may not when summed
        errors[0] = InvalidIR(str(errors[0]), "attribute")
    if isinstance(errors[0], InvalidIR):
        errors[0].rule = errors[0].rule or "precondition"
        errors[0].location = errors[0].location or step.location
        errors[0].message += blame(begun)
    raise errors.pop()  # a reference from here would keep the traceback's frames in a cycle


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """The passes make many tuples and few cycles. Looking for those took a fifth of their time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def blame(begun: Sequence[Pass], failed: bool = True) -> str:
    """The end of an error's message: the pass that `failed`, and the user's that ran before."""
    earlier, notes = list(begun), []
    if failed and earlier and not isinstance(last := earlier.pop(), Verify):
        notes.append(f"in the pass {pass_name(last)}")
    if users := [each.name for each in earlier if isinstance(each, UserPass)]:
        notes.append(f"after the pass {', '.join(users)}")
    return f" ({', '.join(notes)})" if notes else ""
