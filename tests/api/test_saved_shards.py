"""What a script saves or loads by hand is whole, or is an error."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

import fsdpc
from tests.support import models
from tests.support.oracle import Pair
from tests.support.ranks import DEVICE


def save_in_a_loop(folder):
    pair, saving = Pair(models.mlp, kernels=None), None
    for step in range(12):
        pair.backward()
        if saving is not None:
            saving.result()
        expected = copy.deepcopy(pair.oracle.state_dict())
        saving = dcp.async_save(pair.model._orig_mod.state_dict(), checkpoint_id=f"{folder}/{step}")
        for model in (pair.model, pair.oracle):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        dist.all_reduce(torch.ones(3, device=DEVICE))
        pair.step()
    for name in "abc":  # each begins before the last has ended
        saving = dcp.async_save({name: pair.model.head.weight}, checkpoint_id=f"{folder}/{name}")
    saving.result()
    dcp.load(found := {"b": torch.empty(5, 12, device=DEVICE)}, checkpoint_id=f"{folder}/b")
    torch.testing.assert_close(found["b"], pair.oracle.head.weight)
    assert "DTensor" in repr(pair.model.to(DEVICE).head.weight)
    assert not any(weight.loans.is_out for weight in pair.model_state.weights)
    dcp.load(found := copy.deepcopy(pair.oracle.state_dict()), checkpoint_id=f"{folder}/11")
    torch.testing.assert_close(found, expected)
    pair.backward()
    pair.model.head.weight.grad[4, 0] = torch.inf
    assert not all(torch.isfinite(p.grad).all() for p in pair.model.parameters())
    if pair.rank == 0:
        pair.optimizer.step()
    with pytest.raises(BaseException, match="disagree on optimizer.step"):
        dcp.save(pair.model.state_dict(), checkpoint_id=f"{folder}/mixed")


def test_checkpoints_neither_hang_nor_mix_steps(ranks, tmp_path):
    ranks(2).run(save_in_a_loop, tmp_path, timeout=90)


def save_one_rank():
    pair = Pair(models.mlp, kernels=None)
    with tempfile.TemporaryFile() as file:
        torch.save(pair.model._orig_mod.state_dict(), file)
        file.seek(0)
        state = torch.load(file, weights_only=True)
    with pytest.raises(RuntimeError, match="one rank's shard.*fsdpc.save_pretrained"):
        models.Net().load_state_dict(state)
    for assign in (False, True):
        pair.model._orig_mod.load_state_dict(state, assign=assign)
        pair.check()


def test_a_saved_shard_says_what_it_is(ranks):
    ranks(2).run(save_one_rank)


def broadcast_into_strided(is_meta):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh = init_device_mesh(DEVICE, (1, 2), mesh_dim_names=("dp", "tp"))
    model, rows = nn.Linear(4, 16, bias=False), torch.arange(64.0).view(16, 4)
    packed = [_StridedShard(0, split_factor=2)]
    empty = torch.zeros(16, 4, device="meta" if is_meta else DEVICE)
    model.weight = nn.Parameter(distribute_tensor(empty, mesh["tp"], packed))
    fsdpc.fully_shard(model, mesh=mesh["dp"])
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else {"weight": rows}, options=options)
    expected = rows.view(2, 2, 4, 4)[:, dist.get_rank()].reshape(8, 4)
    torch.testing.assert_close(model.weight.to_local().cpu(), expected)


@pytest.mark.parametrize("is_meta", [False, True])
def test_a_broadcast_load_keeps_the_rows_of_a_packed_weight(ranks, is_meta):
    ranks(2).run(broadcast_into_strided, is_meta)


def load_one_ranks_checkpoint(folder):
    pair = Pair(models.mlp, kernels=None)
    state = pair.model.state_dict()
    dcp.save(state, checkpoint_id=f"{folder}/{pair.rank}", no_dist=True)
    dcp.load(state, checkpoint_id=f"{folder}/{pair.rank}", no_dist=True)
    pair.check()
    dist.barrier()
    for target in (state, {key: torch.empty(each.shape) for key, each in state.items()}):
        with pytest.raises(dcp.CheckpointException, match="has only .* no_dist=True"):
            dcp.load(target, checkpoint_id=f"{folder}/0")


def test_a_checkpoint_that_lacks_rows_is_refused(ranks, tmp_path):
    ranks(2).run(load_one_ranks_checkpoint, tmp_path)
