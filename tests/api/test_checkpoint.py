"""torch.distributed.checkpoint, between fsdpc and FSDP2 and between world sizes."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.support.models import Net, mlp, rows
from tests.support.oracle import Pair, shard
from tests.support.ranks import DEVICE


class Job:
    """Every world size splits the same six rows, so that their mean losses are comparable."""

    def __init__(self, library, seed=0, early=False, meta=False):
        torch.manual_seed(seed)
        with torch.device("meta" if meta else DEVICE):
            model = Net()
        model.blocks[2].up.weight = model.blocks[1].up.weight
        model.blocks[0].down.requires_grad_(False)
        self.whole = library is None
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.01) if early else None
        if library == "fsdp2":
            mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
            fully_shard(model.blocks[0], mesh=mesh)
            fully_shard(model, mesh=mesh)
        elif meta:
            model = torch.compile(model, backend="fsdpc", disable=True)
            model.to_empty(device=DEVICE)
        elif library:
            model = shard(model, kernels="eager" if library == "compiled" else None)
        self.model = model
        self.optimizer = self.optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)

    def train(self, steps):
        losses = []
        for step in steps:
            batch = rows(step, count=6)
            if not self.whole:
                batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
            loss = self.model(batch).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def state(self, **options):
        both = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))

    def restore(self, state, **options):
        set_state_dict(self.model, self.optimizer, **state, options=StateDictOptions(**options))

    def load(self, folder, **options):
        dcp.load(state := self.state(**options), checkpoint_id=folder)
        self.restore(state, **options)


def check_continues(by_rank, first=2):
    mean = torch.tensor(by_rank).mean(0)
    torch.testing.assert_close(mean, torch.tensor(Job(None).train(range(5))[first:]))


def save(folder, library, early=False, background=False):
    job = Job(library, early=early)
    job.train(range(2))
    if not background:
        dcp.save(job.state(), checkpoint_id=folder)
        return job.train(range(2, 5))
    saving = dcp.async_save(
        job.state(), checkpoint_id=folder, process_group=dist.new_group(backend="gloo")
    )
    losses = job.train(range(2, 5))
    saving.result()
    return losses


def resume(folder, library, warm=False, **build):
    job = Job(library, seed=1, **build)
    if warm:
        job.train(range(7, 10))
    job.load(folder)
    return job.train(range(2, 5))


@pytest.mark.parametrize("early", [False, True], ids=["optimizer after", "optimizer before"])
def test_fsdp2_resumes_ours_on_more_ranks(ranks, tmp_path, early):
    check_continues(ranks(2).run(save, tmp_path, "fsdpc", early=early))
    check_continues(ranks(3).run(resume, tmp_path, "fsdp2"))
    assert b"fsdpc" not in b"".join(path.read_bytes() for path in tmp_path.glob("*.distcp"))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "build", [{}, {"early": True}, {"meta": True}, {"meta": True, "early": True}], ids=str
)
def test_we_resume_fsdp2s_on_more_ranks(ranks, tmp_path, build):
    check_continues(ranks(2).run(save, tmp_path, "fsdp2"))
    check_continues(ranks(3).run(resume, tmp_path, "fsdpc", **build))


def test_async_save_holds_the_state_at_its_call_and_loads_into_a_running_job(ranks, tmp_path):
    check_continues(ranks(3).run(save, tmp_path, "fsdpc", background=True))
    check_continues(ranks(2).run(resume, tmp_path, "compiled", warm=True))


def without_frozen_weights(folder):
    job = Job("fsdpc")
    job.train(range(2))
    state = job.state(ignore_frozen_params=True)
    assert not [name for name in state["model_state_dict"] if "blocks.0.down" in name]
    dcp.save(state, checkpoint_id=folder)
    job = Job("fsdpc")
    job.load(folder, ignore_frozen_params=True, strict=False)
    return job.train(range(2, 5))


def test_frozen_weights_may_be_left_out(ranks, tmp_path):
    check_continues(ranks(2).run(without_frozen_weights, tmp_path))


def save_full(path):
    job = Job("fsdpc", early=True)
    job.train(range(2))
    state = job.state(full_state_dict=True, cpu_offload=True)
    if dist.get_rank() == 0:
        assert not any(isinstance(each, DTensor) for each in state["model_state_dict"].values())
        torch.save(state, path)


def resume_full(path, library, broadcast):
    job = Job(library, seed=1)
    state = torch.load(path)
    weights, moments = ({}, {}) if broadcast and dist.get_rank() else state.values()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    # torch's set_state_dict would skip the model on the ranks whose dict is empty.
    set_model_state_dict(job.model, weights, options=options)
    set_optimizer_state_dict(job.model, job.optimizer, moments, options=options)
    return job.train(range(2, 5))


def test_full_state_dicts(ranks, tmp_path):
    path = tmp_path / "full.pt"
    ranks(2).run(save_full, path)
    check_continues([resume_plain(path)])
    for library, broadcast in [("fsdpc", False), ("fsdpc", True), ("fsdp2", True)]:
        check_continues(ranks(3).run(resume_full, path, library, broadcast))


def resume_plain(path):
    job = Job(None, seed=1)
    job.restore(torch.load(path))
    return job.train(range(2, 5))


def resume_in_place(folder):
    save(folder, "fsdpc")
    job = Job("fsdpc", seed=1)
    dcp.load(job.state(), checkpoint_id=folder)
    return job.train(range(2, 5))


def test_loading_into_the_state_dict_is_enough(ranks, tmp_path):
    check_continues(ranks(2).run(resume_in_place, tmp_path))


def resume_an_unused_group():
    def optimizer(params):
        *used, weight, bias = params
        return torch.optim.AdamW([{"params": used}, {"params": [weight, bias], "amsgrad": True}])

    def without_head(model, seed):
        model.blocks[0](rows(seed)).square().mean().backward()

    pair = Pair(mlp, optimizer, kernels=None).train(without_head, steps=1)
    pair.optimizer.load_state_dict(pair.optimizer.state_dict())
    pair.train()


def test_an_unused_group_is_saved_with_the_state_of_its_own_settings(ranks):
    ranks(2).run(resume_an_unused_group)
