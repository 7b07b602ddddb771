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
from tests.integrations.launching import run, run_alone
from tests.integrations.test_run import SCRIPTS, export, unet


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


@pytest.mark.sampled(3)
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
    for name in ("laid out", "resumed"):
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


def alone_with(action):
    from accelerate import Accelerator

    with launched():
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        fsdpc.prepare(accelerator, EAGER)
        plain, model = jobs.model(), accelerator.prepare(jobs.model())
        weight, expected = model.lm_head.weight, plain.lm_head.weight.detach()
        with torch.no_grad():
            if dist.get_rank() == 1 and action == "reads":
                assert torch.equal(torch.zeros_like(expected) + weight, expected)  # not in bf16
                assert weight.tolist() == expected.tolist()
            if dist.get_rank() == 1 and action == "generates":
                assert (
                    model.generate(torch.tensor([[3, 4]]), min_length=5, max_length=5).numel() == 5
                )
            if dist.get_rank() == 1 and action == "copies shards":
                with pytest.raises(RuntimeError, match="Only some ranks copied.*embed_tokens"):
                    weight.copy_(weight * 2)
            if dist.get_rank() == 1 and action == "copies a list":
                torch._foreach_copy_(
                    [weight, model.model.norm.weight], [2 * expected, torch.ones(16)]
                )
            if action == "edits":
                with pytest.raises(RuntimeError, match="only some ranks have changed"):
                    if dist.get_rank() == 1:
                        weight.mul_(1).tolist()
                    accelerator.wait_for_everyone()
        accelerator.wait_for_everyone()
        assert torch.equal(weight.full_tensor(), expected * (1 + (action == "copies a list")))


@pytest.mark.parametrize(
    "action", ["reads", "generates", "copies shards", "copies a list", "edits"]
)
def test_one_rank_alone(ranks, action):
    ranks(2).run(alone_with, action)
