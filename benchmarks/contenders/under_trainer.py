"""fsdpc under transformers' Trainer, whose loop is paused after each step to take turns."""

import os
import queue
import tempfile
import threading
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from benchmarks.contenders.names import fsdpc_options
from benchmarks.contenders.trainers import Fsdpc, Trainer
from benchmarks.harness.jobs import Job
from benchmarks.harness.models import Batch, build_batches

_MOST_STEPS = 200


class UnderTrainer(Fsdpc):
    """A step includes the data loader, the scheduler and the log, but no clipping."""

    def __init__(self, name: str, model: nn.Module, job: Job, microbatches: int) -> None:
        import fsdpc

        fsdpc.runtime.model.sharding.ranks.COORDINATORS.clear()
        world, cpu = job.cluster.world, torch.device("cpu")
        Trainer.__init__(self, model, job)
        defaults = {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "LOCAL_RANK": dist.get_rank()}
        for name, value in (defaults | {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}).items():
            os.environ.setdefault(name, str(value))
        by_rank = [build_batches(job.workload, microbatches, rank, cpu) for rank in range(world)]
        in_order = (each for turn in zip(*by_rank, strict=True) for each in turn)
        rows = [{"input_ids": row, "labels": row} for each in in_order for row in each["input_ids"]]
        self._folder = tempfile.TemporaryDirectory()
        arguments = dict(
            output_dir=self._folder.name,
            use_cpu=job.cluster.device == "cpu",
            bf16=job.workload.bf16,
            per_device_train_batch_size=job.workload.batch,
            gradient_accumulation_steps=microbatches,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            max_grad_norm=0.0,
            logging_steps=1,
            save_strategy="no",
        )
        build = _sft_trainer if name == "fsdpc-sft" else _trainer
        trainer = build(model, arguments, rows * _MOST_STEPS, optimizers=(self.optimizer, None))
        options = fsdpc_options(name, job.workload.budget)
        fsdpc.prepare(trainer, options | ({"kernels": "eager"} if job.eager else {}))
        self._pause = _Pause()
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.add_callback(self._pause)
        threading.Thread(target=self._pause.run, args=[trainer], daemon=True).start()

    def step(self, batches: list[Batch]) -> Tensor:
        self._pause.go.release()
        if isinstance(loss := self._pause.losses.get(), Exception):
            raise loss
        return torch.tensor(loss)


def _trainer(model: nn.Module, arguments: dict[str, Any], rows: list[Batch], **rest: Any) -> Any:
    given = transformers.TrainingArguments(**arguments)
    return transformers.Trainer(model, given, train_dataset=rows, **rest)


def _sft_trainer(
    model: nn.Module, arguments: dict[str, Any], rows: list[Batch], **rest: Any
) -> Any:
    """With TRL's defaults, which include gradient checkpointing and its metrics of the logits."""
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in rows]})
    given = trl.SFTConfig(**arguments)
    return trl.SFTTrainer(model, given, train_dataset=data, processing_class=tokenizer, **rest)


class _Pause(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.go = threading.Semaphore(0)
        self.losses: queue.Queue[float | Exception] = queue.Queue()

    def run(self, trainer: transformers.Trainer) -> None:
        self.go.acquire()
        try:
            trainer.train()
        except Exception as error:
            self.losses.put(error)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self.losses.put(logs["loss"])
        self.go.acquire()
