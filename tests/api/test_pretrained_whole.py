"""A save holds all that a model has learnt, and a load changes nothing else, or they raise."""

from unittest import mock

import pytest
import torch
from torch import nn

import fsdpc
from fsdpc.pretrained.load import load_weights
from tests.api.test_pretrained import built, first_rank, llama
from tests.api.test_pretrained_files import check_same_weights, lora, lora_config, one_liner
from tests.support.oracle import whole


def inject_and_train_the_head(folder):
    from peft import inject_adapter_in_model

    def injected(seed):
        model = built(lambda: llama(tie_word_embeddings=False), seed)
        inject_adapter_in_model(lora_config(), model).lm_head.requires_grad_(True)
        return model

    fsdpc.save_pretrained(one_liner(injected(0)), folder)
    fsdpc.load_pretrained(again := one_liner(injected(1)), folder)
    check_same_weights(again, injected(0))
    biased = built(lambda: llama(mlp_bias=True))
    fsdpc.save_pretrained(
        one_liner(inject_adapter_in_model(lora_config(bias="all"), biased)), folder / "b"
    )
    assert (folder / "b/adapter_model.safetensors").exists()


def test_a_base_that_trains_beside_injected_adapters_is_saved(ranks, tmp_path):
    ranks(2).run(inject_and_train_the_head, tmp_path)


def load_across_schemes(folder):
    first_rank(lambda: built(llama).save_pretrained(folder / "base"))
    fsdpc.save_pretrained(pissa := one_liner(lora(init_lora_weights="pissa")), folder / "pissa")
    fsdpc.load_pretrained(pissa, folder / "pissa")
    with pytest.raises(ValueError, match="init_lora_weights is 'pissa' in only one"):
        fsdpc.load_pretrained(one_liner(lora()), folder / "pissa")
    with pytest.raises(ValueError, match="changes the base weights"):
        fsdpc.load_pretrained(pissa, folder / "base")


def test_an_adapter_that_changed_its_base_needs_that_base(ranks, tmp_path):
    ranks(2).run(load_across_schemes, tmp_path)


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = llama()
        self.rotary = self.lm.model.rotary_emb
        self.lm.rotary = self.rotary


def resume_with_an_edited_buffer(folder):
    fsdpc.save_pretrained(model := one_liner(built(TwoPaths)), folder)
    start, head = model.rotary.inv_freq.clone(), whole(model.lm.lm_head.weight)
    model.rotary.inv_freq /= 4
    load_weights(model, folder, resumes=True)
    assert torch.equal(model.rotary.inv_freq, start / 4)
    fsdpc.load_pretrained(model, folder)
    assert torch.equal(model.rotary.inv_freq, start)
    assert torch.equal(whole(model.lm.lm_head.weight), head)


def test_resuming_keeps_a_buffer_that_no_checkpoint_holds(ranks, tmp_path):
    ranks(2).run(resume_with_an_edited_buffer, tmp_path)


class Remembers(nn.Linear):
    def get_extra_state(self):
        return {"temperature": 0.3}


def save_extra_state(folder):
    with pytest.raises(ValueError, match="_extra_state is a dict"):
        fsdpc.save_pretrained(one_liner(Remembers(4, 4)), folder)


def test_state_that_is_no_tensor_is_refused(ranks, tmp_path):
    ranks(2).run(save_extra_state, tmp_path)


def load_extra_state(path):
    with pytest.raises(ValueError, match="_extra_state is no tensor.*load_state_dict"):
        fsdpc.load_pretrained(one_liner(Remembers(4, 4)), path)


def test_a_load_skips_no_extra_state(ranks, tmp_path):
    torch.save(Remembers(4, 4).state_dict(), path := tmp_path / "model.pt")
    ranks(2).run(load_extra_state, path)


def save_in_parts(folder):
    model = one_liner(nn.Linear(4, 4))
    with mock.patch("fsdpc.pretrained.folder.FILE_BYTES", 1):
        fsdpc.save_pretrained(model, folder)


def test_a_new_folders_parts_have_the_usual_names(ranks, tmp_path):
    ranks(2).run(save_in_parts, tmp_path)
    names = sorted(each.name for each in tmp_path.glob("*.safetensors"))
    assert names == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
