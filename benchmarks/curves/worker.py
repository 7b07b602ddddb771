"""One rank of the fine-tunes. No time is measured, but the planner's choice follows the times."""

import gc
import pickle
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fsdpc
from benchmarks.curves.job import EXACT, Curve, CurveJob
from benchmarks.harness.jobs import say
from benchmarks.harness.link import bytes_sent, shape
from benchmarks.harness.worker import start
from fsdpc.runtime.model.interceptor import require_model_state

_HELD_OUT = 4  # batches for each rank


def batches(job: CurveJob) -> Tensor:
    """This rank's, from the language reference that Python ships for `help()`."""
    # Topics repeat each other's paragraphs, which would then be trained on and held out too.
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    ids = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids)
    rows = ids.unfold(0, job.workload.seq, job.workload.seq)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    sizes = torch.Size((_HELD_OUT + job.steps, job.cluster.world, job.workload.batch))
    if sizes.numel() > len(rows):
        raise SystemExit(f"This needs {sizes.numel()} rows, and the text has {len(rows)}.")
    return rows[: sizes.numel()].unflatten(0, sizes)[:, dist.get_rank()]


def fine_tune(name: str, job: CurveJob, data: Tensor) -> Curve:
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32, use_cache=False)
    options = {"kernels": "eager", "gather_dtype": None if name == EXACT else name}
    model = torch.compile(model.train(), backend="fsdpc", options=options)
    optimizer = torch.optim.AdamW(model.parameters(), job.learning_rate, fused=True)
    curve, held_out = Curve(name), data[:_HELD_OUT].flatten(0, 1)

    def evaluate() -> None:
        with torch.no_grad():
            curve.held_out.append(_mean(model(input_ids=held_out, labels=held_out).loss))

    evaluate()
    for number, ids in enumerate(data[_HELD_OUT:], start=1):
        before = bytes_sent() or 0  # before the barrier, as another rank may leave it first
        dist.barrier()
        loss = model(input_ids=ids, labels=ids).loss
        curve.rounded.append(_rounded_share(model))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.losses.append(_mean(loss))
        curve.sent.append((bytes_sent() or 0) - before)
        say(f"{name}, step {number}: loss {curve.losses[-1]:.4f}, {curve.rounded[-1]:.0%} rounded")
    evaluate()
    return curve


def _mean(loss: Tensor) -> float:
    dist.all_reduce(total := loss.detach().clone())
    return total.item() / dist.get_world_size()


def _rounded_share(model: nn.Module) -> float:
    """In the forward that awaits its backward."""
    state = require_model_state(model, "the benchmark")
    rounded = list(state.coordinator.at_loss)[-1].rounding
    return sum(w.unsharded_bytes for w in rounded) / sum(w.unsharded_bytes for w in state.weights)


def main(folder: Path) -> None:
    job, _ = start(folder)
    data, found = batches(job), []
    if dist.get_rank() == 0:
        shape(job.links[0])
    for name in job.contenders:
        # Each would else count the memory of those before it.
        fsdpc.runtime.model.sharding.ranks.COORDINATORS.clear()
        found.append(fine_tune(name, job, data))
        if dist.get_rank() == 0:
            (folder / "results").write_bytes(pickle.dumps(found))
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
