"""The head and the loss run in chunks, and give what one process gives with dense logits."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fsdpc
from fsdpc.runtime.loss.lazy import LazyLogits
from fsdpc.runtime.model.interceptor import model_state_for
from tests.support import models
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE

BATCH, LENGTH, WIDTH, CLASSES = 4, 100, 12, 301


def batch(seed):
    ids = models.tokens(seed, BATCH, LENGTH, CLASSES)
    return ids, ids.roll(1).masked_fill(ids % 5 == 0, -100)


class Tiny(nn.Module):
    """`head` says how it computes its logits."""

    def __init__(self, head="linear", width=WIDTH, classes=CLASSES):
        super().__init__()
        self.how, self.embed = head, nn.Embedding(classes, width)
        self.blocks = nn.ModuleList(models.Block(width) for _ in range(2))
        if head in ("linear", "tied", "frozen", "checkpointed"):
            self.head = nn.Linear(width, classes, bias=head != "tied")
            self.head.requires_grad_(head != "frozen")
        if head == "tied":
            self.head.weight = self.embed.weight
        if head == "sequence":
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))
        if head == "own":
            self.matrix = nn.Parameter(torch.randn(width, classes) / 4)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        if self.how == "none":
            return x
        if self.how == "functional":
            return F.linear(x, self.embed.weight)
        if self.how == "transposed":
            return x @ self.embed.weight.T
        if self.how == "checkpointed":
            return checkpoint(self.head, x, use_reentrant=False)
        return x @ self.matrix if self.how == "own" else self.head(x)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1), **options)


def shifted(logits, labels):
    return flat(logits[..., :-1, :].contiguous().float(), labels[..., 1:].contiguous())


def log_probabilities(logits, labels):
    picked = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp(min=0))
    return -F.logsigmoid(picked.sum((1, 2)) / LENGTH).mean()


def by_sequence(logits, labels):
    return sum(map(F.cross_entropy, logits, labels)) / BATCH


def focal(logits, labels):
    """Its gradient is not finite at an ignored label."""
    losses = flat(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 0.5 * losses).mean()


CHUNKED = {
    "mean": flat,
    "shifted": shifted,
    "reshaped": lambda x, y: F.cross_entropy(x[:, 1:].reshape(-1, CLASSES), y[:, 1:].flatten()),
    "classes second": lambda x, y: nn.CrossEntropyLoss()(x.transpose(1, 2), y),
    "time first": lambda x, y: flat(x.transpose(0, 1).contiguous(), y.t().contiguous()),
    "strided copy": lambda x, y: F.cross_entropy((x.permute(1, 2, 0) * 2)[::2], y.t()[::2]),
    "sum": lambda x, y: flat(x, y, reduction="sum") / (y >= 0).sum(),
    "none": lambda x, y: (flat(x, y, reduction="none") * (y.view(-1) % 3)).mean(),
    "focal": focal,
    "smoothed": lambda x, y: flat(x, y, label_smoothing=0.2),
    "other ignore_index": lambda x, y: flat(x, y.clamp(min=7), ignore_index=7),
    "capped": lambda x, y: flat(torch.tanh(x / 0.7) * 3, y),
    "double": lambda x, y: flat(x.double(), y),
    "masked": lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "nll": lambda x, y: F.nll_loss(F.log_softmax(x, -1).flatten(0, 1), y.view(-1)),
    "gathered": log_probabilities,
    "by sequence": by_sequence,
    "two losses": lambda x, y: flat(x, y) + 0.3 * shifted(x, y),
    "compiled": lambda x, y: torch.compile(shifted, backend="aot_eager")(x, y),
    "small read": lambda x, y: flat(x, y) + x[:, -1].detach().max(),
}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(logits, labels, first=True):
    loss = None if first else flat(logits, labels)
    logits.register_hook(lambda grad: grad * torch.arange(CLASSES, device=DEVICE) / 100)
    return flat(logits, labels) if first else loss


def written(logits, labels):
    before, view = logits * 2, logits[:, 1:]
    view[..., 3] = -9.0
    logits /= 2
    return flat(before, labels) + flat(logits, labels) + view.mean()


def replaced(logits, labels):
    before, loss = logits[:1], flat(logits, labels)
    logits.data = logits.data * 0.2
    loss = loss + flat(logits, labels) + flat(before, labels[:1])
    (other := logits * 1).data = logits.data.clamp(max=0).double()
    return loss + flat(other, labels).detach().float() * loss


def retained(logits, labels):
    logits.retain_grad()
    loss = flat(logits, labels)
    loss.backward(retain_graph=True)
    return loss * logits.grad.abs().sum()


def differentiated(logits, labels):
    loss = shifted(logits, labels)
    (grad,) = torch.autograd.grad(loss, logits, create_graph=True)
    return loss + 100 * grad.square().sum()


def twice(logits, labels):
    flat(logits, labels).backward(retain_graph=True)
    return flat(logits, labels) * 2


def node_hooked(logits, labels):
    loss = flat(logits, labels)
    logits.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))
    return loss


def by_edge(logits, labels):
    loss = flat(logits, labels)
    edge = torch.autograd.graph.get_gradient_edge(logits)
    return loss * torch.autograd.grad(loss, edge, retain_graph=True)[0].abs().sum()


def exported(logits, labels):
    with contextlib.suppress(RuntimeError):  # and never a null pointer
        torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits.detach())).sum()
    return flat(logits, labels) * torch.from_dlpack(logits.detach()).abs().mean()


DENSE = {
    "through float8": lambda x, y: flat(x.to(torch.float8_e4m3fn).float(), y),
    "through bfloat16": lambda x, y: flat((x * 9).bfloat16().float(), y),
    "hook on the node": node_hooked,
    "gradient edge": by_edge,
    "DLPack": exported,
    "z-loss": lambda x, y: flat(x, y) + 0.1 * x.logsumexp(-1).square().mean(),
    "class weights": lambda x, y: flat(x, y, weight=torch.arange(CLASSES, device=DEVICE) / 9.0),
    "soft labels": lambda x, y: F.cross_entropy(x[0], x[1].detach().softmax(-1)),
    "some classes": lambda x, y: flat(x[..., :200].contiguous(), y.clamp(max=199)),
    "raw pick": lambda x, y: x.gather(2, y.clamp(min=0)[..., None]).mean(),
    "capped twice": lambda x, y: flat(x.tanh().tanh(), y),
    "custom function": lambda x, y: flat(Reverse.apply(x), y),
    "hook": hooked,
    "late hook": lambda x, y: hooked(x, y, first=False),
    "written": written,
    "new data": replaced,
    "reshaped in place": lambda x, y: flat(x.clone().unsqueeze_(0).transpose_(0, 1), y),
    "retain_grad": retained,
    "autograd.grad": differentiated,
    "two backwards": twice,
    "checkpointed loss": lambda x, y: checkpoint(flat, x, y, use_reentrant=False),
    "one graph": lambda x, y: torch.compile(shifted, backend="aot_eager", fullgraph=True)(x, y),
}


class LargestTensor(TorchDispatchMode):
    """The most elements in the memory of any op's result."""

    elements = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if types and any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            size = result.untyped_storage().nbytes() // result.itemsize
            self.elements = max(self.elements, size)
        return result


def tiny(loss=flat, head="linear"):
    def loss_of(model, seed):
        ids, labels = batch(seed)
        return loss(model(ids), labels)

    return lambda: (Tiny(head), loss_of)


def check_chunked(pair, steps=3, **tolerance):
    """Trains, and finds no tensor of tokens x classes, and the oracle's loss."""
    pair.train(steps=steps, **tolerance)
    with LargestTensor() as largest:
        loss = pair.loss(pair.model, pair.rank)
        loss.backward()
    assert 0 < largest.elements <= 128 * CLASSES, largest.elements
    expected = pair.loss(pair.oracle, pair.rank)
    torch.testing.assert_close(loss, expected, **{"atol": 1e-5, "rtol": 1e-5} | tolerance)
    assert "chunked with" in str(fsdpc.explain(pair.model))
    return pair.zero_grad()


def chunk(name):
    check_chunked(Pair(tiny(CHUNKED[name]), kernels=None))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", CHUNKED)
def test_a_loss_in_the_script_is_chunked(ranks, name):
    ranks(2).run(chunk, name)


def divide_by_no_labels():
    def body(model, seed):
        ids, labels = batch(seed)
        CHUNKED["sum"](model(ids), labels if seed % 2 else torch.full_like(labels, -100)).backward()

    Pair(tiny(), kernels=None).train(body)


def test_a_batch_with_no_label_has_a_gradient_of_zero(ranks):
    ranks(2).run(divide_by_no_labels)


def chunk_head(head):
    check_chunked(Pair(tiny(shifted, head), memory_budget="min"))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("head", ["tied", "frozen", "sequence", "own", "functional", "transposed"])
def test_a_head_is_found_by_what_it_computes(ranks, head):
    ranks(2).run(chunk_head, head)


def fall_back(name):
    """The third step is dense from the start, and the fifth follows a plan for that."""
    Pair(tiny(DENSE[name]), kernels=None).train(steps=5, planned=name not in UNPLANNED)


UNPLANNED = ("retain_grad", "autograd.grad", "two backwards")  # they have two backwards


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", DENSE)
def test_other_uses_of_the_logits_are_right(ranks, name):
    ranks(2).run(fall_back, name)


def pretrained(family):
    import transformers as hf

    def loss_of(model, seed):
        ids, labels = batch(seed)
        counted = {"num_items_in_batch": (labels >= 0).sum()} if family == "llama" else {}
        return model(input_ids=ids, labels=labels, **counted).loss

    if family == "llama":
        return models.llama(2, vocab_size=CLASSES, tie_word_embeddings=False)[0], loss_of
    sizes = dict(vocab_size=CLASSES, num_hidden_layers=2, num_attention_heads=2, hidden_size=16)
    sizes |= dict(use_cache=False, bos_token_id=0, eos_token_id=0)
    if family == "gpt2":
        config = hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)
        return hf.GPT2LMHeadModel(config), loss_of
    sizes |= dict(intermediate_size=23, head_dim=8, num_key_value_heads=1)
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(final_logit_softcapping=0.3, **sizes)), loss_of


def chunk_pretrained(family):
    pair = Pair(lambda: pretrained(family)).train()
    ids, labels = batch(pair.rank)
    outputs = [model(input_ids=ids, labels=labels) for model in (pair.model, pair.oracle)]
    assert isinstance(outputs[0].logits, LazyLogits) and outputs[0].logits.buffer.values is None
    assert "chunked with" in str(fsdpc.explain(pair.model))
    torch.testing.assert_close(outputs[0].loss, outputs[1].loss)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_loss_in_the_model_is_chunked(ranks, family):
    ranks(2).run(chunk_pretrained, family)


def low_precision(how):
    def loss_of(model, seed):
        ids, labels = batch(seed)
        is_cast = how != "policy" or not isinstance(model, torch._dynamo.OptimizedModule)
        with torch.autocast(DEVICE, torch.float16 if how == "fp16" else torch.bfloat16, is_cast):
            return shifted(model(ids), labels) if how == "policy" else flat(model(ids), labels)

    policy = fsdpc.MixedPrecisionPolicy(torch.bfloat16, torch.float32) if how == "policy" else None
    pair = Pair(lambda: (Tiny(), loss_of), kernels=None, mp_policy=policy)
    check_chunked(pair, atol=1e-3, rtol=2e-3)


@pytest.mark.parametrize("how", ["policy", "bf16", "fp16"])
def test_low_precision(ranks, how):
    ranks(2).run(low_precision, how)


def read_late():
    pair = Pair(tiny(), kernels=None, memory_budget="min").train()
    ids, labels = batch(pair.rank)

    def saved(logits):
        torch.save(logits, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    readers = [
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.detach().cpu().numpy()),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x.detach()),
        lambda x: torch.cat([x[:1], x[1:]]),
        lambda x: torch.stack([x[:, each] + 0 for each in range(LENGTH)], 1),
        torch.inference_mode()(lambda x: x.reshape(-1).clone().view(x.shape) + 0),
        saved,
    ]
    for read in readers:
        logits = pair.model(ids)
        flat(logits, labels).backward()
        expected = pair.oracle(ids).detach()
        pair.zero_grad().train(steps=1)
        assert logits.buffer.values is None
        with traffic() as seen:
            torch.testing.assert_close(read(logits).cpu(), expected.cpu(), atol=1e-4, rtol=1e-4)
        assert not seen.order
    assert repr(logits).startswith("tensor([[[")
    with pytest.raises(RuntimeError, match="second time"):
        logits.sum().backward()


def test_logits_read_after_the_optimizer_step_are_those_of_the_forward(ranks):
    ranks(2).run(read_late)


def one_rank_reads(with_gradient):
    def body(model, seed):
        ids, labels = batch(seed)
        loss = flat(logits := model(ids), labels)
        if seed % 2:
            with torch.set_grad_enabled(with_gradient):
                kept = logits[..., :-1, :].contiguous()
                metric = (kept.argmax(-1) == labels[:, 1:]).float().mean() + kept.std()
            loss = loss + metric
        loss.backward()

    pair = Pair(tiny(), memory_budget="min").train(body, steps=5)
    return type(pair.model(batch(0)[0])), str(fsdpc.explain(pair.model))


def test_one_rank_reads_the_logits_for_metrics(ranks):
    (first, _), (second, _) = ranks(2).run(one_rank_reads, False)
    assert first is second is LazyLogits


def test_one_rank_turns_dense(ranks):
    (first, _), (second, text) = ranks(2).run(one_rank_reads, True)
    assert (first, second) == (LazyLogits, torch.Tensor) and "not chunked" in text


def outside_the_model(looped):
    def loss_of(model, seed):
        ids, labels = batch(seed)
        return flat(model(ids) @ model.embed.weight.t(), labels)

    def body(model, seed):
        if looped and model is pair.model:
            with LargestTensor() as largest:
                fsdpc.forward_backward(model, loss_of)([seed, seed + 10])
            assert largest.elements <= 128 * CLASSES
        else:
            for each in (seed, seed + 10):
                (loss_of(model, each) / 2).backward()

    pair = Pair(lambda: (Tiny("none"), loss_of), kernels=None)
    check_chunked(pair.train(body, steps=4, planned=looped), steps=0)


@pytest.mark.parametrize("looped", [False, True])
def test_the_script_multiplies_by_a_sharded_weight(ranks, looped):
    ranks(2).run(outside_the_model, looped)


def by_hand(head_alone):
    def compile(model):
        for each in [*model.to(DEVICE).blocks, *[model.head] * head_alone]:
            fsdpc.fully_shard(each)
        return fsdpc.fully_shard(model)

    check_chunked(Pair(tiny(), compile=compile))


@pytest.mark.parametrize("head_alone", [False, True])
def test_fully_shard(ranks, head_alone):
    ranks(2).run(by_hand, head_alone)


def evaluate():
    pair = Pair(tiny(shifted), kernels=None)
    for mode in (torch.no_grad, torch.inference_mode) * 2:
        with mode():
            with LargestTensor() as largest:
                loss = pair.loss(pair.model, pair.rank)
            torch.testing.assert_close(loss, pair.loss(pair.oracle, pair.rank))
        assert largest.elements <= 128 * CLASSES
    ids, labels = batch(0)
    assert flat(pair.model(ids), torch.full_like(labels, -100)).isnan()
    if DEVICE == "cpu":
        with pytest.raises(RuntimeError, match=f"{CLASSES} is out of bounds"):
            flat(pair.model(ids), torch.full_like(labels, CLASSES))


def test_evaluation_and_odd_labels(ranks):
    ranks(2).run(evaluate)


def stay_dense():
    ids = batch(0)[0]
    assert type(shard(Tiny(), None, recompute=False)(ids)) is torch.Tensor
    assert type(shard(Tiny(), None)(ids[:1])) is torch.Tensor
    assert Pair(tiny(head="checkpointed")).train().model_state.heads.latest == {}
    model = shard(pretrained("llama")[0], None)
    model.generate(ids, max_new_tokens=2, do_sample=False, logits_to_keep=0)
    assert model_state_for(model).heads.latest == {}


def test_where_logits_are_dense_from_the_start(ranks):
    ranks(2).run(stay_dense)


def errors_of_the_heads_gradients(head, dtype):
    """Of the chunked loss and of a dense one, against fp64 from the same rounded values."""
    torch.manual_seed(0)
    ids = models.tokens(0, 32, 128, CLASSES)  # 32 chunks of 128 rows
    names = ["matrix"] if head == "own" else ["head.weight", "head.bias"]

    def gradients(model, exact=torch.float32):
        # float16 needs the scale that a GradScaler would give it.
        (flat(model(ids).to(exact), ids.roll(1)) * 256).backward()
        found = (model.get_parameter(name).grad for name in names)
        return [(each.full_tensor() if model is sharded else each).double() for each in found]

    dense = Tiny(head, width=16).to(DEVICE, dtype)
    sharded = shard(copy.deepcopy(dense), None)
    expected = gradients(copy.deepcopy(dense).double(), torch.float64)
    errors = [
        [float((each - exact).norm() / exact.norm()) for each, exact in zip(found, expected)]  # noqa: B905
        for found in (gradients(sharded), gradients(dense))
    ]
    assert "chunked with" in str(fsdpc.explain(sharded))
    return errors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head", ["linear", "own"])
def test_the_heads_gradient_in_16_bits_is_as_exact_as_a_dense_one(ranks, head, dtype):
    [(chunked, dense)] = ranks(1).run(errors_of_the_heads_gradients, head, dtype)
    if DEVICE == "cuda":
        # A product into padded rows is rounded before its bias is added, and again after. The dense
        # loss may also be the less exact one.
        assert all(ours <= 1.25 * theirs for ours, theirs in zip(chunked, dense, strict=True))
    else:
        assert chunked == pytest.approx(dense, rel=0.15)
