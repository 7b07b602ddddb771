"""A model that `from_pretrained` has left in its files cannot be told from one that it has read."""

import contextlib
import copy
import functools
import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from fsdpc.integrations import loading
from fsdpc.pretrained.deferred import Deferred
from fsdpc.pretrained.storage.files import Stored
from tests.integrations import jobs
from tests.support import models
from tests.support.oracle import shard, whole


@contextlib.contextmanager
def deferring(load="sharded"):
    """Yields a list of the bytes of each read."""
    stock, read, sizes = PreTrainedModel._load_pretrained_model, Stored.read, []

    def counted(*args):
        sizes.append((found := read(*args)).nbytes)
        return found

    ours = staticmethod(functools.partial(loading.for_transformers, load, stock))
    with (
        mock.patch.object(PreTrainedModel, "_load_pretrained_model", ours),
        mock.patch.object(Stored, "read", counted),
    ):
        yield sizes


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sizes = dict(vocab_size=37, hidden_size=16, num_hidden_layers=2, num_attention_heads=4)
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, head_dim=4)
    for name, settings in {
        "llama": dict(intermediate_size=32, tie_word_embeddings=True, pad_token_id=0),
        "qwen3_moe": experts | dict(num_key_value_heads=2),
        "gpt2": dict(bos_token_id=0, eos_token_id=0),
    }.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes, **settings))
        model.save_pretrained(folder / name, max_shard_size="10KB")
    return folder


def with_adapters(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))


def edited(model):
    model.model.norm.weight.data.mul_(3)
    model.model.layers[0].mlp.up_proj.weight.data = torch.ones(32, 16)
    alias = model.state_dict()["model.layers.1.mlp.up_proj.weight"]
    alias[2] = 5
    return model


def resized(model):
    model.resize_token_embeddings(40)
    return model


def printed_by_one_rank(model):
    return (dist.get_rank() and print(model.model.norm.weight)) or model


# The folder, the arguments, what the script does next, and the most that a rank may read.
SCRIPTS = {
    "plain": ("llama", {}, lambda model: model, 0.55),
    "experts": ("qwen3_moe", {}, lambda model: model, 0.55),
    "gpt2": ("gpt2", dict(device_map="cpu"), lambda model: model, 0.55),
    "rounded and back": ("llama", dict(dtype="bfloat16"), lambda m: m.half().float().cpu(), 0.55),
    "a copy": ("llama", {}, copy.deepcopy, 0.55),
    "adapters": ("llama", {}, with_adapters, 0.55),
    "a new head": ("llama", dict(num_labels=3), lambda model: model, 0.55),
    "edited": ("llama", {}, edited, 0.6),
    "resized": ("llama", {}, resized, 0.7),
    "printed by one rank": ("llama", {}, printed_by_one_rank, 0.55),
    "pickled": ("llama", {}, lambda model: pickle.loads(pickle.dumps(model)), 1),
    "other keys": ("llama", dict(key_mapping={"layers.0": "layers.1"}), lambda model: model, 1),
}


def load_and_shard(saved, script):
    name, arguments, change, most = SCRIPTS[script]
    kind = AutoModelForSequenceClassification if "num_labels" in arguments else AutoModelForCausalLM

    def load():
        torch.manual_seed(0)
        return change(kind.from_pretrained(saved / name, **arguments)), torch.get_rng_state()

    expected, drawn = load()
    with deferring() as reads:
        model, also_drawn = load()
        assert torch.equal(drawn, also_drawn) and model.device == expected.device
        model = shard(model)
    assert sum(reads) <= most * sum(each.numel() * 4 for each in expected.parameters())
    assert reads or script == "other keys"
    jobs.assert_same(jobs.weights(model._orig_mod), jobs.weights(expected), 0)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        ids = models.tokens(0)
        torch.testing.assert_close(model(ids).logits + 0, expected(ids).logits)
    assert all(whole(each).dtype == torch.float32 for each in model.parameters())


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_rank_reads_only_its_rows(ranks, saved, script):
    ranks(2).run(load_and_shard, saved, script)


def test_a_model_that_is_never_sharded_runs(saved):
    expected = AutoModelForCausalLM.from_pretrained(saved / "llama")
    with deferring() as reads:
        model = AutoModelForCausalLM.from_pretrained(saved / "llama")
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert not reads and model.num_parameters() == expected.num_parameters()
    for each, stepper in (
        (model, optimizer),
        (expected, torch.optim.SGD(expected.parameters(), 1)),
    ):
        models.language_loss(each, 0).backward()
        stepper.step()
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("free", "is_deferred"), [(1 << 40, False), (1 << 12, True)])
def test_by_default_only_a_large_model_stays_in_its_files(saved, free, is_deferred):
    available = "fsdpc.runtime.comm.memory.host_memory.available_bytes"
    with deferring("auto"), mock.patch(available, lambda: free):
        model = AutoModelForCausalLM.from_pretrained(saved / "llama")
    assert isinstance(model.lm_head.weight, Deferred) == is_deferred


def test_a_checkpoint_that_does_not_fit_gets_the_librarys_error(saved):
    with deferring(), pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        AutoModelForCausalLM.from_pretrained(saved / "llama", intermediate_size=8)


@pytest.mark.parametrize("fate", ["replaced", "removed", "left", "overwritten"])
def test_its_files_may_change_meanwhile(saved, tmp_path, monkeypatch, fate):
    expected = AutoModelForCausalLM.from_pretrained(saved / "llama").state_dict()
    folder = shutil.copytree(saved / "llama", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    with deferring():
        model = AutoModelForCausalLM.from_pretrained("model")
    for file in folder.glob("*.safetensors"):
        if fate in ("replaced", "removed"):
            file.unlink()
        if fate in ("replaced", "overwritten"):
            file.write_bytes(bytes((saved / "llama" / file.name).stat().st_size))
    monkeypatch.chdir(saved if fate == "left" else tmp_path)
    is_lost = fate == "overwritten"
    with pytest.raises(OSError, match="--load whole") if is_lost else contextlib.nullcontext():
        jobs.assert_same({name: each + 0 for name, each in model.state_dict().items()}, expected, 0)


def test_a_folder_of_adapters_loads(saved, tmp_path):
    adapted = with_adapters(AutoModelForCausalLM.from_pretrained(saved / "llama"))
    for param in (each for each in adapted.parameters() if each.requires_grad):
        torch.nn.init.normal_(param)
    adapted.save_pretrained(tmp_path)
    with deferring():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(model(ids := models.tokens(0)).logits, adapted(ids).logits)
