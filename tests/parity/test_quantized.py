"""Quantized weights and tensor subclasses, against one unsharded process."""

import copy
import functools
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import fsdpc
from fsdpc.runtime.model.interceptor import model_state_for
from tests.integrations.jobs import EAGER, launched
from tests.support import quantized
from tests.support.models import llama, tokens
from tests.support.oracle import Pair, sgd, shard, traffic
from tests.support.quantized import HIDDEN, WIDTH, four_bit, loss, nf4, qlora
from tests.support.ranks import DEVICE

pytest.importorskip("torchao")
pytest.importorskip("bitsandbytes")

QUANTIZERS = {
    "nf4": nf4,
    "bnb": four_bit,
    "bnb in floats": functools.partial(
        four_bit, quant_storage=torch.float32, compress_statistics=False
    ),
}


class Trained(Pair):
    """Its ranks build different models, and its frozen weights are checked through the loss."""

    def __init__(self, build, compile=shard, oracle=None, **options):
        self.rank, self.size, self.loss, self.steps = dist.get_rank(), 2, loss, 0
        torch.manual_seed(0)
        self.oracle = (oracle or build)()  # NF4 cannot be copied
        for module in self.oracle.modules():
            # On a CPU that has bfloat16, bitsandbytes would evaluate in it. fsdpc turns that off.
            module.support_avx512bf16_for_cpu = False
        torch.manual_seed(self.rank)
        self.model = compile(build(), **options)
        self.optimizer = sgd(self.model.parameters())
        self.oracle_optimizer = sgd(self.oracle.parameters())

    def check(self, atol=1e-5, rtol=1e-4):
        for param, expected in zip(self.model.parameters(), self.oracle.parameters(), strict=True):
            if expected.requires_grad:
                own = torch.empty(param.to_local().shape).copy_(param.to_local().detach())
                whole = torch.empty(expected.shape).copy_(expected.detach())
                torch.testing.assert_close(
                    own, whole.chunk(self.size)[self.rank], atol=atol, rtol=rtol
                )
        with torch.no_grad():
            found, expected = loss(self.model, 7), loss(self.oracle, 7)
        torch.testing.assert_close(found, expected, atol=atol, rtol=rtol)


def by_hand(model, kernels=None, **settings):
    for module in (*model.blocks, model):
        fsdpc.fully_shard(module, **settings)
    return shard(model, kernels) if kernels else model


def live_copies(pair):
    """The first two layers' copies that outlive the forward, and the largest tensor saved."""
    from fsdpc.runtime.params.collectives import Gather

    copies, start, saved = [], Gather.prepare_and_submit, []

    def watched(gather):
        start(gather)
        found = (copy.tensor for w, copy in gather.copies.items() if not w.layout.is_plain)
        copies.extend(weakref.ref(each.untyped_storage()) for each in found)

    def pack(tensor):
        saved.append(tensor.numel())
        return tensor

    Gather.prepare_and_submit = watched
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            value = loss(pair.model, 0)
    finally:
        Gather.prepare_and_submit = start
    assert len(copies) >= 6
    alive = sum(each() is not None for each in copies[:4])
    value.backward()
    pair.zero_grad()
    return alive, max(saved)


def train_qlora(kind, kernels, offload):
    settings = dict(offload_policy=CPUOffloadPolicy()) if offload else {}
    compile = functools.partial(by_hand, kernels=kernels, reshard_after_forward=True, **settings)
    pair = Trained(functools.partial(qlora, QUANTIZERS[kind]), compile).train()
    frozen = [weight for weight in pair.model_state.weights if weight.layout.is_quantized]
    assert len(frozen) == 6
    assert sum(weight.unsharded_bytes for weight in frozen) <= 0.3 * 6 * WIDTH * HIDDEN * 2
    alive, largest = live_copies(pair)
    assert not alive
    assert largest < WIDTH * HIDDEN // 2, "autograd holds a weight, packed or dequantized"
    if kernels:
        assert pair.model_state.compiler.capture.regions.graphs <= 5


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kind", "kernels", "platform", "offload"),
    [
        ("nf4", None, "sim", True),
        ("nf4", "inductor", None, False),
        ("bnb", None, "sim", True),
        ("bnb", "eager", None, False),
    ],
)
def test_qlora_trains_and_frees_its_weights(ranks, kind, kernels, platform, offload):
    ranks(2, *filter(None, [platform])).run(train_qlora, kind, kernels, offload)


def train_float8(kernels):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    compile = functools.partial(by_hand, kernels=kernels, reshard_after_forward=True)
    pair = Trained(quantized.float8, compile, lambda: quantized.float8(gathers_small=False))
    pair.train(atol=1e-4)
    precompute_float8_dynamic_scale_for_fsdp(pair.model)
    pair.train(steps=1, atol=1e-4)
    small = [weight for weight in pair.model_state.weights if not weight.layout.is_plain]
    assert [weight.unsharded_bytes for weight in small] == [WIDTH * HIDDEN] * 6
    assert not live_copies(pair)[0]
    streamed = dict(fsdpc.stream_weights(pair.model))
    torch.testing.assert_close(streamed, dict(pair.oracle.state_dict()), atol=1e-4, rtol=0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("kernels", "platform"), [(None, "sim"), ("eager", None)])
def test_float8_weights_travel_as_bytes_and_train(ranks, kernels, platform):
    ranks(2, *filter(None, [platform])).run(train_float8, kernels)


def train_own_subclass():
    def build():
        model = qlora(lambda linear: linear).requires_grad_()
        for block in model.blocks:
            block.up.base.weight = nn.Parameter(quantized.InHalves(block.up.base.weight.detach()))
        return model

    Trained(build, kernels=None).train()


def test_the_hook_with_five_arguments_may_send_several_dtypes(ranks):
    ranks(2).run(train_own_subclass)


def between_steps(kind, folder):
    """The one-liner in bfloat16, and what a script does to such a model."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    build = functools.partial(qlora, QUANTIZERS[kind])
    pair = Trained(build, kernels=None).train(steps=4)
    with traffic() as seen:
        pair.train(steps=1)
    assert not [name for names in seen.gathers for name in names if "base.weight" in name]

    model, twin = pair.model, copy.deepcopy(pair.model)
    expected = loss(pair.oracle.eval(), 7)
    with torch.no_grad():
        torch.testing.assert_close(loss(twin.eval(), 7), expected)
        if kind == "nf4":
            with pytest.raises(ValueError, match="up.base.weight is quantized"):
                twin.blocks[0].up.base.weight.copy_(torch.ones(HIDDEN, WIDTH))
            state = twin.state_dict()
        else:
            state = get_model_state_dict(twin.to("cpu"))
            assert len(state) == len(pair.oracle.state_dict())
            dcp.save(state, checkpoint_id=folder)
            whole = {key: each.clone().zero_() for key, each in pair.oracle.state_dict().items()}
            dcp.load(whole, checkpoint_id=folder)
            torch.testing.assert_close(whole, dict(pair.oracle.state_dict()), equal_nan=True)
        # A resident copy must not outlive a write to its shard.
        first, second = (block.up.base.weight for block in model.blocks[:2])
        before = loss(model, 7)
        first.copy_(second)
        assert not torch.allclose(loss(model, 7), before)
    for action in (
        lambda: fsdpc.save_pretrained(twin, folder),
        lambda: dict(fsdpc.stream_weights(twin)),
    ):
        with pytest.raises(ValueError, match="up.base.weight is quantized"):
            action()

    half = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    pair = Trained(build, by_hand, mp_policy=half).train(atol=5e-3, rtol=0.05)
    (block := pair.model.blocks[0]).unshard()
    x = torch.ones(2, WIDTH, dtype=torch.bfloat16)
    torch.testing.assert_close(
        block.up.base(x).float(), pair.oracle.blocks[0].up.base(x.float()), atol=0.05, rtol=0.05
    )
    block.reshard()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["nf4", "bnb in floats"])
def test_residents_copies_state_dicts_and_mixed_precision(ranks, kind, tmp_path):
    ranks(2).run(between_steps, kind, tmp_path)


def refuse():
    from bitsandbytes.nn import Linear4bit

    with pytest.raises(ValueError, match="0.weight is a Params4bit that is not quantized"):
        fsdpc.fully_shard(nn.Sequential(Linear4bit(64, 64)))
    with pytest.raises(ValueError, match="weight is a NF4Tensor .* over 2 ranks: .*not divisible"):
        fsdpc.fully_shard(nf4(nn.Linear(64, 64), scaler_block_size=64))
    model = by_hand(qlora(nf4, 1)).to(torch.bfloat16)
    with pytest.raises(RuntimeError, match="was a NF4Tensor when it was sharded"):
        loss(model, 0)


def test_what_cannot_be_right_is_refused(ranks):
    ranks(2).run(refuse)


@launched()
def trainer_with_qlora(folder):
    from datasets import Dataset
    from peft import LoraConfig, PeftModel
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    def base():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        return AutoModelForCausalLM.from_pretrained(
            folder / "base", quantization_config=config, device_map=DEVICE
        )

    words = Tokenizer(models.WordLevel({str(i): i for i in range(37)}, "0"))
    ids = tokens(0, 16)
    settings = dict(use_cpu=DEVICE == "cpu", bf16=False, save_strategy="no", report_to=[])
    trainer = SFTTrainer(
        base(),
        SFTConfig(folder / "out", 2, max_steps=4, learning_rate=0.02, **settings),
        train_dataset=Dataset.from_dict({"input_ids": ids.tolist()}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1"),
        peft_config=LoraConfig(r=2, target_modules="all-linear"),
    )
    fsdpc.prepare(trainer, options=EAGER)
    trainer.train()
    trainer.save_model()
    dist.barrier()
    assert sum(w.layout.is_quantized for w in model_state_for(trainer.model).weights) == 14
    with torch.no_grad():
        found = trainer.model.eval()(input_ids=ids, labels=ids).loss
        alone = PeftModel.from_pretrained(base(), folder / "out").train()
        torch.testing.assert_close(found, alone(input_ids=ids, labels=ids).loss, atol=2e-3, rtol=0)
        assert found < base().train()(input_ids=ids, labels=ids).loss - 0.02


@pytest.mark.sampled(0.2)
def test_a_trainer_tunes_a_four_bit_llama_and_saves_its_adapters(ranks, tmp_path):
    pytest.importorskip("trl")
    llama(2, hidden_size=64, intermediate_size=64)[0].save_pretrained(tmp_path / "base")
    ranks(2).run(trainer_with_qlora, tmp_path)
