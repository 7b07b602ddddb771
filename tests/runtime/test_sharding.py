"""What `torch.compile` does to the parameters."""

import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from tests.support import models
from tests.support.oracle import Pair, sgd, shard, traffic, whole
from tests.support.ranks import DEVICE


class Odd(models.Net):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.gate = nn.Linear(12, 1)
        self.unused = nn.Linear(3, 3)
        self.blocks[1].up.requires_grad_(False)
        self.blocks[2].down.weight = self.blocks[0].down.weight

    def forward(self, x):
        return super().forward(x * self.gate(x).sigmoid()) * self.temperature


def odd():
    return Odd(), models.square_loss


def train_odd(kernels):
    pair = Pair(odd, kernels=kernels).train()
    model = pair.model
    assert model.temperature.placements == (Replicate(),) and model.temperature.dim() == 0
    assert model.head.weight.placements == (Shard(0),) and isinstance(
        model.head.weight, nn.Parameter
    )
    assert model.blocks[2].down.weight is model.blocks[0].down.weight
    with traffic() as seen:
        pair.backward()
    assert model.unused.weight.grad is None and model.blocks[1].up.weight.grad is None
    assert not any(name.startswith("blocks.1.up") for names in seen.reduces for name in names)


@pytest.mark.parametrize(("size", "kernels"), [(2, "eager"), (3, None)])
def test_uneven_scalar_tied_frozen_and_unused_weights(ranks, size, kernels):
    ranks(size).run(train_odd, kernels)


def start_apart():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    model[1].running_mean.normal_()
    model.register_buffer("expanded", torch.rand(()).expand(1))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    shard(model)
    after = model.state_dict()
    return before, {k: whole(v) if isinstance(v, DTensor) else v.cpu() for k, v in after.items()}


def as_lists(function):
    return [{name: tensor.tolist() for name, tensor in each.items()} for each in function()]


def test_ranks_start_from_rank_0(ranks):
    (first, first_after), (second, second_after) = ranks(2).run(as_lists, start_apart)
    assert first != second
    assert first_after == second_after == first


def optimizer_first(when):
    early = {}

    def compile(model):
        model.to(DEVICE)
        params = list(model.parameters())
        if when != "list":
            early["optimizer"] = sgd(params)
        if when == "stepped":
            models.square_loss(model, 7).backward()
            early["optimizer"].step()
        model = shard(model, kernels=None)
        early.setdefault("optimizer", sgd(params))
        return model

    pair = Pair(models.mlp, compile=compile)
    pair.optimizer = early["optimizer"]
    if when == "stepped":
        models.square_loss(pair.oracle, 7).backward()
        pair.oracle_optimizer.step()
        pair.oracle_optimizer.zero_grad()
    pair.train()
    held = pair.optimizer.param_groups[0]["params"]
    assert all(a is b for a, b in zip(held, pair.model.parameters(), strict=True))


@pytest.mark.parametrize("when", ["built", "stepped", "list"])
def test_optimizer_built_before_compile(ranks, when):
    ranks(2).run(optimizer_first, when)


def clip(foreach):
    def adamw(params):
        return torch.optim.AdamW(
            params, lr=1e-2, foreach=foreach or None, fused=not foreach or None
        )

    pair = Pair(odd, adamw, kernels=None)
    for _ in range(3):
        pair.backward()
        found, expected = (
            float(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            for model in (pair.model, pair.oracle)
        )
        assert found == pytest.approx(expected, rel=1e-4) and found > 0.05
        pair.step()
    pair.check(atol=1e-4)


@pytest.mark.parametrize("foreach", [True, False])
def test_clipping_gives_the_global_norm(ranks, foreach):
    # On one GPU, gloo lacks the collectives that DTensor's norm needs.
    ranks(3 if DEVICE == "cpu" else 1).run(clip, foreach)


def free_old_weights():
    model = models.Net().to(DEVICE)
    kept = list(model.parameters())
    storages = [weakref.ref(param.untyped_storage()) for param in kept]
    shard(model)
    assert [storage() for storage in storages] == [None] * len(kept)
    assert kept[0].shape == (17, 12) and kept[0].to_local().shape[0] < 17


def test_whole_weights_are_freed(ranks):
    ranks(2).run(free_old_weights)


def read_outside():
    pair = Pair(models.mlp, kernels=None).train(steps=1)
    model = pair.model
    with traffic() as seen:
        if pair.rank == 0:
            assert model.head.weight.grad is None and model.head.weight.shape == (5, 12)
            state = model.state_dict()
            assert all(isinstance(value, DTensor) for value in state.values())
            torch.save(state, file := io.BytesIO())
            assert b"ShardedTensor" not in file.getvalue()
        nn.init.zeros_(model.head.bias)
    assert not seen.gathers and not whole(model.head.bias).any()
    model.to(DEVICE)
    model._orig_mod.load_state_dict(pair.oracle.state_dict())
    pair.train()


def test_reads_and_loads_outside_forward_start_no_collective(ranks):
    ranks(2).run(read_outside)


def drop_model():
    pair = Pair(models.mlp).train()
    storage = weakref.ref(pair.model.head.weight._local_tensor.untyped_storage())
    del pair
    gc.collect()
    assert storage() is None


def test_dropping_a_model_frees_its_shards(ranks):
    ranks(2).run(drop_model)


def change_late():
    pair = Pair(models.mlp, kernels=None).train(steps=1)
    for model in (pair.model, pair.oracle):
        model.blocks[0].requires_grad_(False)
    pair.train()
    pair.model.blocks[1].extra = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match=r"blocks\.1\.extra\.weight was added or replaced after"):
        pair.backward()


def test_freezing_later_works_and_adding_later_is_refused(ranks):
    ranks(2).run(change_late)


class Adapted(models.Block):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.bfloat16().requires_grad_(False)
        self.a, self.b = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        return super().forward(x.bfloat16()).float() + self.b(self.a(x))


def mixed_dtypes():
    pair = Pair(lambda: (models.Net(Adapted), models.square_loss)).train(atol=1e-3)
    with traffic() as seen:
        pair.backward()
    block = pair.model.blocks[0]
    assert (block.up.weight.dtype, block.a.weight.dtype) == (torch.bfloat16, torch.float32)
    assert not any(".up." in name or ".down." in name for names in seen.reduces for name in names)


def test_a_frozen_bf16_base_with_fp32_adapters(ranks):
    ranks(2).run(mixed_dtypes)


def insert_late():
    pair = Pair(models.mlp, kernels=None).train(steps=1)
    pair.model.blocks.insert(1, models.Block().to(DEVICE))
    with pytest.raises(RuntimeError, match="blocks.1.up.weight was added"):
        pair.backward()


def test_an_inserted_layer_is_refused(ranks):
    ranks(1).run(insert_late)


def compare_pointers():
    model = shard(models.llama()[0], kernels=None)
    pointers = {name: each.data_ptr() for name, each in model._orig_mod.state_dict().items()}
    assert pointers["lm_head.weight"] == pointers["model.embed_tokens.weight"]
    assert set(pointers.values()) == {each.data_ptr() for each in model.parameters()}
    assert len(set(pointers.values())) == len(list(model.parameters()))
    recurrent = shard(nn.Sequential(nn.LSTM(4, 4)), kernels=None)  # or cuDNN would flatten them
    assert {each.data_ptr() for each in recurrent.parameters()} == {0}


def test_only_tied_weights_have_equal_pointers(ranks):
    ranks(2).run(compare_pointers)
