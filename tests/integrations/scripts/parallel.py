"""A `Trainer` on a model that transformers or Accelerate lays out. Its argument is JSON."""

import json
import sys

from accelerate import ParallelismConfig
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

from tests.integrations import jobs

job = json.loads(sys.argv[1])
layout = job.get("transformers") and DistributedConfig(**job["transformers"])
model = AutoModelForCausalLM.from_pretrained(job["model"], distributed_config=layout)
settings = jobs.settings(job["folder"], max_steps=4, save_steps=2)
settings["per_device_train_batch_size"] = job["rows"]
settings["parallelism_config"] = job.get("accelerate") and ParallelismConfig(**job["accelerate"])
trainer = Trainer(model, TrainingArguments(**settings), train_dataset=jobs.examples(72, 0))
trainer.train(job.get("resume"))
trainer.save_model()
model.save_pretrained(job["folder"] + "/own")
if "mesh" in job:
    meshes = {each.device_mesh.shape for each in model.parameters()}
    assert tuple(job["mesh"]) in meshes, meshes
