"""The host's time for a step on torch's CUDA build: fsdpc, FSDP2, and the same step unsharded.

It runs on the tests' stand-in, where kernels take no time: make bench-host
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import fsdpc  # noqa: F401  (registers the backend)
from tests.support.cuda import attention, values
from tests.support.cuda.rank import first_of_eight

CONTENDERS = ("unsharded", "fsdp2", "fsdpc")
PHASES = ("forward", "backward", "clipping", "optimizer")
_WARM_UP = 9  # steps, after which fsdpc's plan is final
_LLAMA_1B = dict(hidden_size=2048, intermediate_size=8192, vocab_size=128256)
_LLAMA_1B |= dict(num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
_POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def build(contender: str, layers: int) -> torch.nn.Module:
    with torch.device("cuda"):
        model = LlamaForCausalLM(
            LlamaConfig(num_hidden_layers=layers, use_cache=False, **_LLAMA_1B)
        )
    if contender == "fsdpc":
        return torch.compile(model, backend="fsdpc", options={"mp_policy": _POLICY})
    for layer in model.model.layers:
        layer.compile()
    if contender == "unsharded":
        return model.bfloat16()
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=_POLICY)
    return model


def stepper(model: torch.nn.Module) -> Callable[[], list[float]]:
    """A step, which gives the process's CPU seconds in each phase."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.zeros(1, 4096, dtype=torch.long, device="cuda")

    def step() -> list[float]:
        times = [time.process_time()]
        loss = model(input_ids=ids, labels=ids).loss
        times.append(time.process_time())
        loss.backward()
        times.append(time.process_time())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        times.append(time.process_time())
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.process_time())
        return [end - start for start, end in zip(times, times[1:], strict=False)]

    return step


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-host", description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=30, help="of one step for each contender")
    args = parser.parse_args()
    with first_of_eight(), attention.counting():
        with values.computing():  # which costs host time, and only a first step needs it
            steps = {name: stepper(build(name, args.layers)) for name in CONTENDERS}
            for step in [*steps.values()] * _WARM_UP:
                step()
        rounds = [[step() for step in steps.values()] for _ in range(args.rounds)]
    print(f"Median ms of CPU time, {args.layers} layers, torch {torch.__version__}")
    print(f"{'':<10}" + "".join(f"{name:>11}" for name in (*PHASES, "step")))
    for name, samples in zip(steps, zip(*rounds, strict=True), strict=True):
        columns = [*zip(*samples, strict=True), list(map(sum, samples))]
        print(f"{name:<10}" + "".join(f"{1e3 * statistics.median(each):11.1f}" for each in columns))


if __name__ == "__main__":
    main()
