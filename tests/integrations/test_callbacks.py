"""A trainer's own loop, around callbacks and lines that run on the first rank alone."""

import torch
from transformers import TrainerCallback

import fsdpc
from tests.integrations import jobs
from tests.integrations.jobs import EAGER, launched
from tests.support.ranks import DEVICE


def sample(model):
    prompt = torch.tensor([[2, 3]], device=DEVICE)
    return model.generate(prompt, max_new_tokens=2, do_sample=False).tolist()


class Sampling(TrainerCallback):
    def __init__(self):
        self.samples = []

    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            self.samples.append(sample(model))

    on_evaluate = on_epoch_end = on_step_end


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(jobs.examples(72, 0))


def sample_alone(folder, is_sharded, resume=None):
    changes = dict(max_steps=3, save_steps=1, eval_strategy="steps", eval_steps=2)
    with launched():
        trainer = jobs.plain(folder, logging_steps=3 if resume else 1, **changes)
        trainer.train_dataset = Stream()
        trainer.args.average_tokens_across_devices = not resume  # which would serve too
        trainer.add_callback(callback := Sampling())
        if is_sharded:
            fsdpc.prepare(trainer, EAGER)
        trainer.train(resume)
        if trainer.is_world_process_zero():
            callback.samples.append(sample(trainer.model))
        trainer.save_model(f"{folder}/final")
        return callback.samples


def test_the_first_rank_generates_in_callbacks_and_before_the_last_save(ranks, tmp_path):
    [expected] = ranks(1).run(sample_alone, tmp_path / "alone", False)
    assert ranks(2).run(sample_alone, tmp_path / "a", True, timeout=90) == [expected, []]
    assert (tmp_path / "a/final/model.safetensors").exists()
    resume = str(tmp_path / "a/checkpoint-1")
    found, _ = ranks(2).run(sample_alone, tmp_path / "b", True, resume, timeout=90)
    assert len(found) == len(expected) - 1
