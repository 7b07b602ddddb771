"""TRL's `SFTTrainer` with its defaults, on ragged batches."""

import random

import pytest
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import fsdpc
from fsdpc.runtime.model.interceptor import model_state_for
from tests.cuda.jobs import FIRST_STEADY, STEPS, assert_no_stalls, load
from tests.support.cuda import checkpoints
from tests.support.cuda.rank import DEVICE
from tests.support.cuda.steps import counting
from tests.support.jamming import always_jam


def texts(count):
    chance = random.Random(0)
    return Dataset.from_dict({"input_ids": [[2] * chance.randint(50, 900) for _ in range(count)]})


def train(model, folder, peft_config=None, **settings):
    """Also the budget after each step."""
    args = SFTConfig(str(folder), max_steps=STEPS, disable_tqdm=True, **settings)
    data = dict(train_dataset=texts(1500), eval_dataset=texts(100))
    trainer = SFTTrainer(model, args, peft_config=peft_config, **data)
    fsdpc.prepare(trainer)
    budgets = []

    def note_budget():
        cache = model_state_for(trainer.model).scheduler.latest
        budgets.append(cache.plan(cache.key).limit)

    with counting(note_budget) as steps:
        trainer.train()
    assert len(steps) == STEPS
    assert_no_stalls(steps[FIRST_STEADY:])
    assert max(step.peak for step in steps) <= min(budgets)
    assert max(budgets) == pytest.approx(min(budgets), rel=0.001)
    longest = max(step.peak for step in steps[FIRST_STEADY:])
    assert fsdpc.explain(trainer.model).peak_bytes == pytest.approx(longest, rel=0.05)
    return trainer


def test_llama_8b(tmp_path):
    folder = checkpoints.write(tmp_path / "llama", checkpoints.LLAMA_8B)
    trainer = train(load(folder, device_map=DEVICE), tmp_path, save_strategy="no")
    assert sum(each.numel() for each in trainer.model.parameters()) > 8e9


def test_adapters_with_accumulation_evaluation_and_a_checkpoint(llama, tmp_path):
    adapters = LoraConfig(r=8, target_modules="all-linear")
    # An optimizer's checkpoint needs real peers, which test_launch.py has.
    trainer = train(llama, tmp_path, adapters, gradient_accumulation_steps=2, save_only_model=True)
    assert "eval_loss" in trainer.evaluate()
    assert (tmp_path / f"checkpoint-{STEPS}/adapter_model.safetensors").is_file()


def test_a_jammed_loop(llama, tmp_path):
    with always_jam():
        trainer = train(llama, tmp_path, gradient_accumulation_steps=4, save_strategy="no")
    assert "layer by layer, in groups of 4" in str(fsdpc.explain(trainer.model))
