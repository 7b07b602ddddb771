"""`fully_shard`: each argument, by its effect."""

import functools
import gc
import inspect
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import fsdpc
from fsdpc import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from fsdpc.runtime.params import collectives
from tests.api.test_accumulation import accumulate, loss_of
from tests.runtime.test_runtime import patched, wrapping_jobs
from tests.support import models
from tests.support.oracle import Pair, traffic, whole
from tests.support.ranks import DEVICE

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
    assert len(seen.reduces) == 4 and seen.wire(pair.model_state) == 2
    block = pair.model.blocks[0]
    assert (
        isinstance(block, fsdpc.FSDPModule)
        and isinstance(block, (fsdp.FSDPModule))
        and isinstance(block, models.Block)
    )
    assert fully_shard.state(block) is not None and fully_shard.state(block.up) is None
    assert bool(pair.model_state.compiler.capture.regions.compiled) == bool(kernels)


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
    compiled = pair.model_state.compiler.capture.regions.graphs
    pair.model.blocks[1].set_reshard_after_forward(True)
    seen = one_step(pair)
    assert (count(seen, GATHER), count(seen, GATHER, "blocks.0")) == (2, 1)
    assert pair.model_state.compiler.capture.regions.graphs == compiled
    assert "set by hand" in str(fsdpc.explain(pair.model))


def test_reshard_after_forward_overrules_the_planner(ranks):
    ranks(2).run(reshard_settings)


def reshard_to_two():
    pair, sizes = pair_of(reshard_after_forward=2).train(), []
    way = type(pair.model_state.weights[0].comm.transport)
    gather = way.gather
    with patched(way, "gather", lambda self, *args: sizes.append(self.size) or gather(self, *args)):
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
        assert len(names) == len(set(names)) == len(pair.model_state.weights)
    pair.check()
    found = torch.autograd.grad(pair.loss(pair.model, pair.rank), pair.model.head.bias)[0]
    expected = torch.autograd.grad(
        sum(pair.loss(pair.oracle, r) for r in range(4)) / 4, pair.oracle.head.bias
    )
    torch.testing.assert_close(whole(found), expected[0].cpu())


@pytest.mark.sampled(1)
@pytest.mark.parametrize("way", ["by hand", "options"])
def test_hsdp_all_reduces_once_per_step(ranks, way):
    ranks(4).run(hybrid, way)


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
    pair.backward()  # uses up any gathers that the optimizer's step has made early
    pair.zero_grad()
    way, sent = type(pair.model_state.weights[0].comm.transport), []
    gather, reduce = way.gather, way.reduce
    with (
        patched(
            way,
            "gather",
            lambda t, s, wholes: sent.extend(w.nbytes for w in wholes) or gather(t, s, wholes),
        ),
        patched(
            way,
            "reduce",
            lambda t, g, out, *more: sent.append(2 * out.nbytes) or reduce(t, g, out, *more),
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
    copies, copy = [], collectives.Collective.copy
    with patched(
        collectives.Collective,
        "copy",
        lambda c, *args: (copies.append(c.copy_stream), copy(c, *args)),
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


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("size", "way"), [(1, "options"), (2, "by hand"), (2, "options"), (4, "by hand")]
)
def test_offload(ranks, size, way):
    ranks(size).run(offload, way)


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
        (TypeError, "dp_mesh_dims", lambda: fully_shard(model, dp_mesh_dims="dp")),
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
            "FSDP2 has sharded",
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


def drop_while_unsharded():
    model = fsdpc.fully_shard(nn.Linear(4, 4))
    model.unshard()
    memory = weakref.ref(model.weight.untyped_storage())
    del model
    gc.collect()
    assert memory() is None


def test_a_model_that_is_dropped_while_unsharded_is_freed(ranks):
    ranks(2).run(drop_while_unsharded)
