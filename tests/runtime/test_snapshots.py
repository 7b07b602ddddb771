"""The quick checks of a jammed step miss no change that a full snapshot would show."""

import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from fsdpc.runtime.model.loop.reach import Reach
from fsdpc.runtime.model.loop.snapshots import SharedState

CHANGES = [
    lambda model: setattr(model[0], "note", object()),
    lambda model: model[1].context.clear(),
    lambda model: model[1].context.update({"scale": object()}),
    lambda model: model[0].register_forward_hook(print),
    lambda model: model[0]._forward_hooks.clear(),
    lambda model: numpy.random.randn(),  # every other one is cached
    lambda model: numpy.random.randn(),
    lambda model: numpy.random.rand(),
    lambda model: None,
]


def test_a_look_sees_what_a_new_snapshot_does():
    for seed in range(20):
        model, chance = nn.Sequential(nn.Tanh(), nn.Tanh()), random.Random(seed)
        model[1].context = {"scale": 1}
        state = SharedState(Reach(model, ()), [], [], torch.device("cpu"), True)
        for change in chance.choices(CHANGES, k=12):
            before = state.look()
            held = [dict(vars(model[0])), dict(model[1].context), dict(model[0]._forward_hooks)]
            drawn = repr(numpy.random.get_state()[2:])
            change(model)
            is_changed = held != [vars(model[0]), model[1].context, model[0]._forward_hooks]
            is_changed |= drawn != repr(numpy.random.get_state()[2:])
            assert bool(state.changes(before, state.look())) == is_changed


BOX, slot_0 = SimpleNamespace(), 0


def imports_a_module():
    import tests.support.notes as own

    own.last += 1


def imports_from_a_package():
    from ..support import notes as own

    own.last += 1


def computes_an_attribute(at=0):
    setattr(BOX, f"slot_{at}_{len(vars(BOX))}", 1)


def computes_a_global(at=0):
    globals()[f"slot_{at}"] += 1


@pytest.mark.parametrize(
    "write", [imports_a_module, imports_from_a_package, computes_an_attribute, computes_a_global]
)
def test_a_write_is_seen_however_the_code_names_its_place(write):
    write()
    model = nn.Tanh()
    model.source = random.SystemRandom()  # it has no state to watch
    state = SharedState(Reach(model, [write]), [], [], torch.device("cpu"), True)
    before = state.look()
    assert not state.changes(before, state.look())
    write()
    assert len(state.changes(before, state.look())) == 1
