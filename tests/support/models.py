"""Small models. Each builder returns a model, and a function from (model, seed) to a loss."""

import torch
from torch import nn

from tests.support.ranks import DEVICE


def rows(seed, count=8, width=12):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def tokens(seed, batch=2, length=8, vocabulary=37):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, vocabulary, (batch, length), generator=generator).to(DEVICE)


class Block(nn.Module):
    def __init__(self, width=12, hidden=17):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


class BrokenBlock(Block):
    def forward(self, x):
        hidden = torch.tanh(self.up(x))
        torch._dynamo.graph_break()
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self, block=Block, depth=3, width=12, hidden=17):
        super().__init__()
        self.blocks = nn.ModuleList(block(width, hidden) for _ in range(depth))
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class BreakInLoop(Net):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return self.head(x)


def square_loss(model, seed):
    return model(rows(seed)).square().mean()


def language_loss(model, seed):
    ids = tokens(seed)
    return model(input_ids=ids, labels=ids).loss


def mlp():
    return Net(), square_loss


def broken():
    return BreakInLoop(BrokenBlock), square_loss


def llama(layers=3, **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=16, intermediate_size=23, num_attention_heads=2, vocab_size=37)
    config = dict(tie_word_embeddings=True, use_cache=False) | sizes | config
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **config)), language_loss


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    config = GPT2Config(vocab_size=37, n_embd=16, n_layer=2, n_head=2, n_positions=16, **no_dropout)
    return GPT2LMHeadModel(config), language_loss


def clamp_data(weight, limit):
    """For tests of a write that the layer's own file does not show."""
    weight.data.clamp_(-limit, limit)
