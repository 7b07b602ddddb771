"""sentence-transformers, diffusers, and the layouts of transformers and of Accelerate."""

import json
import time

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import fsdpc
from tests.integrations import jobs
from tests.integrations.jobs import EAGER, assert_same, launched
from tests.integrations.launching import in_new_ranks, run, run_alone
from tests.integrations.test_run import SCRIPTS, export, unet


@pytest.mark.sampled(0.3)
def test_a_real_sentence_model_trains_saves_resumes_and_reloads(tmp_path):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(name := "sentence-transformers/all-MiniLM-L6-v2")  # one download
    command = SCRIPTS / "sentences.py", name
    run_alone(*command, tmp_path / "1")
    run(2, *command, tmp_path / "2")
    run(3, *command, tmp_path / "3", tmp_path / "2/checkpoint-2")

    def results(folder):
        model = SentenceTransformer(str(tmp_path / folder))
        return model.state_dict() | {"embedding": model.encode("A cat.", convert_to_tensor=True)}

    def metric(folder):
        state = json.loads((tmp_path / folder / "checkpoint-4/trainer_state.json").read_text())
        return state["log_history"][-1]["eval_pearson_cosine"]

    expected = results("1/final")
    assert not torch.allclose(expected["embedding"], results("1/checkpoint-2")["embedding"])
    for folder in ("2/final", "2/checkpoint-4", "3/final"):
        assert_same(results(folder), expected, 1e-4)
    assert metric("2") == pytest.approx(metric("1"), abs=1e-3)


SIZES = dict(vocab_size=40, hidden_size=16, num_hidden_layers=2, num_attention_heads=4)
FAMILIES = {
    "llama": dict(intermediate_size=32),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, head_dim=4),
}


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("family", "size", "job"),
    [
        ("llama", 2, dict(transformers=dict(tp_size=2), rows=6, mesh=[1, 2])),
        ("llama", 4, dict(transformers=dict(tp_size=2, fsdp_size=2), rows=3, mesh=[2, 2])),
        ("llama", 2, dict(transformers=dict(fsdp_size=2), rows=3, mesh=[2])),
        ("qwen3_moe", 2, dict(transformers=dict(fsdp_size=2, ep_size=2), rows=3, mesh=[1, 2])),
        ("qwen3_moe", 2, dict(transformers=dict(tp_size=2, ep_size=2), rows=6, mesh=[1, 2])),
        (
            "llama",
            6,
            dict(accelerate=dict(dp_replicate_size=3, dp_shard_size=2), rows=1, mesh=[3, 2]),
        ),
    ],
    ids=str,
)
def test_layouts_match_one_process_and_resume_in_another(tmp_path, family, size, job):
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family], num_key_value_heads=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")

    def command(name, **job):
        folders = dict(model=str(tmp_path / "model"), folder=str(tmp_path / name))
        return SCRIPTS / "parallel.py", json.dumps(folders | job)

    run_alone(*command("alone", rows=6))
    run(size, *command("laid out", **job))
    run(3, *command("resumed", rows=2, resume=str(tmp_path / "laid out/checkpoint-2")))
    for name in ("laid out", "laid out/own", "resumed"):
        assert_same(export(tmp_path / name), export(tmp_path / "alone"))


def through_diffusers_files(folder):
    from diffusers import UNet2DModel

    with torch.device("meta"):
        model = UNet2DModel.from_config(UNet2DModel.load_config(folder / "unet"))
    model.compile(backend="fsdpc")
    fsdpc.load_pretrained(model, folder / "unet")
    fsdpc.save_pretrained(model, folder / "export")


def test_our_load_and_save_use_diffusers_files(ranks, tmp_path):
    model = unet(tmp_path)
    ranks(2).run(through_diffusers_files, tmp_path)
    assert_same(
        type(model).from_pretrained(tmp_path / "export").state_dict(), model.state_dict(), 0
    )


def with_a_slow_loader(folder):
    with launched():
        trainer = jobs.plain(folder, max_steps=4, save_strategy="no", gradient_accumulation_steps=1)
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: (
            time.sleep(0.3 * (dist.get_rank() == 1)) or collate(rows)
        )
        fsdpc.prepare(trainer, EAGER)
        trainer.train()
        return jobs.logged({"log": trainer.state.log_history}, "fsdpc/slowest_rank")


def test_a_trainer_logs_the_rank_whose_loader_sleeps(ranks, tmp_path):
    """The other ranks wait in the trainer's own collective, before fsdpc sees the step."""
    assert [each[-2:] for each in ranks(3).run(with_a_slow_loader, tmp_path)] == [[1, 1]] * 3


def saved(folder):
    return AutoModelForCausalLM.from_pretrained(folder).lm_head.weight.detach()


def reads(model, expected, **_):
    weight = model.lm_head.weight
    assert torch.equal(torch.zeros_like(expected) + weight, expected)  # not in bf16
    assert weight.tolist() == expected.tolist()


def generates(model, **_):
    assert model.generate(torch.tensor([[3, 4]]), min_length=5, max_length=5).numel() == 5


def copies_shards(model, **_):
    with pytest.raises(RuntimeError, match="Only some ranks copied.*embed_tokens"):
        model.lm_head.weight.copy_(model.lm_head.weight * 2)


def copies_a_list(model, expected, **_):
    torch._foreach_copy_([model.lm_head.weight] * 2, [expected.neg(), expected])


def saves(model, expected, folder):
    model.save_pretrained(folder)
    assert torch.equal(saved(folder), expected)


def casts_and_saves(model, expected, folder):
    saves(model.bfloat16(), expected.bfloat16(), folder)


def prepared():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    fsdpc.prepare(accelerator, EAGER)
    return accelerator, accelerator.prepare(jobs.model()), jobs.model().lm_head.weight.detach()


def alone_with(action, folder):
    with launched():
        accelerator, model, expected = prepared()
        with torch.no_grad():
            if dist.get_rank() == (action not in (saves, casts_and_saves)):
                action(model=model, expected=expected, folder=folder)
        assert accelerator.gather(torch.ones(1)).tolist() == [1, 1]
        assert action is casts_and_saves or torch.equal(
            model.lm_head.weight.full_tensor(), expected
        )


@pytest.mark.parametrize(
    "action", [reads, generates, copies_shards, copies_a_list, saves, casts_and_saves]
)
def test_one_rank_alone(ranks, tmp_path, action):
    ranks(2).run(alone_with, action, tmp_path)


def run_ahead(folder):
    with launched():
        accelerator, model, expected = prepared()
        with torch.no_grad():
            if accelerator.is_main_process:
                generates(model)
                saves(model, expected, folder)
            model.lm_head.weight.copy_(2 * expected)
            with accelerator.main_process_first():
                if accelerator.is_main_process:
                    saves(model, 2 * expected, folder)


def test_a_write_of_all_ranks_waits_for_one_that_still_saves(ranks, tmp_path):
    ranks(2).run(run_ahead, tmp_path)


def cannot_follow(change):
    with launched():
        accelerator, model, _ = prepared()
        with torch.no_grad(), pytest.raises(RuntimeError, match="only some ranks have changed"):
            if accelerator.is_main_process and change == "a merge":
                model.lm_head.weight.mul_(2).tolist()
            elif accelerator.is_main_process:
                model.half()(torch.tensor([[3, 4]]))
            accelerator.wait_for_everyone()


@pytest.mark.parametrize("change", ["a merge", "a cast"])
def test_a_change_that_the_others_cannot_follow_is_an_error_for_all(change):
    in_new_ranks(2, cannot_follow, change)
