"""Checkpoints, exports and optimizers under tensor and expert parallelism."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fsdpc
from fsdpc.pretrained import shards
from fsdpc.runtime import compat
from fsdpc.streaming import stream
from tests.parity.test_optimizers import OPTIMIZERS, ROUNDED
from tests.support.oracle import shard
from tests.support.parallel import (
    Experts,
    Mlp,
    Stack,
    assert_same_weights,
    mesh_of,
    split_experts,
    split_mlps,
)
from tests.support.ranks import DEVICE


class Job:
    """Every layout splits the same twelve sequences, so one process is the oracle of all."""

    def __init__(self, block, layout, seed=0):
        torch.manual_seed(seed)
        model, self.share = Stack(block, 2).to(DEVICE), (dist.get_rank(), dist.get_world_size())
        if layout == "alone":
            self.share = (0, 1)
        elif layout == "plain":
            shard(model, None)
        elif block is Mlp:
            mesh, self.share = mesh_of(dp=2, tp=2), (dist.get_rank() // 2, 2)
            split_mlps(model, mesh["tp"])
            for module in (*model.blocks, model):
                (fsdp if layout == "fsdp2" else fsdpc).fully_shard(module, mesh=mesh["dp"])
        else:
            mesh, world = mesh_of(efsdp=2, ep=2), mesh_of(dp=4)
            split_experts(model, mesh["ep"])
            for each in model.blocks if layout == "fsdp2" else ():
                fsdp.fully_shard(each.router, mesh=world)
                fsdp.fully_shard(each, mesh=mesh["efsdp"])
                each.set_gradient_divide_factor(4)
                each.set_force_sum_reduction_for_comms(True)
            fsdp.fully_shard(model, mesh=world) if layout == "fsdp2" else shard(model, None)
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)

    def train(self, steps):
        for step in steps:
            batch = torch.randn(12, 4, 8, generator=torch.Generator().manual_seed(step))
            batch = batch.chunk(self.share[1])[self.share[0]].to(DEVICE)
            self.model(batch).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self


def state_of(model, optimizer):
    both = get_state_dict(model, optimizer)
    return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))


def load(model, optimizer, folder):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, **state)


def leg(folder, layout, index):
    """Resumes from the leg before, takes two steps and saves."""
    for block in (Mlp, Experts):
        job = Job(block, layout, seed=index)
        if index:
            load(job.model, job.optimizer, folder / f"{block.__name__}{index - 1}")
        job.train([2 * index, 2 * index + 1])
        assert_same_weights(job.model, Job(block, "alone").train(range(2 * index + 2)).model)
        state = state_of(job.model, job.optimizer)
        dcp.save(state, checkpoint_id=folder / f"{block.__name__}{index}")
    return job.model.blocks[0].up.placements


@pytest.mark.sampled(0.5)
def test_checkpoints_go_between_fsdp2_and_fsdpc_and_between_layouts(ranks, tmp_path):
    legs = [(4, "fsdpc"), (4, "fsdp2"), (3, "plain"), (4, "fsdp2")]
    found = [ranks(size).run(leg, tmp_path, how, i)[0] for i, (size, how) in enumerate(legs)]
    assert found[2] == (Shard(2),)  # three ranks would pad four experts


class Cuts(nn.Module):
    """A weight for each way of being cut. Its gradients come from a generator."""

    def __init__(self, uneven=True):
        super().__init__()
        shapes = dict(rows=(12, 40), columns=(7, 64), packed=(16, 30), replicated=(5, 50))
        shapes |= dict(plain=(9, 30), stacked=(6, 8, 10), moved=(3, 8, 12), bias=(6,), scale=())
        for name, shape in (shapes | (dict(odd=(7, 5), lean=(3, 5)) if uneven else {})).items():
            setattr(self, name, nn.Parameter(torch.randn(shape)))
        self.register_buffer("counts", torch.randn(3))


def split(model, mesh):
    places = dict(rows=Shard(0), columns=Shard(1), packed=compat.strided_shard(0, 2))
    places |= dict(replicated=Replicate(), stacked=Shard(0), bias=Shard(0))
    for name, place in (places | dict(odd=Shard(0), lean=Shard(1))).items():
        if hasattr(model, name):
            part = distribute_tensor(
                getattr(model, name).detach(), mesh, [place], src_data_rank=None
            )
            setattr(model, name, nn.Parameter(part))
    return model


def cut(model, sizes=None, between=lambda model: None, **settings):
    mesh = mesh_of(**(sizes := sizes or dict(dp=2, tp=2)))
    between(split(model, mesh["tp"]))
    return fsdpc.fully_shard(model, mesh=mesh[tuple(sizes)[:-1]], **settings)


def fresh(seed=0, uneven=True):
    torch.manual_seed(seed)
    return Cuts(uneven).to(DEVICE)


def files(folder):
    oracle = fresh()
    expected = {name: each.cpu() for name, each in oracle.state_dict().items()}
    save_file(expected, source := folder / f"{dist.get_rank()}.safetensors")
    with torch.device("meta"):
        empty = Cuts()
    for model in (cut(empty), cut(fresh(1), dict(replicate=2, shard=1, tp=2))):
        with mock.patch.object(shards, "SLAB_BYTES", 400):
            fsdpc.load_pretrained(model, source)
            assert_same_weights(model, oracle, atol=0)
            fsdpc.save_pretrained(model, folder / "saved")
        torch.testing.assert_close(
            load_file(folder / "saved/model.safetensors"), expected, atol=0, rtol=0
        )
        with mock.patch.object(stream, "BUCKET_BYTES", 2000):
            weights = fsdpc.stream_weights(model)
            if dist.get_rank() == 1:  # its parts must still reach the others
                weights.close()
            else:
                torch.testing.assert_close(dict(weights), oracle.state_dict(), atol=0, rtol=0)

    # Copies of a packed weight must place its rows as the weight does.
    model, copies = cut(fresh()), {}
    copies["packed"] = model.state_dict()["packed"].to("cpu", copy=True)
    copies["sum"] = torch.optim.Adagrad([model.packed]).state_dict()["state"][0]["sum"]
    copies["sum"] += model.packed.detach()
    dcp.save(copies, checkpoint_id=folder / "copies")
    loaded = {name: torch.empty(16, 30) for name in copies}
    dcp.load(loaded, checkpoint_id=folder / "copies")
    torch.testing.assert_close(loaded, dict.fromkeys(copies, expected["packed"]), atol=0, rtol=0)

    job, oracle = Job(Experts, "fsdpc"), Job(Experts, "alone").model
    fsdpc.save_pretrained(job.model, folder / "experts")
    fsdpc.load_pretrained(model := Job(Experts, "fsdpc", seed=1).model, folder / "experts")
    found = dict(fsdpc.stream_weights(model, torch.bfloat16))
    torch.testing.assert_close(found, oracle.bfloat16().state_dict(), atol=0, rtol=0)


def test_loading_saving_and_streaming_whole_weights(ranks, tmp_path):
    ranks(4).run(files, tmp_path)


def step(model, optimizer, seeds, closure=None):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator).to(DEVICE)
            if isinstance(param, DTensor):
                grad = distribute_tensor(
                    grad, param.device_mesh, param.placements, src_data_rank=None
                )
            param.grad = grad
        optimizer.step(closure)
    return model


def flat(model):
    with torch.no_grad():
        wholes = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
        return torch.cat([each.flatten() for each in wholes])


def assert_close_steps(name, model, oracle, start):
    error = (flat(model) - flat(oracle)).norm() / (flat(oracle) - flat(start)).norm()
    assert error < (0.04 if name in ROUNDED else 1e-4), (name, error)


ALL = {name: OPTIMIZERS[name] for name in ("adafactor", "transformers", "muon", *ROUNDED)} | {
    "fused": functools.partial(torch.optim.AdamW, lr=0.1, fused=True),
    "foreach": functools.partial(torch.optim.RMSprop, momentum=0.5, foreach=True),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=0.1, foreach=True),
}


def optimize(folder):
    for name, build in ALL.items():
        start = fresh(uneven=name not in ROUNDED)
        oracle, model, early = copy.deepcopy(start), copy.deepcopy(start), []
        step(oracle, build(oracle.parameters()), range(4))

        # Before sharding. Adagrad makes its state at once.
        cut(model, between=lambda m, build=build, early=early: early.append(build(m.parameters())))
        step(model, optimizer := early[0], range(2))
        dcp.save(state_of(model, optimizer), checkpoint_id=folder / name)
        step(model, optimizer, [2])
        assert_close_steps(name, step(model, optimizer, [3], lambda: None), oracle, start)

        other = fresh(1, name not in ROUNDED)
        if name in ROUNDED:  # its scales need the same parts, cut along the same dimension
            sizes = dict(replicate=2, shard=1, tp=2)
            cut(other, sizes, shard_placement_fn=lambda p: Shard(1) if p.dim() == 3 else None)
        else:
            shard(other, None)
        load(other, optimizer := build(other.parameters()), folder / name)
        assert_close_steps(name, step(other, optimizer, [2, 3]), oracle, start)

    model = cut(fresh())
    with pytest.raises(RuntimeError, match=r"odd, of shape \[7, 5\], into unequal parts"):
        step(model, ALL["8 bits"](model.parameters()), [0])


@pytest.mark.sampled(0.2)
def test_optimizers_match_one_process_and_resume(ranks, tmp_path):
    ranks(4).run(optimize, tmp_path, timeout=540)  # over two minutes alone on torch 2.14
