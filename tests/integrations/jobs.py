"""Trainers' scripts. Each runs as it is in one plain process, and with one more line on ranks."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist

import fsdpc
from fsdpc.runtime.model.interceptor import model_state_for
from tests.support.models import llama
from tests.support.oracle import traffic, whole
from tests.support.ranks import DEVICE

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(35))]
ROWS = 6  # in one microbatch of all ranks together
EAGER = {"kernels": "eager"}


@contextlib.contextmanager
def launched(traces=False):
    """What torchrun would have set.

    Tracing takes most of a job's time, so Dynamo is off unless it is the point.
    """
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    if DEVICE == "cuda":  # ranks that share a GPU pose as hosts of their own
        variables["LOCAL_RANK"] = str(torch.cuda.current_device())
    variables |= dict(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    with (
        mock.patch.dict(os.environ, variables if size != "1" else {}),
        torch.compiler.set_stance("default" if traces else "force_eager"),
    ):
        try:
            yield
        finally:
            forget_accelerators()


def forget_accelerators():
    """Accelerate keeps its state for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def model(seed=0):
    torch.manual_seed(seed)
    return llama(2, pad_token_id=0, eos_token_id=1, bos_token_id=None)[0]


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=generator).tolist()
    drawn = (torch.randint(2, len(WORDS), (length,), generator=generator) for length in lengths)
    return ["".join(f"{WORDS[each]} " for each in ids) for ids in drawn]


def examples(count, seed):
    """Rows with different numbers of labels, so that a mean of means would be wrong."""
    ids = torch.randint(2, len(WORDS), (count, 8), generator=torch.Generator().manual_seed(seed))
    labels = ids.masked_fill(torch.arange(8) < ids[:, :1] % 5, -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def settings(folder, **changes):
    return (
        dict(output_dir=str(folder), use_cpu=DEVICE == "cpu", report_to=[], disable_tqdm=True)
        | dict(per_device_train_batch_size=ROWS // dist.get_world_size(), max_steps=6, bf16=False)
        | dict(gradient_accumulation_steps=2, learning_rate=1e-2, adam_epsilon=1e-4)
        | dict(weight_decay=0.1, max_grad_norm=0.5, save_steps=3, logging_steps=1)
        | changes
    )


def plain(folder, net=None, kind=None, **changes):
    from transformers import Trainer, TrainingArguments

    def metrics(found):
        return {"rows": len(found.predictions), "logits": float(abs(found.predictions).mean())}

    args = TrainingArguments(**settings(folder, per_device_eval_batch_size=2, **changes))
    data = dict(train_dataset=examples(72, 0), eval_dataset=examples(7, 1))
    net = model() if net is None else net
    return (kind or Trainer)(net, args, compute_metrics=metrics, **data)


def sft(folder, peft_config=None, **changes):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data, args = (
        Dataset.from_dict({"text": sentences(72, 0)}),
        SFTConfig(**settings(folder, **changes)),
    )
    return SFTTrainer(
        model(), args, train_dataset=data, processing_class=tokenizer(), peft_config=peft_config
    )


def lora(folder, **changes):
    from peft import LoraConfig

    return sft(folder, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]), **changes)


def dpo(folder, **changes):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    columns = ("prompt", "chosen", "rejected")
    data = Dataset.from_dict({name: sentences(72, seed) for seed, name in enumerate(columns)})
    args = DPOConfig(**settings(folder, **changes))
    return DPOTrainer(model(), model(1), args, train_dataset=data, processing_class=tokenizer())


def grpo(folder, **changes):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions, **_):
        return [float(each.count("1")) for each in completions]

    data = Dataset.from_dict({"prompt": sentences(24, 0)})
    args = GRPOConfig(**settings(folder, num_generations=3, max_completion_length=4, **changes))
    return GRPOTrainer(model(), reward, args, train_dataset=data, processing_class=tokenizer())


def weights(net):
    sharded = model_state_for(net) is not None
    found = net.named_parameters()
    return {name: (whole(p) if sharded else p.detach().cpu()).numpy() for name, p in found}


def train(build, folder, options=EAGER, resume=None, traces=False, explains=False, **changes):
    """With `options=None` fsdpc has no part in it."""
    from transformers import TrainerCallback

    class LastStep(TrainerCallback):
        def on_step_begin(self, *_, **__):
            seen.bytes = 0
            seen.requests.clear()

        def on_step_end(self, *_, **__):
            if state := model_state_for(trainer.model):
                result.update(wire=seen.wire(state), requests=list(seen.requests))
                result.update(text=str(fsdpc.explain(trainer.model)) if explains else "")

    result = {}
    with launched(traces), traffic() as seen:
        trainer = build(folder, **changes)
        if options is not None:
            fsdpc.prepare(trainer, options)
        trainer.add_callback(LastStep())
        trainer.train(resume_from_checkpoint=resume and str(resume))
        trainer.save_model(f"{folder}/final")
        return result | {"weights": weights(trainer.model), "log": trainer.state.log_history}


def assert_same(found, expected, tolerance=2e-5):
    assert list(found) == list(expected)
    for name in found:
        torch.testing.assert_close(
            found[name], expected[name], atol=tolerance, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )


def logged(result, key):
    return [entry[key] for entry in result["log"] if key in entry]
