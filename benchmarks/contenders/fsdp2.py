"""FSDP2, as it comes and as a fair peer. On a GPU the two are the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.contenders.names import Setting
from benchmarks.contenders.streams import Streams
from benchmarks.contenders.trainers import BF16, Trainer, offload_policy
from benchmarks.harness.jobs import Job
from benchmarks.harness.models import Batch, data_mesh, layers_of


class Fsdp2(Trainer):
    def __init__(self, model: nn.Module, job: Job, setting: Setting) -> None:
        cluster = job.cluster
        on_gloo = cluster.device == "cpu" and cluster.world > 1 and not cluster.fake
        threaded = setting.fair and on_gloo
        # Groups of their own let the embedding and the head overlap, where anything does.
        ends_apart = (threaded or cluster.device == "cuda") and not job.workload.tied
        mesh = data_mesh(model, cluster.device)
        units = _shard(model, mesh, job, setting, ends_apart)
        # A GPU's host runs ahead, which starts each gather a layer early. A CPU has to be told.
        if ahead := 2 if setting.tuned else int(threaded):
            for index, unit in enumerate(units):
                unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + ahead])
        if threaded and ends_apart:
            model.get_input_embeddings().set_unshard_in_backward(False)  # it reads no weight there
        self._streams = Streams(model, mesh, reductions_in_flight=ahead) if threaded else None
        self._tuned, self._syncing = setting.tuned, True
        self._joined = setting.joined
        super().__init__(model, job)

    def forward_backward(self, batches: list[Batch]) -> Tensor:
        if self._joined:
            batches = [{key: torch.cat([each[key] for each in batches]) for key in batches[0]}]
        return super().forward_backward(batches)

    @contextmanager
    def microbatch(self, last: bool) -> Iterator[None]:
        if self._tuned and last != self._syncing:  # each call walks the whole model
            self._syncing = last
            self.model.set_requires_gradient_sync(last)
            self.model.set_reshard_after_backward(last)
            self.model.set_is_last_backward(last)
        yield
        if self._streams:
            self._streams.after_backward(last)


def _shard(
    model: nn.Module, mesh: DeviceMesh, job: Job, setting: Setting, ends_apart: bool
) -> list[nn.Module]:
    """The sharded modules, in the order in which forward enters them."""
    common = {
        "mesh": mesh,
        "mp_policy": BF16 if job.workload.bf16 else MixedPrecisionPolicy(),
        "offload_policy": offload_policy(replace(job, offload=job.offload or setting.offloads)),
    }
    if setting.frozen_whole:
        common["ignored_params"] = {each for each in model.parameters() if not each.requires_grad}
    first = [model.get_input_embeddings()] * ends_apart + layers_of(model)
    last = [model.get_output_embeddings()] * ends_apart
    for unit in first:
        fully_shard(unit, reshard_after_forward=not setting.tuned, **common)
    # Backward starts with these weights, so resharding them would gain nothing.
    for unit in (*last, model):
        fully_shard(unit, reshard_after_forward=False, **common)
    return [model, *first, *last]
