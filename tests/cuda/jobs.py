"""Jobs as users write them, and what must hold for their steps."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

import fsdpc
from tests.support.cuda.steps import counting

STEPS = 10
FIRST_STEADY = 3  # the steps before it compile, and are profiled
FINAL_PLAN = 6  # this step may need blocks of other sizes than the allocator has cached


def load(folder, **arguments):
    return AutoModelForCausalLM.from_pretrained(folder, **arguments).train()


def shard(model, **options):
    gc.collect()  # an earlier job of this test would count as memory in use
    return torch.compile(model, backend="fsdpc", options=options)


def batch(length=1024, rows=4, padded=False):
    ids = torch.full((rows, length), 2)
    mask = torch.ones_like(ids)
    mask[0, -5:] = not padded
    return dict(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))


def train(model, backward=None, steps=STEPS):
    """`backward(step)` makes one step's gradients."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    backward = backward or (lambda _: model(**batch()).loss.backward())
    with counting() as found:
        for step in range(steps):
            backward(step)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return found


def assert_no_stalls(steps, allowed=()):
    """No host wait of fsdpc's but the `allowed` ones, and nothing compiles."""
    assert steps
    for step in steps:
        assert [place for place in step.our_waits() if not place.startswith(allowed)] == []
        assert step.compiles == 0


def assert_steady(steps, model, budget=None, allowed=()):
    assert_no_stalls(steps[FIRST_STEADY:], allowed)
    assert not any(step.mallocs for step in steps[FINAL_PLAN + 1 :])
    assert fsdpc.explain(model).peak_bytes == pytest.approx(steps[-1].peak, rel=0.05)
    assert max(step.peak for step in steps) <= (budget or torch.cuda.mem_get_info()[1])
