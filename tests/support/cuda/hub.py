"""Stands in for the Hub, from which transformers takes kernels for a model that is on a GPU.

Those kernels are of two kinds, and there is one of each here: Triton kernels inside an autograd
Function, and custom ops that write to an argument. They have the real ones' inputs and outputs,
and save as much. They never run, so their arithmetic is left out.
"""

import contextlib
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor, nn


@triton.jit
def norm_kernel(x, weight, y, scales, width: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + columns, columns < width)
    tl.store(scales + row, tl.sum(values.to(tl.float32)))
    weighted = values * tl.load(weight + columns, columns < width)
    tl.store(y + row * width + columns, weighted, columns < width)


def _launch_norm(x, weight):
    rows = x.contiguous().view(-1, width := weight.numel())
    y, scales = torch.empty_like(rows), rows.new_empty(len(rows), dtype=torch.float32)
    norm_kernel[(rows.shape[0],)](rows, weight, y, scales, width, triton.next_power_of_2(width))
    return y.view(x.shape), scales


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        y, scales = _launch_norm(x, weight)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, weight, scales = ctx.saved_tensors
        scaled = gradient * scales.view(*x.shape[:-1], 1).to(gradient.dtype)
        return _launch_norm(scaled, weight)[0].to(x.dtype), (scaled * x).flatten(0, -2).sum(0)


class TritonNorm(nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        return _Norm.apply(hidden_states, self.weight)


@torch.library.custom_op("hub_stand_in::activation", mutates_args=["out"])
def _activation(out: Tensor, x: Tensor) -> None:
    torch.sigmoid(x, out=out)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        _activation(out := torch.empty_like(x), x)
        return out

    @staticmethod
    def backward(ctx, gradient):
        _activation(out := torch.empty_like(gradient), *ctx.saved_tensors)
        return out * gradient


class CustomActivation(nn.Module):
    can_torch_compile = True

    def forward(self, input):
        return _Activation.apply(input)


_LAYERS = {"LigerRMSNorm": TritonNorm, "Silu": CustomActivation}


@contextlib.contextmanager
def serving():
    """For any other layer the Hub has no build, and the model keeps its own code."""

    def load(repository):
        if repository.layer_name not in _LAYERS:
            raise FileNotFoundError(repository.layer_name)
        return _LAYERS[repository.layer_name]

    with mock.patch("kernels.LayerRepository.load", load):
        yield
