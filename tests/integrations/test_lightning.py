"""Lightning's `ModelParallelStrategy`, with the compile in `configure_model`."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import fsdpc
from fsdpc.runtime.model.interceptor import model_state_for
from tests.support import models
from tests.support.oracle import whole
from tests.support.ranks import DEVICE

EPOCHS, STEPS, MICROBATCHES, CLIP = 3, 2, 2, 0.5  # the steps are those of one epoch


def build():
    torch.manual_seed(0)
    # A first step sums the two gradients of a tied weight in another order, so bits would differ.
    return models.llama(2, use_cache=True, tie_word_embeddings=False)[0]


def optimizer_for(model):
    # With this epsilon the size of the gradient matters, so a wrong mean or clip shows.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2)


def data():
    return models.tokens(0, batch=STEPS * MICROBATCHES * 2 * 2).cpu()


def one_process():
    model = build().to(DEVICE)
    optimizer = optimizer_for(model)
    for ids in EPOCHS * data().to(DEVICE).chunk(STEPS):
        model(input_ids=ids, labels=ids).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
    return model.cpu().state_dict()


def fit(folder, epochs, sharded_files=True, resume=None):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.unplanned = None, []

        def configure_model(self):
            if self.model is None:
                self.model = build()
                self.model.compile(backend="fsdpc", options={"kernels": "eager"})

        def configure_optimizers(self):
            return optimizer_for(self)

        def training_step(self, ids):
            return self.model(input_ids=ids, labels=ids).loss

        def on_train_batch_end(self, *_):
            self.unplanned.append(model_state_for(self.model).coordinator.unplanned_bytes)

    trainer = lightning.Trainer(
        strategy=ModelParallelStrategy(2, 1, save_distributed_checkpoint=sharded_files),
        plugins=TorchElasticEnvironment(),
        accelerator=DEVICE,
        devices=2,
        max_epochs=epochs,
        accumulate_grad_batches=MICROBATCHES,
        gradient_clip_val=CLIP,
        use_distributed_sampler=False,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    trainer.fit(module, DataLoader(data()[dist.get_rank() :: 2], batch_size=2), ckpt_path=resume)
    return module


def weights(module):
    return [whole(param) for param in module.parameters()]


def train_resume_and_export(folder):
    from transformers import AutoModelForCausalLM

    rank = str(dist.get_rank())
    launch = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ | launch)
        straight = fit(f"{folder}/shards", EPOCHS)
        # From a folder of shards, and then from a single file.
        fit(f"{folder}/whole", 2, False, f"{folder}/shards/epoch=0.ckpt")
        resumed = fit(f"{folder}/end", EPOCHS, False, f"{folder}/whole/epoch=1.ckpt")
    assert straight.unplanned[2 * MICROBATCHES - 1] == straight.unplanned[-1]
    assert len(resumed.unplanned) == STEPS * MICROBATCHES
    torch.testing.assert_close(weights(resumed), weights(straight), atol=0, rtol=0)
    fsdpc.save_pretrained(resumed.model, f"{folder}/export")
    exported = AutoModelForCausalLM.from_pretrained(f"{folder}/export")
    torch.testing.assert_close(exported.state_dict(), one_process())


@pytest.mark.sampled(0.5)
def test_it_trains_as_one_process_resumes_and_exports(ranks, tmp_path):
    ranks(2).run(train_resume_and_export, str(tmp_path))
