"""Tensor, sequence and expert parallelism on four ranks, against one unsharded process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fsdpc
from fsdpc.runtime import compat
from fsdpc.runtime.model.interceptor import model_state_for
from tests.support import models
from tests.support.oracle import shard
from tests.support.parallel import (
    Experts,
    Mlp,
    Stack,
    assert_same_weights,
    mesh_of,
    split_experts,
    split_llama,
    split_mlps,
    split_sequences,
    stack_loss,
    train_beside_oracle,
)
from tests.support.ranks import DEVICE, Ranks

needs_dims = pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="an older torch")


def by_hand(model, fully_shard=fsdpc.fully_shard, **settings):
    # The stem comes first and has no DTensor, so the model's ranks are known only later.
    for module in (model.stem, *model.blocks, model):
        fully_shard(module, **settings)
    return model


def placements(model):
    return [(p.device_mesh, p.placements, p.to_local().shape) for p in model.parameters()]


def tensor_parallel(split, how, sizes):
    torch.manual_seed(0)
    mesh = mesh_of(**sizes)
    data = mesh[tuple(sizes)[:-1]]

    def prepare(model):
        twin = copy.deepcopy(model)
        split(model, mesh["tp"])
        split(twin, mesh["tp"])
        sharded = by_hand(model, mesh=data) if how == "hand" else shard(model, how, mesh=data)
        assert placements(model) == placements(by_hand(twin, fsdp.fully_shard, mesh=data))
        return sharded

    model = train_beside_oracle(Stack(), prepare, stack_loss, dist.get_rank() // 2, data.size())
    return model_state_for(model).compiler.capture.regions.compiled


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("split", "how", "sizes"),
    [
        (split_mlps, "hand", dict(dp=2, tp=2)),
        (split_sequences, "hand", dict(dp=2, tp=2)),
        (split_mlps, None, dict(replicate=2, shard=1, tp=2)),
    ],
)
def test_an_mlp_under_tensor_parallelism(ranks, split, how, sizes):
    assert max(ranks(4).run(tensor_parallel, split, how, sizes)) <= 4


def llama(kernels, depth=3, **options):
    torch.manual_seed(0)
    mesh, (model, loss) = mesh_of(dp=2, tp=2), models.llama(depth, intermediate_size=24)

    def prepare(model):
        split_llama(model, mesh["tp"])
        return shard(model, kernels, mesh=mesh["dp"], **options)

    train_beside_oracle(model, prepare, loss, dist.get_rank() // 2, 2)
    regions = model_state_for(model).compiler.capture.regions
    return regions.graphs, regions.compiled


@pytest.mark.sampled(0.2)
def test_a_llama_under_tensor_parallelism_compiles_its_layers_once(ranks):
    assert ranks(4).run(llama, "eager", 4, memory_budget="min") == ranks(4).run(
        llama, "inductor", 2
    )


def split_by_transformers(family, kernels):
    import transformers
    from transformers.distributed import expert_parallel, tensor_parallel

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=24, num_attention_heads=2, vocab_size=38)
    sizes |= dict(num_key_value_heads=2, num_hidden_layers=3, head_dim=8, use_cache=False)
    sizes |= dict(num_experts=4, num_experts_per_tok=1, moe_intermediate_size=8, pad_token_id=0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    model, has_experts = transformers.AutoModelForCausalLM.from_config(config), "moe" in family
    mesh = mesh_of(efsdp=2, ep=2, tp=1) if has_experts else mesh_of(dp=2, tp=2)

    def prepare(model):
        if has_experts:
            plan = model._expand_parallel_plan(model.ep_plan)
            expert_parallel.apply_expert_parallelism(model, mesh["ep"], mesh["tp"], plan)
            return shard(model, kernels)
        plan = model._expand_parallel_plan(model.tp_plan)
        tensor_parallel.apply_tensor_parallelism(model, mesh["tp"], plan)
        return shard(model, kernels, mesh=mesh["dp"])

    data = 4 if has_experts else 2
    train_beside_oracle(model, prepare, models.language_loss, dist.get_rank() * data // 4, data)
    sites = model_state_for(model).scheduler.latest.trace.sites
    return [each.regions for each in sites if each.kind == "forward" and ".layers." in each.label]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", ["qwen3", "phi3", "qwen3_moe"])
def test_transformers_own_plans(ranks, family):
    """These hook a replicated norm, pack their projections, and dispatch tokens to experts."""
    pytest.importorskip("transformers.distributed.expert_parallel")
    ranks(4).run(split_by_transformers, family, None)


@pytest.mark.sampled(0.2)
def test_layers_under_transformers_plan_compile_once(ranks):
    pytest.importorskip("transformers.distributed.expert_parallel")
    first, *others = ranks(4).run(split_by_transformers, "llama", "eager")[0]
    assert first and others == [first] * 2, others


def expert_parallel(how, sizes):
    torch.manual_seed(0)
    mesh, world = mesh_of(**sizes), mesh_of(dp=4)

    def own_mesh(param):
        from torch.distributed.fsdp._fully_shard import _fsdp_common as common

        info = common.FSDPMeshInfo(mesh["efsdp"], shard_mesh_dim=0)
        return common.ShardPlacementResult(Shard(1), info) if isinstance(param, DTensor) else None

    def prepare(model):
        split_experts(model, mesh["ep"])
        if how == "placement":
            return by_hand(model, mesh=world, shard_placement_fn=own_mesh)
        if how == "own group":
            for block in model.blocks:
                fsdpc.fully_shard(block.router, mesh=world)
                fsdpc.fully_shard(block, mesh=mesh["efsdp"])
            return fsdpc.fully_shard(model, mesh=world)
        return shard(model, how, **({"mesh": mesh} if "replicate" in sizes else {}))

    model = train_beside_oracle(Stack(Experts), prepare, stack_loss, dist.get_rank(), 4)
    return model.blocks[0].up.to_local().numel() / model.blocks[0].up.numel()


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("how", "sizes", "share"),
    [
        ("eager", dict(efsdp=2, ep=2), 0.25),
        (None, dict(ep=4), 0.25),
        (None, dict(replicate=2, ep=2), 0.5),
        pytest.param("placement", dict(efsdp=2, ep=2), 0.25, marks=needs_dims),
        ("own group", dict(efsdp=2, ep=2), 0.25),
    ],
)
def test_experts(ranks, how, sizes, share):
    assert ranks(4).run(expert_parallel, how, sizes) == [share] * 4


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "job",
    [
        (tensor_parallel, split_sequences, None, dict(dp=2, tp=2)),
        (llama, None),
        (expert_parallel, None, dict(efsdp=2, ep=2)),
    ],
)
def test_both_on_the_simulated_accelerator(ranks, job):
    ranks(4, "sim").run(*job)


class OnWholeMesh(Stack):
    """Every tensor is a DTensor on all of the mesh, as `dp_mesh_dims` has it."""

    def forward(self, x):
        if not isinstance(weight := self.stem.weight, DTensor):
            return super().forward(x)
        everywhere = [Replicate()] * weight.device_mesh.ndim
        output = super().forward(DTensor.from_local(x, weight.device_mesh, everywhere))
        return output.full_tensor()


def named_axes(sizes, dims):
    torch.manual_seed(0)
    mesh = mesh_of(**sizes)
    cuts = {"up.weight": Shard(0), "up.bias": Shard(0), "down.weight": Shard(1)}

    def prepare(model):
        for name, param in list(model.named_parameters()):
            own = cuts.get(name.split(".", 2)[-1], Replicate())
            places = [own if axis == "tp" else Replicate() for axis in sizes]
            owner, leaf = name.rsplit(".", 1)
            split = torch.nn.Parameter(distribute_tensor(param.detach(), mesh, places))
            setattr(model.get_submodule(owner), leaf, split)
        settings = dict(mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(**dims))
        for module in (*model.blocks, model):
            fsdpc.fully_shard(module, **settings)
        return model

    width = sizes.get("tp", 1)
    model = OnWholeMesh(functools.partial(Mlp, 16))
    train_beside_oracle(model, prepare, stack_loss, dist.get_rank() // width, 4 // width)
    return list(model.blocks[0].up.weight.to_local().shape)


@pytest.mark.sampled(0.2)
@needs_dims
def test_dp_mesh_dims(ranks):
    for sizes, dims, rows in (
        (dict(dp=2, tp=2), dict(shard="dp"), 4),
        (dict(dp=2, cp=2), dict(shard=("dp", "cp")), 4),
        (dict(dp=2, tp=2), dict(replicate="dp"), 8),
        (dict(a=2, b=2), dict(shard="b", replicate="a"), 8),
    ):
        assert ranks(4).run(named_axes, sizes, dims) == [[rows, 8]] * 4


def edges():
    mesh = mesh_of(dp=2, tp=2)
    torch.manual_seed(0)
    oracle = Stack().to(DEVICE)
    torch.manual_seed(dist.get_rank())
    split_mlps(model := Stack().to(DEVICE), mesh["tp"])
    assert_same_weights(by_hand(model, mesh=mesh["dp"]), oracle, atol=0)

    stack_loss(model, 0).backward()
    model.blocks[0].unshard()
    assert model.blocks[0].up.weight.device_mesh == mesh["tp"]
    model.zero_grad()
    model.blocks[0].reshard()
    assert all(param.grad is None for param in model.parameters())

    values = torch.arange(96.0, device=DEVICE).view(8, 12)
    packed = distribute_tensor(values, mesh["tp"], [compat.strided_shard(0, 2)])
    uneven = distribute_tensor(values.new_zeros(9, 2), mesh["tp"], [Shard(0)])
    holder = torch.nn.Sequential(torch.nn.ParameterList([packed, uneven]))
    for param in fsdpc.fully_shard(holder, mesh=mesh["dp"]).parameters():
        with torch.no_grad():
            param.copy_(new := -values.flatten()[: param.numel()].view(param.shape))
            assert torch.equal(param.full_tensor(), new)
            assert torch.equal((2 * param).full_tensor(), 2 * new)

    split_experts(model := Stack(Experts).to(DEVICE), mesh_of(ep=4))
    with pytest.raises(ValueError, match="give every rank as many"):
        fsdpc.forward_backward(shard(model, None), stack_loss)([0, 1][: 1 + dist.get_rank() % 2])


def test_first_weights_unshard_writes_and_idle_experts(ranks):
    ranks(4).run(edges)


def misfits():
    mesh = mesh_of(dp=2, tp=2)
    split_mlps(model := Stack().to(DEVICE), mesh["tp"])
    before = list(model.parameters())
    for options in ({}, {"mesh": mesh["tp"]}, {"mesh": mesh}):
        with pytest.raises(ValueError, match=r"blocks.0.up.weight.*Mesh.*tp.*Mesh.*mesh\['dp'\]"):
            shard(model, None, **options)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    fsdpc.fully_shard(model.stem, mesh=mesh["dp"])
    with pytest.raises(ValueError, match="weight is sharded over .*dp.*Give meshes of the same"):
        fsdpc.fully_shard(torch.nn.Sequential(model.stem, model.head), mesh=mesh_of(all=4))


def test_a_mesh_that_does_not_fit_is_refused_before_anything_changes(ranks):
    ranks(4).run(misfits)


def stacked_experts():
    """Runs in a process of its own, as the first of 256 ranks whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=256)
    model = torch.nn.ParameterList(
        torch.empty(shape, device="meta") for shape in ((8, 1536, 2048), (8, 300, 512), (16, 4096))
    )
    weights = model_state_for(fsdpc.fully_shard(torch.nn.Sequential(model))).weights
    return [
        (
            w.param.placements[0].dim,
            w.param.to_local().nbytes * 256,
            w.unsharded_bytes,
            w.param.nbytes,
        )
        for w in weights
    ]


def test_few_experts_on_many_ranks_are_not_padded():
    alone = Ranks(1)
    try:
        [found] = alone.run(stacked_experts)
    finally:
        alone.stop(kill=True)
    assert [dim for dim, *_ in found] == [1, 2, 1]
    assert all(held == sent == own for _, held, sent, own in found)
