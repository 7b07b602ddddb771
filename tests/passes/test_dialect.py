import pytest

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import AllGatherOp
from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.formulas import ELEMENTS, evaluate, symbolic
from fsdpc.passes.ir.kinds import declared
from fsdpc.passes.ir.op import OPS
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import check_structure
from fsdpc.passes.pipeline import run_passes
from tests.support import ir


def test_text_round_trips():
    text = ir.parse(ir.TWO_LAYERS).text()
    assert Step.parse(text).text() == text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%p = all_gather %sa; forward a %p", "gathering"),
        ("%p = all_gather %sa; wait %p", "has a result for a gather"),
        ("%r = reduce_scatter %sa; %w = wait %r", "none for a reduce-scatter"),
        ("reshard %sa", "whole"),
        ("%s = bucket %sa; %st = bucket %s", "results of fsdp.weight"),
    ],
)
def test_ill_typed_ops_do_not_verify(body, message):
    with pytest.raises(InvalidIR, match=message):
        ir.parse(body)


def test_removing_an_op_that_is_still_used_is_an_error():
    step = ir.parse("%p = all_gather %sa; %w = wait %p")
    del step.body[1]
    with pytest.raises(InvalidIR, match="removed op"):
        step.commit()


def test_costs_are_expressions_of_the_input_size():
    step = ir.parse('forward a %sa {peak = "6*N/4 + 10"}', elements=8)
    assert Costs.of(step).at_size(step.body[1].peak) == 22
    assert symbolic("6*N/4 + 10") == 3 * ELEMENTS / 2 + 10
    with pytest.raises(InvalidIR, match="not arithmetic"):
        evaluate("print(1)", N=1)


def test_declared_attributes_are_properties_and_others_are_kept():
    step = ir.parse('%p = all_gather %sa {ahead = 2, mine = "x"}')
    (gather,) = step.find(AllGatherOp)
    assert (gather.ahead, gather.keep, gather.stream) == (2, False, None)
    gather.keep, gather.ahead = True, None
    assert Step.parse(step.text()).body[1].attrs == {"keep": True, "mine": "x"}


@pytest.mark.parametrize("name", [name for name, kind in OPS.items() if declared(kind)])
def test_every_declared_attribute_is_checked(name):
    step = run_passes(ir.with_weights(ir.with_levels(ir.chain(2, goal="min")), replicas=2))
    if name == "fsdp.products":
        step = ir.parse("backward a; products a -> %sa")
    if name == "fsdp.reload":
        step = ir.parse('reload {layer = "a"}')
    op = step.find(OPS[name])[0]
    for attribute in declared(type(op)):
        right = op.attrs.get(attribute)
        op.set(**{attribute: {"a": 1}})
        with pytest.raises(InvalidIR, match=rf"\[attribute\] {name} has {attribute} = "):
            check_structure(step)
        op.set(**{attribute: right})
