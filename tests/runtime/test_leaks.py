"""A model that is dropped takes all of its state with it."""

import gc
import weakref

import pytest

from tests.support import models
from tests.support.oracle import Pair


def build_and_drop():
    def train():
        pair = Pair(models.llama).train()
        compiler = pair.model_state.compiler
        return weakref.ref(pair.model_state), weakref.ref(compiler.capture.regions)

    counts = []
    for _ in range(4):
        references = train()
        gc.collect()
        gc.collect()
        assert [each() for each in references] == [None, None]
        counts.append(len(gc.get_objects()))
    assert counts[-1] - counts[-2] < 2000, counts


@pytest.mark.sampled(0.5)
def test_a_dropped_model_leaves_nothing(ranks):
    ranks(2).run(build_and_drop)
