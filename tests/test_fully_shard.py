"""`fully_shard`: each argument and method, by its effect."""

import copy
import functools
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import fsdpc
from fsdpc import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from fsdpc.runtime import link, transport
from tests import models
from tests.oracle import Pair, traffic, whole
from tests.ranks import DEVICE
from tests.test_accumulation import accumulate, loss_of
from tests.test_runtime import patched, wrapping_jobs

GATHER, REDUCE = "all-gather", "reduce-scatter"


def by_hand(model, kernels=None, root=True, budget="auto", **settings):
    model.to(DEVICE)
    for module in [*model.blocks, model][: None if root else -1]:
        fully_shard(module, **settings)
    if not kernels:
        return model
    return torch.compile(
        model, backend="fsdpc", options={"kernels": kernels, "memory_budget": budget}
    )


def pair_of(build=models.mlp, **settings):
    return Pair(build, compile=by_hand, **settings)


def one_step(pair, body=None):
    with traffic() as seen:
        pair.train(body, steps=1)
    assert not seen.requests
    return seen


def count(seen, kind, layer="blocks.1"):
    return seen.order.count((kind, layer))


@functools.cache
def hybrid_mesh():
    return init_device_mesh(
        DEVICE, (2, dist.get_world_size() // 2), mesh_dim_names=("replicate", "shard")
    )


def test_the_api_is_torchs():
    ours, theirs = (inspect.signature(f).parameters for f in (fully_shard, fsdp.fully_shard))
    assert list(ours)[: len(theirs)] == list(theirs)
    for name, method in vars(fsdp.FSDPModule).items():
        if not name.startswith("_"):
            mine = inspect.signature(vars(fsdpc.FSDPModule)[name]).parameters
            assert list(mine) == list(inspect.signature(method).parameters), name


def train(kernels, root):
    pair = pair_of(kernels=kernels, root=root).train()
    seen = one_step(pair)
    assert len(seen.reduces) == 4 and seen.wire(pair.engine) == 2
    block = pair.model.blocks[0]
    assert (
        isinstance(block, fsdpc.FSDPModule)
        and isinstance(block, (fsdp.FSDPModule))
        and isinstance(block, models.Block)
    )
    assert fully_shard.state(block) is not None and fully_shard.state(block.up) is None
    assert bool(pair.engine.compiler.capture.regions.compiled) == bool(kernels)


@pytest.mark.parametrize(("kernels", "root"), [(None, True), ("eager", True), ("eager", False)])
def test_with_and_without_compile(ranks, kernels, root):
    ranks(2).run(train, kernels, root)


def tie_across_groups():
    def compile(model):
        model.to(DEVICE)
        fully_shard(model.model.embed_tokens)
        fully_shard(list(model.model.layers[:2]))
        return fully_shard(model)

    pair = Pair(models.llama, compile=compile).train()
    assert pair.model.lm_head.weight is pair.model.model.embed_tokens.weight
    both = [names for names in one_step(pair).reduces if any("layers.0" in name for name in names)]
    assert len(both) == 1 and any("layers.1" in name for name in both[0])


def test_a_list_is_one_group_and_ties_may_cross_groups(ranks):
    ranks(2).run(tie_across_groups)


def reshard_settings():
    for reshard, gathers in ((True, 2), (False, 1)):
        pair = pair_of(
            reshard_after_forward=reshard, kernels="eager", budget="auto" if reshard else "min"
        )
        with traffic() as first:
            pair.train(steps=1)
        assert count(first, GATHER) == count(one_step(pair.train()), GATHER) == gathers
    compiled = pair.engine.compiler.capture.regions.graphs
    pair.model.blocks[1].set_reshard_after_forward(True)
    seen = one_step(pair)
    assert (count(seen, GATHER), count(seen, GATHER, "blocks.0")) == (2, 1)
    assert pair.engine.compiler.capture.regions.graphs == compiled
    assert "set by hand" in str(fsdpc.explain(pair.model))


def test_reshard_after_forward_overrules_the_planner(ranks):
    ranks(2).run(reshard_settings)


def reshard_to_two():
    pair, sizes = pair_of(reshard_after_forward=2).train(), []
    way = type(pair.engine.groups[0].link.transport)
    gather = way.gather
    with patched(way, "gather", lambda self, *args: (sizes.append(self.size), gather(self, *args))):
        pair.train(steps=1)
    assert sizes.count(4) == sizes.count(2) == 4
    pair.train(lambda m, seed: (pair.loss(m, seed) + pair.loss(m, seed + 10)).backward(), atol=1e-4)
    step = fsdpc.forward_backward(pair.model, loss_of)
    for _ in range(3):
        accumulate(pair, step, (3, 2, 0, 3))
    pair.check(atol=1e-4)
    with pytest.raises(ValueError, match="is 3.*divides the shard size 4: 1, 2, 4"):
        fully_shard(models.Net(), reshard_after_forward=3)


def test_an_integer_reshard_gathers_among_fewer_ranks(ranks):
    ranks(4).run(reshard_to_two)


def hybrid(way):
    mesh = hybrid_mesh()
    pair = (
        pair_of(mesh=mesh)
        if way == "by hand"
        else Pair(models.mlp, kernels=None, mesh=mesh, memory_budget="min")
    )
    assert pair.model.head.weight.placements == (Replicate(), Shard(0))
    streams = set()
    with wrapping_jobs(lambda c, job: streams.add((c.kind, c.stream)) or job):
        seen = one_step(pair.train())
    assert (
        sorted(seen.all_reduces) == sorted(seen.reduces) and ("all-reduce", "all-reduce") in streams
    )
    step = fsdpc.forward_backward(pair.model, loss_of)
    for _ in range(3):
        with traffic() as seen:
            accumulate(pair, step, (3, 1, 2, 0))
        names = [name for bucket in seen.all_reduces for name in bucket]
        assert len(names) == len(set(names)) == len(pair.engine.weights)
    pair.check()
    found = torch.autograd.grad(pair.loss(pair.model, pair.rank), pair.model.head.bias)[0]
    expected = torch.autograd.grad(
        sum(pair.loss(pair.oracle, r) for r in range(4)) / 4, pair.oracle.head.bias
    )
    torch.testing.assert_close(whole(found), expected[0].cpu())


@pytest.mark.parametrize("way", ["by hand", "options"])
def test_hsdp_all_reduces_once_per_step(ranks, way):
    ranks(4).run(hybrid, way)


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
    assert pair.model.head.weight.grad is None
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
    pair, flying = pair_of(), []

    def switch(model, last):
        flying.append(pair.engine.coordinator.gradients.flying is not None)
        model.set_is_last_backward(last)

    three_microbatches(pair, switch)
    assert flying[-3:] == [False, True, True]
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

    pair.train(use_directly, atol=1e-4)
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
    flying, most, finish = set(), [], link.Reduce.finish
    with (
        traffic() as seen,
        wrapping_jobs(lambda c, job: (c.kind == REDUCE and flying.add(c), job)[1]),
        patched(link.Reduce, "finish", lambda c, **k: (flying.remove(c), finish(c, **k))),
    ):
        for index, block in enumerate(blocks):
            block.register_forward_hook(lambda m, a, out, i=index: seen.order.append(("ran", i)))
            block.up.register_forward_hook(
                lambda m, a, out: out.register_hook(lambda _: most.append(len(flying))) and None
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


def other_dimension(**settings):
    pair = pair_of(
        shard_placement_fn=lambda param: Shard(-1) if param.dim() == 2 else None, **settings
    ).train()
    weight = pair.model.blocks[0].down.weight
    assert weight.placements == (Shard(1),) and len(weight.to_local()) == 12
    with pytest.raises(ValueError, match=r"bias of shape \[2\] got Shard\(dim=1\)"):
        fully_shard(nn.Linear(2, 2), shard_placement_fn=lambda param: Shard(1))


def test_shard_placement_fn(ranks):
    ranks(3).run(other_dimension)
    ranks(4).run(other_dimension, reshard_after_forward=2)


def ignore():
    model = models.Net().to(DEVICE)
    bias = model.blocks[0].up.bias
    fully_shard(model.blocks[0], ignored_params={bias})
    fully_shard(model)
    for _ in range(3):
        models.square_loss(model, dist.get_rank()).backward()
    assert model.blocks[0].up.bias is bias and type(bias) is nn.Parameter
    return bias.grad.tolist()


def test_ignored_params_are_neither_sharded_nor_reduced(ranks):
    first, second = ranks(2).run(ignore)
    assert first != second


def precision(param_dtype, reduce_dtype):
    """Returns the bytes that one step hands to the transport."""
    pair = pair_of(mp_policy=MixedPrecisionPolicy(param_dtype, reduce_dtype))
    pair.train(atol=3e-2)
    way, sent = type(pair.engine.groups[0].link.transport), []
    gather, reduce = way.gather, way.reduce
    with (
        patched(
            way,
            "gather",
            lambda t, s, wholes, turn: (
                sent.extend(w.nbytes for w in wholes),
                gather(t, s, wholes, turn),
            ),
        ),
        patched(
            way,
            "reduce",
            lambda t, g, out, *more: (sent.append(2 * out.nbytes), reduce(t, g, out, *more)),
        ),
    ):
        pair.backward()
    assert pair.model.head.weight.grad.dtype == torch.float32
    assert fsdpc.explain(pair.model).wire_bytes == sum(sent)
    return sum(sent)


def test_bf16_halves_the_wire(ranks):
    full, mixed, half = (
        ranks(2).run(precision, *dtypes)[0]
        for dtypes in ((None, None), (torch.bfloat16, torch.float32), (torch.bfloat16, None))
    )
    assert (mixed, half) == (full * 3 / 4, full / 2)


def policy_per_group():
    model, seen = models.Net().to(DEVICE), {}
    fully_shard(
        model.blocks[0], mp_policy=MixedPrecisionPolicy(torch.float16, output_dtype=torch.float32)
    )
    fully_shard(
        model.blocks[1], mp_policy=MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
    )
    fully_shard(model)
    for index in (0, 1):
        model.blocks[index].up.register_forward_pre_hook(
            lambda m, a, i=index: seen.update({i: (a[0].dtype, m.weight.dtype)})
        )
    with pytest.raises(RuntimeError, match="dtype"):
        model(models.rows(0))
    assert seen == {0: (torch.float16,) * 2, 1: (torch.float32, torch.bfloat16)}


def test_each_group_has_its_policy(ranks):
    ranks(2).run(policy_per_group)


def offload(way, **settings):
    settings["offload_policy"] = CPUOffloadPolicy()
    if dist.get_world_size() == 4:
        settings["mesh"] = hybrid_mesh()
    pair = pair_of(**settings) if way == "by hand" else Pair(models.mlp, **settings)
    copies, copy = [], link.Collective.copy
    with patched(
        link.Collective, "copy", lambda c, *args: (copies.append(c.copy_stream), copy(c, *args))
    ):
        seen = one_step(pair.train())
        latest = sorted(copies[-len(seen.gathers) - len(seen.reduces) :])
        assert latest == ["copy-in"] * len(seen.gathers) + ["copy-out"] * len(seen.reduces)
    step = fsdpc.forward_backward(pair.model, loss_of)
    for _ in range(3):
        accumulate(pair, step, (3, 2, 1, 1)[: pair.size])
    pair.backward()
    weight = pair.model.head.weight
    parts = [weight, weight.grad, pair.optimizer.state[weight]["momentum_buffer"]]
    assert all(part.to_local().is_cpu for part in parts)
    assert weight.to_local().is_pinned() == (DEVICE == "cuda")
    pair.step()
    pair.check()


@pytest.mark.parametrize(
    ("size", "way"), [(1, "options"), (2, "by hand"), (2, "options"), (4, "by hand")]
)
def test_offload(ranks, size, way):
    ranks(size).run(offload, way)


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
    state = fully_shard.state(block)
    assert state.reduce_link.transport.group is not state.gather_link.transport.group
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


def refuse():
    model = models.Net().to(DEVICE)
    cube = init_device_mesh(DEVICE, (1, 1, 2))
    for error, message, call in [
        (ValueError, "ModuleList, a container", lambda: fully_shard(model.blocks)),
        (ValueError, "ModuleDict, a container", lambda: fully_shard(nn.ModuleDict())),
        (ValueError, "1 dimension for FSDP, or of 2", lambda: fully_shard(model, mesh=cube)),
        (
            ValueError,
            "have no names",
            lambda: fully_shard(model, mesh=init_device_mesh(DEVICE, (1, 2))),
        ),
        (ValueError, "is 'yes'", lambda: fully_shard(model, reshard_after_forward="yes")),
        (TypeError, "ignored_params", lambda: fully_shard(model, ignored_params=["head"])),
        (NotImplementedError, "dp_mesh_dims", lambda: fully_shard(model, dp_mesh_dims="dp")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert type(model.head.weight) is nn.Parameter
    fully_shard(model)
    for error, message, call in [
        (ValueError, "already sharded. Call fully_shard once", lambda: fully_shard(model)),
        (ValueError, "bottom-up", lambda: fully_shard(model.head)),
        (
            ValueError,
            "already a DTensor",
            lambda: fully_shard(
                fsdp.fully_shard(
                    nn.Sequential(nn.Linear(2, 2)), mesh=init_device_mesh(DEVICE, (2,))
                )[0]
            ),
        ),
        (
            ValueError,
            r"options\['layers'\] would have no effect",
            lambda: torch.compile(model, backend="fsdpc", options={"layers": "Block"}),
        ),
        (ValueError, "factor is 0", lambda: model.set_gradient_divide_factor(0)),
        (NotImplementedError, "outside the budget", model.set_symm_mem_for_comm),
        (
            NotImplementedError,
            "outside the budget",
            lambda: model.set_allocate_memory_from_process_group_for_comm(True),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_bad_calls(ranks):
    ranks(2).run(refuse)
