import functools
import pickle
import random

import pytest

from fsdpc.compiler.schedule.emitter import emit
from fsdpc.passes.ir.errors import InvalidIR, PassError
from fsdpc.passes.ir.step import Step
from fsdpc.passes.pipeline import PIPELINE, customised, pass_name, run_passes
from tests.passes.test_plan import random_step
from tests.support import ir
from tests.support.mutations import imported

OPTIONAL = "bucket peel keep-weights hoist-gathers sink-reduce-scatters prefetch overlap-reductions"
OPTIONAL += " gather-early"


def lowered(*edits, microbatches=1):
    return run_passes(imported(microbatches), customised(edits, "passes"))


def first(step, name):
    return next(op for op in step.ops() if op.name == f"fsdp.{name}")


def test_order_and_names():
    def prefetch(step, extra=None):
        pass

    edits = [lambda step: None, ("peel", functools.partial(prefetch, extra=1)), "-peel"]
    names = [pass_name(each) for each in customised(edits, "passes")]
    assert names[1:5] == ["bucket", "jam", "user-prefetch", "insert-all-gathers"]
    assert names[-3:] == ["assign-streams", "lambda", "verify"]
    assert customised([], "passes") == PIPELINE


@pytest.mark.parametrize(
    "edit",
    ["-verify", "-plan", "-prefech", "prefetch", 3, None, ("verify", print), ("plan", 3), dict],
)
def test_bad_edits(edit):
    with pytest.raises(ValueError, match="the option") as info:
        customised([edit], "the option")
    assert repr(edit) in str(info.value)


@pytest.mark.parametrize("edits", ["-prefetch", print, {"-prefetch"}])
def test_edits_come_in_a_list(edits):
    with pytest.raises(ValueError, match="must be a list"):
        customised(edits, "passes")


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize("names", [*OPTIONAL.split(), OPTIONAL])
def test_leaving_passes_out(names, microbatches):
    passes = customised([f"-{name}" for name in names.split()], "passes")
    assert len(passes) == len(PIPELINE) - len(names.split())
    costs = dict(microbatches=microbatches, gather_seconds_per_byte=8e-3)
    for step in (ir.chain(3, **costs), *(random_step(random.Random(n), **costs) for n in (0, 5))):
        compile(emit(run_passes(step, passes)), "step.py", "exec")


def test_careless_edits_reach_the_module():
    def assign(step):
        first(step, "all_gather").attrs["stream"] = "mine"

    def free_late(step):
        reshard = [op for op in step.body if op.name == "fsdp.reshard"][-1]
        step.body = [*(op for op in step.body if op is not reshard), reshard]

    def grow(step):
        step.put("fsdp.costs", step.get("fsdp.costs") | {"budget": 2000})

    assert "stream='mine'" in emit(lowered(assign))
    assert "rt.reshard" in emit(lowered(("bucket", grow), free_late)).splitlines()[-1]


def drop_reshard(step):
    step.body.remove(first(step, "reshard"))


def erase_reshard(step):
    first(step, "reshard").raw.erase()


def erase_and_commit(step):
    erase_reshard(step)
    step.commit()


def drop_gather(step):
    step.body.remove(first(step, "all_gather"))


def drop_loss(step):
    step.body.remove(first(step, "loss"))


def drop_stream(step):
    del first(step, "all_gather").attrs["stream"]


def mistype(step):
    first(step, "all_gather").set(stream=3)


def repeat(step):
    step.body.append(first(step, "reshard"))


def reverse(step):
    step.body.reverse()


def drop_forecast(step):
    step.put("fsdp.forecast", None)


def claim_unfinished(step):
    drop_stream(step)
    step.put("fsdp.pending", ["assign-streams"])


@pytest.mark.parametrize(
    ("edit", "rule"),
    [
        (drop_reshard, "leak|budget"),
        (erase_reshard, "leak|budget"),
        (erase_and_commit, "structure"),
        (drop_gather, "structure"),
        (drop_loss, "structure"),
        (drop_stream, "stream-race"),
        (mistype, "attribute"),
        (repeat, "structure"),
        (reverse, "dialect"),
        (drop_forecast, "attribute"),
        (claim_unfinished, "stream-race"),
    ],
)
def test_a_fault_names_the_pass(edit, rule):
    with pytest.raises(InvalidIR, match=rf"\[({rule})\].* the pass {pass_name(edit)}\)") as info:
        lowered(edit)
    assert str(pickle.loads(pickle.dumps(info.value))) == str(info.value)


def test_an_exception_keeps_its_cause():
    with pytest.raises(PassError, match="lambda raised KeyError") as info:
        lowered(lambda step: step.body[0].attrs["absent"])
    assert isinstance(info.value.__cause__, KeyError)
    with pytest.raises(PassError, match="in place"):
        lowered(lambda step: Step(step.module))
