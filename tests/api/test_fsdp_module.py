"""`FSDPModule`: each method, by its effect."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import fsdpc
from fsdpc import fully_shard
from fsdpc.runtime.comm import transport
from fsdpc.runtime.params import collectives
from tests.api.test_fully_shard import GATHER, REDUCE, count, hybrid_mesh, one_step, pair_of
from tests.runtime.test_runtime import patched, wrapping_jobs
from tests.support import models
from tests.support.oracle import Pair, traffic, whole
from tests.support.ranks import DEVICE


def three_microbatches(pair, switch, late=False):
    """`switch(model, is_last)` runs before each forward, or before each backward if `late`."""

    def body(model, seed):
        for index in range(3):
            loss = pair.loss(model, seed + 10 * index) if late else None
            if model is pair.model:
                switch(model, index == 2)
            ((loss if late else pair.loss(model, seed + 10 * index)) / 3).backward()

    return one_step(pair.train(body), body)


def defer_all_reduce():
    pair, outputs = pair_of(mesh=hybrid_mesh()), []
    pair.model.blocks[1].set_all_reduce_hook(lambda output: outputs.append(output.clone()))
    seen = three_microbatches(pair, lambda model, last: model.set_requires_all_reduce(last))
    assert (count(seen, REDUCE), count(seen, "all-reduce"), len(outputs)) == (3, 1, 4)
    with pytest.raises(ValueError, match="Under HSDP"):
        pair.model.set_all_reduce_hook(print, stream=object())


def test_set_requires_all_reduce(ranks):
    ranks(4).run(defer_all_reduce)


def defer_sync(late):
    pair = pair_of()
    seen = three_microbatches(
        pair, lambda model, last: model.set_requires_gradient_sync(last), late
    )
    assert len(seen.reduces) == 4
    seen = three_microbatches(
        pair, lambda m, last: m.blocks[1].set_requires_gradient_sync(last), late
    )
    assert (count(seen, REDUCE), count(seen, REDUCE, "blocks.0")) == (1, 3)
    pair.model.set_requires_gradient_sync(False)
    pair.loss(pair.model, 0).backward()
    pair_of().model.reset_iter_state()  # another model's
    with pytest.raises(RuntimeError, match="not reduced yet"):
        pair.optimizer.step()
    pair.model.reset_iter_state()
    pair.model.set_requires_gradient_sync(True)
    pair.train()


@pytest.mark.parametrize("late", [False, True])
def test_set_requires_gradient_sync(ranks, late):
    ranks(2).run(defer_sync, late)


def stay_whole():
    pair = pair_of(reshard_after_forward=False)
    seen = three_microbatches(pair, lambda model, last: model.set_reshard_after_backward(last))
    assert count(seen, GATHER) == 1
    pair.model.set_reshard_after_backward(False)
    assert count(one_step(pair.train()), GATHER) == 1  # an update makes the whole weights stale


def test_set_reshard_after_backward(ranks):
    ranks(2).run(stay_whole)


def not_last():
    pair, in_flight = pair_of(), []

    def switch(model, last):
        in_flight.append(pair.model_state.coordinator.gradients.in_flight is not None)
        model.set_is_last_backward(last)

    three_microbatches(pair, switch)
    assert in_flight[-3:] == [False, True, True]
    pair.model.set_is_last_backward(False)
    pair.loss(pair.model, 0).backward()
    pair.optimizer.zero_grad()  # drops the reduction in flight too
    pair.model.set_is_last_backward(True)
    pair.train()


def test_set_is_last_backward(ranks):
    ranks(2).run(not_last)


def unshard(async_op):
    pair = pair_of().train()
    block = pair.model.blocks[1]
    for _ in range(2):
        handle = block.unshard(async_op)
        assert (
            isinstance(handle, fsdpc.UnshardHandle)
            == isinstance(block.up.weight, DTensor)
            == async_op
        )
        if async_op:
            handle.wait()
        torch.testing.assert_close(block.up.weight, pair.oracle.blocks[1].up.weight)
        assert isinstance(pair.model.head.weight, DTensor)
        seen = one_step(pair)
        assert (count(seen, GATHER), count(seen, GATHER, "blocks.0")) == (0, 1)

    def use_directly(model, seed):
        out = model(models.rows(seed))
        if model is pair.model:
            block.unshard()
        (out.sum() * model.blocks[1].up.bias.square().sum() / 50).backward()

    pair.train(use_directly, planned=False, atol=1e-4)
    block.unshard()
    assert isinstance(pair.model.state_dict()["blocks.1.up.weight"], DTensor)
    block.unshard()
    block.reshard()
    assert isinstance(block.up.weight, DTensor) and count(one_step(pair), GATHER) == 1


@pytest.mark.parametrize("async_op", [False, True])
def test_unshard_and_reshard(ranks, async_op):
    ranks(2).run(unshard, async_op)


def prefetch_by_hand():
    pair = pair_of(lambda: (models.Net(depth=6), models.square_loss), reshard_after_forward=True)
    blocks = pair.model.blocks
    blocks[1].set_modules_to_forward_prefetch([blocks[5]])
    blocks[4].set_modules_to_backward_prefetch([blocks[0]])
    pair.model.set_reduce_scatter_max_input_buffers(1)
    pair.train(atol=1e-3)
    in_flight, most, finish = set(), [], collectives.Reduce.finish
    with (
        traffic() as seen,
        wrapping_jobs(lambda c, job: (c.kind == REDUCE and in_flight.add(c), job)[1]),
        patched(collectives.Reduce, "finish", lambda c, **k: (in_flight.remove(c), finish(c, **k))),
    ):
        for index, block in enumerate(blocks):
            block.register_forward_hook(lambda m, a, out, i=index: seen.order.append(("ran", i)))
            block.up.register_forward_hook(
                lambda m, a, out: out.register_hook(lambda _: most.append(len(in_flight))) and None
            )
        pair.backward()
    at = seen.order.index
    assert at(("ran", 0)) < at((GATHER, "blocks.5")) < at(("ran", 1))
    again = at((GATHER, "blocks.0"), at(("ran", 5)))
    assert at((REDUCE, "blocks.5")) < again < at((REDUCE, "blocks.4"))
    assert max(most) == 1
    with pytest.raises(ValueError, match="This Linear has no group"):
        blocks[0].set_modules_to_forward_prefetch([pair.model.head])


def test_prefetch_lists_and_the_limit_on_reductions(ranks):
    ranks(2).run(prefetch_by_hand)


class Comm:
    def __init__(self, collective):
        self.collective, self.allocated = collective, 0

    def allocate(self, size, *, dtype, device):
        self.allocated += 1
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, async_op=False, **op):
        return self.collective(output_tensor, input_tensor, group=group, async_op=async_op, **op)


def customise():
    pair = pair_of()
    block, events = pair.model.blocks[1], []
    gather, reduce = Comm(transport._all_gather), Comm(transport._reduce_scatter)
    block.set_custom_all_gather(gather)
    block.set_custom_reduce_scatter(reduce)
    pair.model.set_separate_reduce_scatter_group()
    pair.model.set_force_sum_reduction_for_comms(True)
    [state] = fully_shard.state(block).meshes
    assert state.reduce_comm.transport.group is not state.gather_comm.transport.group
    pair.train()
    assert gather.allocated >= 3 and reduce.allocated == 3
    pair.model.set_post_optim_event(type("Event", (), {"wait": lambda _: events.append(1)})())
    pair.train()
    assert events == [1]
    block.set_gradient_divide_factor(8)
    pair.model.blocks[0].set_reduce_scatter_divide_factor(1)
    pair.model.blocks[2].set_all_reduce_hook(
        lambda output: output.mul_(3), stream=torch.cuda.Stream() if DEVICE == "cuda" else None
    )
    pair.backward()
    for index, factor in enumerate((2, 1 / 4, 3)):
        found, expected = (
            model.blocks[index].up.weight.grad for model in (pair.model, pair.oracle)
        )
        torch.testing.assert_close(whole(found), factor * expected.cpu())
    block.set_unshard_in_backward(False)
    with pytest.raises(RuntimeError, match=r"needs blocks.1.*set_unshard_in_backward\(False\)"):
        pair.backward()


def test_custom_collectives_hooks_and_factors(ranks):
    ranks(2).run(customise)


class Spare(models.Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(12, 2)

    def features(self, x):
        return self.spare(self.blocks[0](x))


def other_methods():
    pair = pair_of(lambda: (Spare(), models.square_loss))
    fsdpc.register_fsdp_forward_method(pair.model, "features")

    def body(model, seed):
        model.features(models.rows(seed)).square().mean().backward()

    assert len(one_step(pair.train(body), body).gathers) == 2
    pair.model.set_reduce_scatter_unused_params(True)
    pair.backward()
    assert not whole(pair.model.spare.weight.grad).any()


def test_forward_methods_and_unused_parameters(ranks):
    ranks(2).run(other_methods)


def slice_and_convert():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(12, 12) for _ in range(3))).to(DEVICE)
    oracle = copy.deepcopy(model).double()
    for module in (*model, model):
        fully_shard(module)
    model(models.rows(0)).sum().backward()
    model.to(torch.float64)
    x = models.rows(0).double()
    assert type(model[:2]) is nn.Sequential and model[0].weight.grad.dtype == torch.float64
    torch.testing.assert_close(model[:2](x), oracle[:2](x))
    torch.testing.assert_close(model(x), oracle(x))


def test_slicing_and_to(ranks):
    ranks(2).run(slice_and_convert)


def from_meta(compile):
    oracle, loss = models.llama()
    state = [oracle.state_dict()]
    dist.broadcast_object_list(state)
    oracle.load_state_dict(state[0])
    with torch.device("meta"):
        model, _ = models.llama()
    if compile:
        wrapped = torch.compile(
            model, backend="fsdpc", disable=True, options={"mesh": init_device_mesh(DEVICE, (2,))}
        )
    else:
        wrapped = fully_shard(model, mesh=init_device_mesh(DEVICE, (2,)))
    with pytest.raises(RuntimeError, match="is on meta.*to_empty"):
        loss(wrapped, 0)
    wrapped.to_empty(device=DEVICE)
    with pytest.raises(RuntimeError, match="embed_tokens.weight.* got no value"):
        loss(wrapped, 0)
    model.load_state_dict(state[0])
    with pytest.raises(RuntimeError, match="rotary_emb.inv_freq.* got no value"):
        loss(wrapped, 0)
    for name, buffer in model.named_buffers():
        buffer.data.copy_(oracle.get_buffer(name))
    torch.testing.assert_close(loss(wrapped, 0), loss(oracle.to(DEVICE), 0))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("compile", [False, True])
def test_a_buffer_left_empty_is_named(ranks, compile):
    ranks(2).run(from_meta, compile)


def copy_as_ema(way):
    pair = (pair_of() if way == "by hand" else Pair(models.mlp)).train()
    ema, expected = (
        copy.deepcopy(model).requires_grad_(False) for model in (pair.model, pair.oracle)
    )
    assert type(ema) is type(pair.model) and type(ema.blocks[0]) is type(pair.model.blocks[0])
    for _ in range(3):
        pair.train(steps=1)
        with torch.no_grad():
            for average, model in ((ema, pair.model), (expected, pair.oracle)):
                for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                    slow.lerp_(fast, 0.1)
        torch.testing.assert_close(ema(models.rows(pair.rank)), expected(models.rows(pair.rank)))
    assert len(ema.head.weight.to_local()) < 5


@pytest.mark.parametrize("way", ["by hand", "one line"])
def test_a_deep_copy_is_independent_and_sharded(ranks, way):
    ranks(2).run(copy_as_ema, way)


def replace_while_unsharded():
    block = pair_of().train().model.blocks[0]
    block.unshard()
    block.up.weight = new = nn.Parameter(torch.zeros(17, 12, device=DEVICE))
    block.reshard()
    assert block.up.weight is new
    with pytest.raises(RuntimeError, match="blocks.0.up.weight"):
        block(models.rows(0))


def test_a_parameter_that_is_replaced_while_unsharded_is_not_lost(ranks):
    ranks(2).run(replace_while_unsharded)
