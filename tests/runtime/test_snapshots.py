"""The quick checks of a jammed step miss no change that a full snapshot would show."""

import random

import numpy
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
