"""load_pretrained and save_pretrained, against transformers and PEFT on tiny local models."""

import contextlib
import copy
import json
import os
import shutil
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fsdpc
from fsdpc.module import sharded_class
from fsdpc.pretrained import folder as folders
from fsdpc.pretrained import shards
from fsdpc.pretrained.skeleton import Skeleton
from fsdpc.pretrained.storage import files
from fsdpc.runtime.model.interceptor import model_state_for
from tests.support import models
from tests.support.oracle import sgd, shard, whole
from tests.support.ranks import DEVICE

SIZES = dict(hidden_size=16, intermediate_size=24, num_attention_heads=2, vocab_size=37)
UP = "model.layers.1.mlp.up_proj.weight"


def llama(**config):
    return models.llama(layers=2, **config)[0]


def gpt2():
    return models.gpt2()[0]


def mixtral(**config):
    from transformers import MixtralConfig, MixtralForCausalLM

    config = SIZES | dict(num_hidden_layers=2, num_key_value_heads=2, num_local_experts=11) | config
    return MixtralForCausalLM(MixtralConfig(**config, experts_implementation="eager"))


def bert():
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(num_hidden_layers=1, max_position_embeddings=9, **SIZES))


def nomic():
    """Its checkpoints hold q, k and v as one tensor."""
    from transformers import NomicBertConfig, NomicBertForMaskedLM

    return NomicBertForMaskedLM(NomicBertConfig(num_hidden_layers=1, **SIZES))


def on_meta(build):
    with torch.device("meta"):
        model = build()
    return torch.compile(model, backend="fsdpc", disable=True)


def built(build, seed=0):
    torch.manual_seed(seed)
    return build().eval()


def first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def publish(model, folder, edit=None, **options):
    def write():
        with mock.patch("torch.distributed.barrier"):
            model.save_pretrained(folder, **options)
        if edit:
            path = folder / "model.safetensors"
            save_file(edit(load_file(path)), path, {"format": "pt"})

    first_rank(write)


def check_same_outputs(model, expected):
    ids = models.tokens(0)
    with torch.no_grad():
        found, wanted = (m.eval()(input_ids=ids).logits for m in (model, expected.to(DEVICE)))
    torch.testing.assert_close(found, wanted)


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def round_trip(folder, build, edit=None, **options):
    expected = built(build)
    publish(expected, folder / "plain")
    publish(expected, folder / "in", edit, **options)
    model = on_meta(build)
    with mock.patch.object(shards, "SLAB_BYTES", 200):
        fsdpc.load_pretrained(model, folder / "in")
        check_same_outputs(model, expected)
        fsdpc.save_pretrained(model, folder / "out")
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    torch.testing.assert_close(
        tensors_in(folder / "out"), tensors_in(folder / "plain"), atol=0, rtol=0
    )
    again, report = type(expected).from_pretrained(folder / "out", output_loading_info=True)
    assert not any(report.values()) and again.config.architectures == [type(expected).__name__]
    check_same_outputs(again.to(DEVICE), expected)


def without_prefix(tensors):
    return {key.removeprefix("transformer."): value for key, value in tensors.items()}


def with_old_norm_names(tensors):
    return {key.replace("Norm.weight", "Norm.gamma"): value for key, value in tensors.items()}


def with_the_other_end_of_the_tie(tensors):
    return {key.replace("model.embed_tokens", "lm_head"): value for key, value in tensors.items()}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (llama, {"max_shard_size": "4KB"}),
        (llama, {"edit": with_the_other_end_of_the_tie}),
        (gpt2, {"edit": without_prefix}),
        (bert, {"edit": with_old_norm_names}),
        (mixtral, {}),
        (mixtral, {"save_original_format": False}),
        (nomic, {}),
    ],
    ids=["index", "tie", "prefix", "renamed", "experts merged", "experts as they are", "qkv split"],
)
def test_round_trip(ranks, tmp_path, build, options):
    ranks(2).run(round_trip, tmp_path, build, **options)


def train_from_bf16(folder):
    publish(built(llama).bfloat16(), folder)
    expected = type(llama()).from_pretrained(folder, dtype=torch.float32).to(DEVICE)
    with torch.device("meta"):
        model = llama()
    optimizers = [sgd(model.parameters()), sgd(expected.parameters())]
    model = torch.compile(model, backend="fsdpc", disable=True)
    for _ in range(2):  # the second time, into a model that has trained
        fsdpc.load_pretrained(model, folder)
        expected.load_state_dict(tensors_in(folder), strict=False)
        for each, optimizer in zip((model, expected), optimizers, strict=True):
            models.language_loss(each, 0).backward()
            optimizer.step()
            optimizer.zero_grad()
        check_same_outputs(model, expected)
    model = on_meta(llama)
    model.to_empty(device=DEVICE)
    fsdpc.load_pretrained(model, folder)
    expected.load_state_dict(tensors_in(folder), strict=False)
    check_same_outputs(model, expected)


def test_a_loaded_model_trains_with_an_optimizer_built_before(ranks, tmp_path):
    ranks(2).run(train_from_bf16, tmp_path)


class Odd(nn.Module):
    def __init__(self, transient=False):
        super().__init__()
        self.one, self.norm = nn.Linear(4, 1), nn.BatchNorm1d(5)
        self.scale, self.none = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(0, 3))
        self.half_ = nn.Parameter(torch.rand(5, 3).bfloat16(), requires_grad=False)
        self.register_buffer("mask", torch.rand(3) > 0.5, persistent=not transient)


def plain_module(folder):
    expected = built(Odd)
    fsdpc.save_pretrained(shard(copy.deepcopy(expected), kernels=None), folder)
    torch.testing.assert_close(tensors_in(folder), dict(expected.state_dict()))
    model = on_meta(Odd)
    with pytest.raises(ValueError, match="no values to save for scale"):
        fsdpc.save_pretrained(model, folder)
    fsdpc.load_pretrained(model, folder / "model.safetensors")
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert torch.equal(whole(found), wanted) and found.requires_grad == wanted.requires_grad
    assert torch.equal(model.mask.cpu(), expected.mask)
    with pytest.raises(ValueError, match="mask would stay on 'meta'"):
        fsdpc.load_pretrained(on_meta(lambda: Odd(transient=True)), folder)


def test_a_plain_module_with_odd_shapes(ranks, tmp_path):
    ranks(3).run(plain_module, tmp_path)


def any_placement():
    model_state, values = model_state_for(shard(nn.Linear(2, 2), kernels=None)), torch.arange(70.0)
    values = values.view(5, 2, 7).to(DEVICE)
    for shape, placements in [
        ((3,), [Shard(1)]),
        ((3,), [Shard(2)]),
        ((1, 3), [Replicate(), Shard(0)]),
        ((3, 1), [Replicate(), Shard(2)]),
    ]:
        mesh = init_device_mesh(DEVICE, shape)
        wanted = distribute_tensor(values, mesh, placements, src_data_rank=None)
        tensor = torch.zeros_like(wanted)
        shards.put(tensor, values[:3])
        shards.put(tensor, values[3:], 3)
        assert torch.equal(tensor.to_local(), wanted.to_local())
        found = shards.gather(model_state, tensor, range(1, 4))
        assert dist.get_rank() or torch.equal(found, values[1:4].cpu())


def test_rows_reach_any_placement(ranks):
    ranks(3).run(any_placement)


def test_the_skeleton_has_the_classes_from_before_fully_shard():
    model = nn.Linear(2, 2)
    model.__class__ = sharded_class(nn.Linear)
    assert type(Skeleton(model).root) is nn.Linear


def bad_checkpoints(folder):
    model, before = shard(built(llama, 1), kernels=None), built(llama, 1)
    good = built(llama)

    def refused(source, message, kind=ValueError, model=model):
        with pytest.raises(kind, match=message):
            fsdpc.load_pretrained(model, source)

    for edit, message in [
        (lambda t: {k: v for k, v in t.items() if k != UP}, f"{UP} is missing"),
        (lambda t: t | {UP: torch.ones(3, 16)}, rf"{UP} is \[23, 16\] in the model but \[3, 16\]"),
        (lambda t: t | {UP: t[UP].to(torch.float8_e4m3fn)}, f"{UP} is .* quantised"),
        (lambda t: t | {"lm_head.weight": torch.ones(37, 16)}, "differ, but the model ties them"),
    ]:
        publish(good, folder / "bad", edit)
        refused(folder / "bad", message)
    publish(good, folder / "good")
    publish(good, folder / "cut")
    path = folder / "cut/model.safetensors"
    first_rank(lambda: os.truncate(path, path.stat().st_size - 4))
    refused(folder / "cut", "truncated .* model.norm.weight")
    refused(folder / ("cut" if dist.get_rank() else "good"), "truncated .* model.norm.weight")
    first_rank(lambda: os.truncate(path, 20))
    refused(folder / "cut", "header is truncated")
    publish(good, folder / "parts", max_shard_size="4KB")
    first_rank(lambda: next(folder.glob("parts/model-00001*")).unlink())
    refused(folder / "parts", "holds model.embed_tokens.weight.* missing")
    refused(folder, "has neither", FileNotFoundError)
    refused(folder / "nowhere", "nowhere' does not exist", FileNotFoundError)
    refused(None, "name_or_folder is None", TypeError)
    with mock.patch.dict(sys.modules, huggingface_hub=None):
        refused("some/name", "pip install", ImportError)
    refused(folder / "good", "needs a model that fsdpc has sharded", TypeError, good)
    with pytest.raises(OSError, match="Cannot save into"):
        fsdpc.save_pretrained(model, path)
    check_same_outputs(model, before)

    for lost in ("experts.4.w1", "experts.4.w2"):
        edit = lambda t, lost=lost: {k: v for k, v in t.items() if lost not in k}  # noqa: E731
        publish(built(mixtral), folder / "moe", edit)
        refused(folder / "moe", f"without .*{lost}", model=on_meta(mixtral))
    publish(good, folder / "extra", lambda t: t | {"extra": torch.ones(1)})
    first = dist.get_rank() == 0
    with pytest.warns(match="no place for extra") if first else contextlib.nullcontext():
        fsdpc.load_pretrained(model, folder / "extra")


def test_a_bad_checkpoint_is_named_on_every_rank_and_changes_nothing(ranks, tmp_path):
    ranks(2).run(bad_checkpoints, tmp_path)


def test_rows_are_found_in_a_file_that_is_larger_than_memory(tmp_path):
    path, huge = tmp_path / "sparse.safetensors", torch.empty(1 << 20, 1 << 16, device="meta")
    tensors = {"small": torch.arange(3).bfloat16(), "huge": huge, "none": torch.empty(0, 2)}
    written = files.create(path, tensors)
    written["small"].write(tensors["small"])
    found = files.read_header(path)
    assert found == written and torch.equal(found["small"].read(), tensors["small"])
    assert not found["huge"].read(range(7, 9)).any()


def storages(tree):
    tensors = [t for t in tree_leaves(tree) if type(t) is torch.Tensor and not t.is_meta]
    return {id(each): each for each in map(torch.Tensor.untyped_storage, tensors)}


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = storages(args)
        for key, storage in storages(result).items():
            if key not in given:
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key, None)
        self.bytes = max(self.bytes, sum(self.live.values()))
        return result


def peaks(folder):
    def build():
        return mixtral(vocab_size=5000)

    expected = built(build)
    publish(expected, folder)
    layer = sum(each.nbytes for each in expected.model.layers[0].parameters())
    model = on_meta(build)
    with mock.patch.object(shards, "SLAB_BYTES", 4096):
        with Peak() as loading:
            fsdpc.load_pretrained(model, folder)
        with Peak() as saving:
            fsdpc.save_pretrained(model, folder)
    own = sum(each.to_local().nbytes for each in model.parameters())
    assert own <= loading.bytes < own + layer / 2
    assert saving.bytes < layer / 2


def test_no_rank_holds_a_whole_layer_or_embedding(ranks, tmp_path):
    ranks(2).run(peaks, tmp_path)


def interrupted_saves(root):
    folder, moments, rank = root / "model", [], dist.get_rank()
    old = built(llama)
    publish(old, folder, max_shard_size="8KB")
    mine = ["tokenizer.json", "notes.safetensors"]
    first_rank(lambda: [(folder / name).write_text("mine") for name in mine])

    def after_a_copy(function):
        """What a kill just before each change would leave."""

        def call(*args, **kwargs):
            moments.append(shutil.copytree(folder, root / f"moment{len(moments)}"))
            return function(*args, **kwargs)

        return call

    def loaded(path):
        return type(old).from_pretrained(path).state_dict()

    def same(state, model):
        return all(torch.equal(state[key], value) for key, value in model.state_dict().items())

    # From an index to an index, to one file, to one file, and to an index.
    for seed, limit in enumerate((12_000, 10**9, 10**9, 12_000), start=1):
        new, seen = built(llama, seed), len(moments)
        model = shard(copy.deepcopy(new), kernels=None)
        full = mock.patch.object(files.Stored, "write", side_effect=OSError("No space left"))
        with full, pytest.raises(OSError, match="No space left"):
            fsdpc.save_pretrained(model, folder)
        with (
            mock.patch.object(folders, "FILE_BYTES", limit),
            mock.patch("os.replace", after_a_copy(os.replace)),
            mock.patch("pathlib.Path.unlink", after_a_copy(type(folder).unlink)),
        ):
            fsdpc.save_pretrained(model, folder)
        if rank == 0:
            states = [loaded(path) for path in moments[seen:]]
            assert same(states[0], old) and all(same(s, old) or same(s, new) for s in states)
        assert same(loaded(folder), new)
        old = new
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    others = {*mine, "config.json", "generation_config.json", "model.safetensors.index.json"}
    dist.barrier()
    assert set(os.listdir(folder)) == others | set(index["weight_map"].values())
    assert all((folder / name).read_text() == "mine" for name in mine)


def test_a_save_that_stops_anywhere_leaves_a_whole_model(ranks, tmp_path):
    ranks(2).run(interrupted_saves, tmp_path)


def adapters(folder):
    import peft

    def base():
        return built(lambda: llama(tie_word_embeddings=False))

    def lora(**config):
        config = (
            dict(r=3, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"]) | config
        )
        return peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", **config))

    def train_and_save(model, out):
        optimizer = sgd(model.parameters())
        for seed in range(2):
            models.language_loss(model, seed + dist.get_rank()).backward()
            optimizer.step()
        fsdpc.save_pretrained(model, out)
        check_same_outputs(model, peft.PeftModel.from_pretrained(base(), out))

    publish(base(), folder / "base")
    model = on_meta(lora)
    fsdpc.load_pretrained(model, folder / "base")
    check_same_outputs(model, base())
    first_rank(lambda: (folder / "README.md").write_text("mine"))
    train_and_save(model, folder)
    assert all(each.any() for each in tensors_in(folder).values())
    assert len(tensors_in(folder)) == 9 and (folder / "README.md").read_text() == "mine"
    with pytest.raises(ValueError, match="lora_magnitude_vector.* would stay on 'meta'"):
        fsdpc.load_pretrained(on_meta(lambda: lora(use_dora=True)), folder / "base")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    train_and_save(shard(peft.get_peft_model(base(), prompt), kernels=None), folder / "prompt")


def test_peft_loads_its_base_and_saves_its_adapters(ranks, tmp_path):
    ranks(2).run(adapters, tmp_path)


def round_trip_by_hand(folder):
    model, policy = built(llama, 1), fsdpc.CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    for module in (*model.model.layers, model):
        fsdpc.fully_shard(module, offload_policy=policy)
    publish(expected := built(llama), folder / "in")
    fsdpc.load_pretrained(model, folder / "in")
    fsdpc.save_pretrained(model, folder / "out")
    saved = type(expected).from_pretrained(folder / "out")
    torch.testing.assert_close(saved.state_dict(), expected.cpu().state_dict(), rtol=0, atol=0)


def test_an_offloaded_fully_shard_model(ranks, tmp_path):
    ranks(2).run(round_trip_by_hand, tmp_path)
