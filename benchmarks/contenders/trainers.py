"""The training step that all contenders share, and fsdpc's version of it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from benchmarks.contenders.names import CUDA_PATH, STOCK_REDUCE, fsdpc_options
from benchmarks.harness.jobs import Job
from benchmarks.harness.models import Batch
from benchmarks.harness.results import Forecast

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def offload_policy(job: Job) -> OffloadPolicy:
    return CPUOffloadPolicy(job.cluster.device == "cuda") if job.offload else OffloadPolicy()


def _targets(batch: Batch) -> int:
    return batch["labels"][:, 1:].numel()


class Trainer:
    def __init__(self, model: nn.Module, job: Job, weights: Iterable[Tensor] | None = None) -> None:
        self.model, self._by_tokens = model, job.workload.ragged
        self.optimizer = torch.optim.AdamW(
            [w for w in model.parameters() if w.requires_grad] if weights is None else weights,
            # Small enough that rounding does not grow into different losses within a race.
            lr=1e-5 if job.workload.bf16 else 1e-4,
            foreach=not job.fused,
            fused=job.fused,
        )

    def step(self, batches: list[Batch]) -> Tensor:
        """One whole step. The mean of what the ranks return is the mean loss."""
        loss = self.forward_backward(batches)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def forward_backward(self, batches: list[Batch]) -> Tensor:
        losses = []
        if self._by_tokens:  # a mean over all ranks' tokens, as the trainers take
            total = torch.tensor(sum(map(_targets, batches)), device=batches[0]["labels"].device)
            dist.all_reduce(total)
        for index, batch in enumerate(batches):
            with self.microbatch(last=index == len(batches) - 1):
                loss = self.loss(batch)
                if self._by_tokens:
                    loss = loss * (_targets(batch) * len(batches) * dist.get_world_size() / total)
                (loss if len(batches) == 1 else loss / len(batches)).backward()
            losses.append(loss.detach())
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    def loss(self, batch: Batch) -> Tensor:
        return self.model(**batch).loss

    def microbatch(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def forecast(self) -> Forecast | None:
        return None


class Fsdpc(Trainer):
    def __init__(self, name: str, model: nn.Module, job: Job, microbatches: int) -> None:
        import fsdpc  # here, so that the peers can race without it
        from benchmarks.contenders.cuda_path import cuda_path

        # Contenders share a process only to take turns. Each would count the others' memory.
        fsdpc.runtime.model.sharding.ranks.COORDINATORS.clear()
        options = fsdpc_options(name, job.workload.budget)
        options |= {"mp_policy": BF16} if job.workload.bf16 else {}
        options |= {"offload_policy": offload_policy(job)}
        options |= {"mesh": model.data_mesh} if job.workload.tensor_parallel > 1 else {}
        options |= {"kernels": "eager"} if job.eager else {}
        with cuda_path() if name == CUDA_PATH else nullcontext():
            super().__init__(torch.compile(model, backend="fsdpc", options=options), job)
        if name == STOCK_REDUCE:
            _use_stock_reduce(self.model)
        self._accumulate = None
        if microbatches > 1:
            self._accumulate = fsdpc.forward_backward(self.model, lambda m, b: m(**b).loss)

    def forward_backward(self, batches: list[Batch]) -> Tensor:
        if self._accumulate is None:
            return super().forward_backward(batches)
        return self._accumulate(batches, weights=_targets if self._by_tokens else None)

    def forecast(self) -> Forecast:
        import fsdpc

        report = fsdpc.explain(self.model)
        return Forecast(int(report.peak_bytes), int(report.wire_bytes), float(report.step_seconds))


def _use_stock_reduce(model: nn.Module) -> None:
    from fsdpc.runtime.comm.transport import PackedTransport
    from fsdpc.runtime.model.interceptor import require_model_state

    for link in require_model_state(model, "the ablation").coordinator.peers.comms.values():
        stock = PackedTransport(link.transport.group)
        link.transport.reduce = stock.reduce
