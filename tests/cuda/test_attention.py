"""Each attention kernel, at every level of recomputation and with ragged lengths."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, linear
from torch.utils.checkpoint import checkpoint

import fsdpc
from benchmarks.zoo import at_levels
from tests.cuda.jobs import assert_no_stalls, assert_steady, batch, load, shard, train
from tests.support.cuda import attention
from tests.support.cuda.rank import DEVICE

FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
OF_SDPA = FUSED | {"math": SDPBackend.MATH}


def using(kernel):
    return sdpa_kernel(OF_SDPA[kernel]) if kernel in OF_SDPA else contextlib.nullcontext()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kernel", [*OF_SDPA, "eager", "flex_attention"])
def test_every_level(llama, kernel):
    """The twelve layers take the four levels in turn."""
    plain = load(llama, attn_implementation="sdpa" if kernel in OF_SDPA else kernel)
    model = shard(plain, **at_levels(0, 1, 2, 3))

    def backward(_):
        attention.forwards.clear()
        model(**batch(padded=kernel != "flash")).loss.backward()  # flash takes no mask

    with using(kernel):
        steps = train(model, backward)
    assert all(f"  {level}, keeps" in str(fsdpc.explain(model)) for level in range(4))
    # The three layers at level 3 run their attention again.
    assert attention.forwards == ({kernel: 15} if kernel in FUSED else {})
    assert_steady(steps, model)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_ragged_lengths_compile_only_in_the_first_steps(llama, kernel):
    """Some are multiples of 8, and they lie on both sides of Inductor's thresholds of size."""
    model, lengths = shard(load(llama)), (781, 719, 1024, 391, 512, 150, 1500, 1023, 640)
    with using(kernel):
        steps = train(model, lambda n: model(**batch(lengths[n], padded=True)).loss.backward(), 9)
    assert [step.compiles for step in steps[2:]] == [0] * 7
    assert_no_stalls(steps[3:])


class CheckpointedDropout(torch.nn.Linear):
    def forward(self, x):
        return checkpoint(lambda x: dropout(linear(x, self.weight)).sin(), x, use_reentrant=False)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kernels", ["eager", "inductor"])
def test_a_checkpointed_dropout_draws_from_the_devices_generator(kernels):
    """Only that one is seeded, and restored for a layer that runs again."""
    model = torch.nn.Sequential(CheckpointedDropout(64, 64), CheckpointedDropout(64, 64))
    model, generator = shard(model, kernels=kernels), torch.cuda.default_generators[DEVICE]
    for _ in range(3):
        before = generator.get_offset()
        model(torch.ones(8, 64)).sum().backward()
        assert generator.get_offset() > before
