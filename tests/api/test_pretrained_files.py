"""An export holds what it was given, what was written loads, and any other file is named."""

import copy
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fsdpc
from fsdpc.pretrained.checkpoint import INDEX, SINGLE, open_checkpoint
from fsdpc.pretrained.keys import without_wrappers
from fsdpc.pretrained.storage import files
from tests.api.test_pretrained import (
    built,
    check_same_outputs,
    first_rank,
    gpt2,
    llama,
    on_meta,
    publish,
    tensors_in,
)
from tests.support import models
from tests.support.oracle import Pair, sgd, shard, whole
from tests.support.ranks import DEVICE


def one_liner(model):
    return shard(model, kernels=None)


def by_hand(model):
    for layers in model.to(DEVICE).modules():
        if isinstance(layers, nn.ModuleList):
            for layer in layers:
                fsdpc.fully_shard(layer)
    return fsdpc.fully_shard(model)


both_ways = pytest.mark.parametrize("way", [one_liner, by_hand])


def lora_config(**config):
    import peft

    defaults = dict(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.LoraConfig(task_type="CAUSAL_LM", **defaults | config)


def lora(seed=1, base=llama, names=("default",), **config):
    import peft

    model = built(base)
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, lora_config(**config), names[0])
    for name in names[1:]:
        model.add_adapter(name, lora_config(**config))
    return model


def check_same_weights(model, expected):
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(whole(found), wanted.detach().cpu())


def merged(folder, way, unload, **config):
    pair = Pair(lambda: (lora(**config), models.language_loss), compile=way).train(steps=1)
    model, expected = unload(pair.model), unload(pair.oracle)
    fsdpc.save_pretrained(model, folder / "out")
    publish(expected, folder / "plain")
    torch.testing.assert_close(tensors_in(folder / "out"), tensors_in(folder / "plain"))
    again = type(expected).from_pretrained(folder / "out")
    assert again.config.tie_word_embeddings == expected.config.tie_word_embeddings
    fsdpc.load_pretrained(model, folder / "out")
    check_same_outputs(model, again)
    with pytest.raises(ValueError, match="would hold no tensors. Save the model that merge_and"):
        fsdpc.save_pretrained(pair.model, folder / "empty")
    assert not list(folder.glob("empty/*.safetensors"))


def merge(model):
    return model.merge_and_unload()


def merge_safely(model):
    return model.merge_and_unload(safe_merge=True)


def unload(model):
    return model.unload()


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("way", "how", "config"),
    [
        pytest.param(one_liner, merge, {}, id="merge"),
        pytest.param(by_hand, merge, {}, id="merge by hand"),
        pytest.param(shard, merge, {"modules_to_save": ["lm_head"]}, id="untied head"),
        pytest.param(by_hand, merge_safely, {"target_modules": ["embed_tokens"]}, id="embedding"),
        pytest.param(by_hand, unload, {"modules_to_save": ["lm_head"]}, id="unload"),
        pytest.param(one_liner, merge, {"use_dora": True}, id="dora"),
        pytest.param(one_liner, merge, {"base": gpt2, "target_modules": ["c_attn"]}, id="conv1d"),
    ],
)
def test_an_unloaded_model_is_exported_whole(ranks, tmp_path, way, how, config):
    ranks(2).run(merged, tmp_path, way, how, **config)


def parts(folder, way):
    expected = built(models.Net)
    model = way(copy.deepcopy(expected))
    for path in ("blocks.1", "blocks.1.up"):
        part = getattr(model, "_orig_mod", model).get_submodule(path)
        fsdpc.save_pretrained(part, folder / path)
        wanted = dict(expected.get_submodule(path).state_dict())
        torch.testing.assert_close(tensors_in(folder / path), wanted)
    with (
        mock.patch.object(models.Net, "state_dict", return_value={}),
        pytest.raises(ValueError, match="would hold no tensors"),
    ):
        fsdpc.save_pretrained(model, folder)


@both_ways
def test_a_part_of_a_model_is_exported_as_that_part(ranks, tmp_path, way):
    ranks(2).run(parts, tmp_path, way)


def adapters_again(folder, way, **config):
    expected = lora(**config)
    for param in expected.parameters():
        param.data += param.requires_grad * 0.1
    fsdpc.save_pretrained(way(copy.deepcopy(expected)), folder)
    model = way(lora(2, **config))
    fsdpc.load_pretrained(model, folder)
    check_same_weights(model, expected)


@both_ways
@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["lm_head"], "use_dora": True},
        {"names": ("default", "other")},
        {"names": ("task",), "target_modules": ["embed_tokens", "q_proj"]},
    ],
    ids=["default", "two", "named"],
)
def test_saved_adapters_load(ranks, tmp_path, way, config):
    ranks(2).run(adapters_again, tmp_path, way, **config)


def other_adapters(folder):
    import peft

    def injected(seed):
        return lora(seed).get_base_model()

    def added(seed):
        model = built(llama)
        torch.manual_seed(seed)
        model.add_adapter(lora_config())
        return model

    def prompt(seed):
        model, config = built(llama), dict(task_type="CAUSAL_LM", num_virtual_tokens=3)
        torch.manual_seed(seed)
        return peft.get_peft_model(model, peft.PromptTuningConfig(**config))

    for build in (injected, added, prompt):
        fsdpc.save_pretrained(one_liner(build(1)), out := folder / build.__name__)
        fsdpc.load_pretrained(model := one_liner(build(2)), out)
        check_same_weights(model, build(1))
        check_same_outputs(model, peft.PeftModel.from_pretrained(built(llama), out))
    first_rank(lambda: torch.save(lora().state_dict(), folder / "whole.pt"))
    fsdpc.load_pretrained(model := one_liner(lora(2)), folder / "whole.pt")
    check_same_weights(model, lora())
    fsdpc.save_pretrained(one_liner(nn.Sequential(lora())), folder / "inside")
    fsdpc.load_pretrained(model := one_liner(nn.Sequential(lora(2))), folder / "inside")
    check_same_weights(model, lora())


def test_adapters_of_other_kinds_load(ranks, tmp_path):
    ranks(2).run(other_adapters, tmp_path)


def adapters_that_do_not_fit(folder):
    publish(built(llama), folder / "base")
    publish(lora(), saved := folder / "saved")
    publish(lora(names=("a", "b")), folder / "two")
    model = on_meta(lambda: lora(2, init_lora_weights=True))
    for each, source, message in [
        (one_liner(llama()), saved, "holds only adapters, and the model has none"),
        (one_liner(lora(r=2)), saved, r"lora_A.weight is \[2, 16\] in the model but \[3, 16\]"),
        (one_liner(lora(lora_alpha=5)), saved, "lora_alpha is 5 in the model but 8"),
        (one_liner(lora(target_modules=["q_proj"])), saved, "the model has no .*up_proj"),
        (one_liner(lora(target_modules="all-linear")), saved, "k_proj.lora_A.weight is missing"),
        (one_liner(lora()), folder / "two", "adapters a, b, but the model's are default"),
        (model, saved, "Load the base model first"),
    ]:
        with pytest.raises(ValueError, match=message):
            fsdpc.load_pretrained(each, source)
    fsdpc.load_pretrained(model, folder / "base")
    fsdpc.load_pretrained(model, folder / "two/a")
    check_same_weights(model, lora())
    with pytest.raises(ValueError, match="holds adapters, which loading would apply on top"):
        fsdpc.save_pretrained(model.merge_and_unload(), saved)


def test_adapters_that_do_not_fit_are_refused(ranks, tmp_path):
    ranks(2).run(adapters_that_do_not_fit, tmp_path)


def own_saves(folder, way):
    import peft

    expected = built(llama)
    model = way(copy.deepcopy(expected))
    for each in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=r"Call fsdpc\.save_pretrained"):
            each.save_pretrained(folder / "refused")
    assert not (folder / "refused").exists()
    publish(model, folder / "given", state_dict=expected.state_dict())
    check_same_outputs(model, type(expected).from_pretrained(folder / "given"))
    if DEVICE == "cpu":  # gloo lacks DTensor's collectives on a GPU
        model = way(lora())
        model.save_pretrained(folder / "peft", is_main_process=dist.get_rank() == 0)
        dist.barrier()
        check_same_outputs(model, peft.PeftModel.from_pretrained(built(llama), folder / "peft"))


@both_ways
def test_a_models_own_save_works_or_names_ours(ranks, tmp_path, way):
    ranks(2).run(own_saves, tmp_path, way)


def saved_alone(folder):
    model = one_liner(lora())
    with pytest.raises(RuntimeError, match="save_pretrained, which needs every rank"):
        models.language_loss(model, 0) if dist.get_rank() else model.save_pretrained(folder)


def test_pefts_save_on_one_rank_alone_is_noticed(ranks, tmp_path):
    ranks(2).run(saved_alone, tmp_path)


def pickled_shards(folder, way):
    expected, rank = built(models.Net), dist.get_rank()
    torch.save(way(copy.deepcopy(expected)).state_dict(), folder / f"{rank}.pt")
    dist.barrier()
    model = way(built(models.Net, 1))
    with pytest.raises(ValueError, match="only one rank's shard"):
        fsdpc.load_pretrained(model, folder / "0.pt")
    with pytest.raises(RuntimeError, match=f"is rank {1 - rank}'s shard, and this is rank {rank}"):
        model.load_state_dict(torch.load(folder / f"{1 - rank}.pt"))
    model.load_state_dict(torch.load(folder / f"{rank}.pt"))
    check_same_weights(model, expected)


@both_ways
def test_a_pickled_state_dict_loads_only_on_its_own_rank(ranks, tmp_path, way):
    ranks(2).run(pickled_shards, tmp_path, way)


def formats(folder, way):
    expected = built(llama)
    state = {key: value.clone() for key, value in expected.state_dict().items()}

    def renamed(old, new):
        return {key.replace(old, new, 1): value for key, value in state.items()}

    def write():
        save_file(renamed("", "_orig_mod."), folder / "compiled.safetensors")
        save_file(renamed("", "module._orig_mod."), folder / "ddp.safetensors")
        torch.save(renamed(".mlp", "._checkpoint_wrapped_module.mlp"), folder / "inner.pt")
        torch.save(renamed(".1.", ".1._orig_mod.module."), folder / "misnamed.safetensors")
        torch.save(state, folder / "old.bin", _use_new_zipfile_serialization=False)
        torch.save({k: v.t().contiguous().t() for k, v in state.items()}, folder / "strided.pt")
        for name in ("bin", "parts"):
            (folder / name).mkdir()
        torch.save(expected.state_dict(), folder / "bin/pytorch_model.bin")
        where = {key: f"{index % 2}.bin" for index, key in enumerate(state)}
        for file in set(where.values()):
            torch.save({k: state[k] for k in state if where[k] == file}, folder / "parts" / file)
        index = folder / "parts/pytorch_model.bin.index.json"
        index.write_text(json.dumps({"weight_map": where}), encoding="utf-8-sig")

    first_rank(write)
    model = way(llama())
    for source in sorted(folder.iterdir()):
        model.to_empty(device=DEVICE)
        fsdpc.load_pretrained(model, source)
        check_same_weights(model, expected)


@both_ways
def test_wrapped_keys_and_torch_files_load(ranks, tmp_path, way):
    ranks(2).run(formats, tmp_path, way)


def test_a_child_called_module_is_not_taken_for_a_wrapper():
    names = ["module.w", "w", "a.module.w"]
    keys = ["module.module.w", "_orig_mod.w", "a.w"]
    assert without_wrappers(keys, names) == dict(zip(names, keys, strict=True))
    assert without_wrappers(["module.w", "w"], ["w"]) == {"module.w": "module.w", "w": "w"}
    with pytest.raises(ValueError, match="both module.w and _orig_mod.w for w"):
        without_wrappers(["module.w", "_orig_mod.w"], ["w"])


def eight_bits(folder):
    def build(value):
        model = nn.Linear(2, 2)
        for name in ("float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz"):
            model.register_buffer(name, torch.full((3,), value).to(getattr(torch, name)))
        return model

    first_rank(lambda: save_file(build(4.0).state_dict(), folder / SINGLE))
    model = one_liner(build(1.0))
    for _ in range(2):
        fsdpc.load_pretrained(model, folder)
        assert [each.float().tolist() for each in model.buffers()] == [[4.0] * 3] * 3
        fsdpc.save_pretrained(model, folder)


def test_every_eight_bit_float_loads_and_saves(ranks, tmp_path):
    ranks(2).run(eight_bits, tmp_path)


def raw(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def floats(start):
    return {"dtype": "F32", "shape": [2], "data_offsets": [start, start + 8]}


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *[(name, POINTER, "git lfs pull") for name in (SINGLE, INDEX, "pytorch_model.bin")],
        *[(name, b"\n<!DOCTYPE html><html>", "HTML") for name in (SINGLE, INDEX)],
        *[(name, b"", "it is empty") for name in (SINGLE, INDEX)],
        (SINGLE, b"GGUF\3\0\0\0", "GGUF"),
        (SINGLE, b"Entry not found", "neither safetensors nor"),
        (SINGLE, raw({}), "holds no tensors"),
        (SINGLE, raw({"a": floats(0), "b": floats(4)}, bytes(12)), "damaged.*offset"),
        (SINGLE, (10**9).to_bytes(8, "little") + b"{", "1,000,000,000 bytes.* is 100,000,000"),
        (INDEX, b"[" * 10**5, "not a JSON object"),
        (INDEX, b'{"weight_map": {}}', "no weight_map"),
        ("pytorch_model.bin", b"PK\3\4cut short", "truncated or damaged torch.save"),
        ("pytorch_model.bin", nn.Linear(1, 1), "holds torch.nn.*Linear.* state_dict"),
        ("pytorch_model.bin", {"model": {"w": torch.ones(1)}}, "dicts under model"),
        ("pytorch_model.bin", [torch.ones(1)], "of a list"),
        ("pytorch_model.bin", {"w": torch.ones(1, device="meta")}, "w is on 'meta'"),
        (".metadata", b"", "torch.distributed.checkpoint.load"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_weights_is_named(tmp_path, name, content, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        torch.save(content, tmp_path / name)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        open_checkpoint(tmp_path)


def test_a_long_index_or_header_is_refused_unread(tmp_path):
    (tmp_path / INDEX).touch()
    os.truncate(tmp_path / INDEX, 10**10)
    with pytest.raises(ValueError, match="10,000,000,000 bytes, and the limit is 100,000,000"):
        open_checkpoint(tmp_path)
    torch.save(tensors := {"w": torch.ones(1)}, tmp_path / "w.pt")
    with mock.patch.object(files, "HEADER_BYTES", 20):
        with pytest.raises(ValueError, match="its header has .* the limit is 20"):
            open_checkpoint(tmp_path / "w.pt")
        with pytest.raises(ValueError, match="the limit is 20"):
            files.create(tmp_path / SINGLE, tensors)


def assigned(way):
    pair = Pair(lambda: models.llama(layers=1), compile=way).train(steps=1)
    state = {key: value.clone() for key, value in pair.model.state_dict().items()}
    pair.model.load_state_dict(state, assign=True)
    with pytest.raises(RuntimeError, match="lm_head.weight was tied to .* Tie them again"):
        pair.backward()
    pair.model.tie_weights()
    pair.optimizer, pair.oracle_optimizer = (sgd(m.parameters()) for m in (pair.model, pair.oracle))
    pair.train(steps=2)


@both_ways
def test_a_tie_that_assign_cut_trains_once_it_is_tied_again(ranks, way):
    ranks(2).run(assigned, way)


class Late(models.Net):
    used = 2

    def forward(self, x):
        for block in self.blocks[: self.used]:
            x = block(x)
        return self.head(x)


def resumed(folder, way, kind, **settings):
    def optimizer(parameters):
        return kind(parameters, lr=0.01, **settings)

    pair = Pair(lambda: (Late(), models.square_loss), optimizer, way).train(steps=2)
    weights, moments = get_state_dict(pair.model, pair.optimizer)
    dcp.save({"model": weights, "optim": moments}, checkpoint_id=folder)
    assert len(pair.optimizer.state) == len(pair.oracle_optimizer.state)

    model = pair.model = way(Late())
    fresh = pair.optimizer = optimizer(model.parameters())
    weights, moments = get_state_dict(model, fresh)
    dcp.load(state := {"model": weights, "optim": moments}, checkpoint_id=folder)
    set_state_dict(model, fresh, model_state_dict=state["model"], optim_state_dict=state["optim"])
    with mock.patch.object(Late, "used", 3):
        pair.train(steps=2)


@pytest.mark.sampled(2)
@both_ways
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(torch.optim.AdamW, {}), (torch.optim.NAdam, {}), (torch.optim.SGD, {"momentum": 0.9})],
    ids=["AdamW", "NAdam", "SGD"],
)
def test_a_layer_that_was_never_used_resumes_as_new(ranks, tmp_path, way, kind, settings):
    ranks(2).run(resumed, tmp_path, way, kind, **settings)
