"""Adafactor on shards, in torch's variant and in that of transformers.

It needs sums over a whole weight twice: for the second moment's factors and the weight's size, and
then for the update's size. Each round is one all-reduce for all weights, on each axis of their
mesh. A matrix that is cut both ways needs a round in between, for the sum of its row factor. An
update is computed once for its size and again to apply it, so only one is alive at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers.shards import Dims, Entry, State, sum_over_ranks


@dataclass
class _Sums:
    """Sums for one weight: over this rank's shard at first, and over all shards once reduced."""

    weight: Tensor  # the sum of the weight's squares
    squares: dict[int, Tensor] = field(default_factory=dict)  # of the gradient, summed by axis
    rows: Tensor | None = None  # the sum of the row factor


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _sum_of_squares(tensor: Tensor, axis: int | None = None) -> Tensor:
    keep, dtype = axis is not None, _wide(tensor.dtype)
    return torch.linalg.vector_norm(tensor, dim=axis, keepdim=keep, dtype=dtype).square_()


def _root_mean(total: Tensor, entry: Entry) -> Tensor:
    return (total / max(entry.shape.numel(), 1)).sqrt_()


class _Adafactor:
    factors: dict[int, str]  # the state's names, by the axis that is averaged away
    unfactored: str
    keeps_axis: bool

    def state_dtype(self, entry: Entry) -> torch.dtype:
        raise NotImplementedError

    def average_in(self, entry: Entry, moment: Tensor, squares: Tensor) -> None:
        """Moves the second moment, or a factor of it, towards `squares`, which it may overwrite."""
        raise NotImplementedError

    def direction(self, entry: Entry, sums: _Sums) -> Tensor:
        """The gradient over the root of its second moment, as a new tensor."""
        raise NotImplementedError

    def apply(self, entry: Entry, update: Tensor, update_rms: Tensor, weight_rms: Tensor) -> None:
        raise NotImplementedError

    def layout(self, entry: Entry) -> dict[str, tuple[list[int], Dims]]:
        """The shape of this rank's part of each tensor of the state, and its dimensions."""
        shape, dims = list(entry.shard.shape), list[int | None](entry.dims)
        if len(shape) < 2:
            return {self.unfactored: (shape, dims)}

        def without(values: list[Any], axis: int, kept: Any) -> list[Any]:
            return values[:axis] + [kept] * self.keeps_axis + values[len(values) + axis + 1 :]

        return {
            name: (without(shape, axis, 1), without(dims, axis, None))
            for axis, name in self.factors.items()
        }

    def new_state(self, entry: Entry) -> State:
        return {
            name: entry.wrap(entry.shard.new_zeros(shape, dtype=self.state_dtype(entry)), dims)
            for name, (shape, dims) in self.layout(entry).items()
        }

    def conform(self, entry: Entry, state: State) -> None:
        dtype = self.state_dtype(entry)
        for name, (_, dims) in self.layout(entry).items():
            value = state[name] = entry.conformed(state[name], dims)
            if value.dtype != dtype:  # `load_state_dict` casts it to the weight's
                state[name] = entry.wrap(compat.local(value).to(dtype), dims)

    def saved(self, entry: Entry, state: State) -> State:
        return state

    def factor(self, entry: Entry, axis: int) -> Tensor:
        part = compat.local(entry.state[self.factors[axis]])
        return part if self.keeps_axis else part.unsqueeze(axis)

    def row_mean(self, entry: Entry, sums: _Sums) -> Tensor:
        if sums.rows is None:
            return self.factor(entry, -1).mean(-2, keepdim=True)
        return (sums.rows / entry.shape[-2]).to(self.state_dtype(entry))

    def step(self, entries: Sequence[Entry]) -> None:
        first, sums, terms = entries[0], [], []
        for entry in entries:
            entry.state["step"] += 1
            sums.append(own := self._start(entry))
            terms.append((own.weight, entry.axes(*entry.dims)))
            terms += [(each, entry.axes(entry.dims[axis])) for axis, each in own.squares.items()]
            if -1 not in own.squares:
                terms += self._sum_rows(entry, own)
        sum_over_ranks(terms, first)
        terms = []
        for entry, own in zip(entries, sums, strict=True):
            for axis, squares in own.squares.items():
                self.average_in(entry, self.factor(entry, axis), squares.div_(entry.shape[axis]))
            if -1 in own.squares:
                terms += self._sum_rows(entry, own)
        sum_over_ranks(terms, first)
        sizes = [_sum_of_squares(self.direction(*each)) for each in zip(entries, sums, strict=True)]
        sum_over_ranks([(s, e.axes(*e.dims)) for s, e in zip(sizes, entries, strict=True)], first)
        for entry, own, size in zip(entries, sums, sizes, strict=True):
            update_rms, weight_rms = _root_mean(size, entry), _root_mean(own.weight, entry)
            self.apply(entry, self.direction(entry, own), update_rms, weight_rms)

    def _start(self, entry: Entry) -> _Sums:
        """Updates the moments that need no other rank."""
        sums, grad, count = _Sums(_sum_of_squares(entry.shard)), entry.grad, len(entry.shape)
        if count < 2:
            moment = compat.local(entry.state[self.unfactored])
            self.average_in(entry, moment, grad.to(moment.dtype).square())
            return sums
        for axis in self.factors:
            squares = _sum_of_squares(grad, axis)
            if entry.axes(axis + count):
                sums.squares[axis] = squares
            else:
                self.average_in(entry, self.factor(entry, axis), squares.div_(entry.shape[axis]))
        return sums

    def _sum_rows(self, entry: Entry, sums: _Sums) -> list[tuple[Tensor, list[int]]]:
        """Returns this rank's partial sum of the row factor, to all-reduce, if rows are sharded.

        The row factor must be up to date.
        """
        if len(entry.shape) < 2 or not (axes := entry.axes(entry.dims[-2])):
            return []
        sums.rows = self.factor(entry, -1).sum(-2, keepdim=True, dtype=_wide(entry.shard.dtype))
        return [(sums.rows, axes)]

    def footprint(self, entries: Sequence[Entry]) -> tuple[int, int]:
        state = sums = largest = 0
        for entry in (each for each in entries if each.weight.shard_bytes):
            size, wide = self.state_dtype(entry).itemsize, _wide(entry.shard.dtype).itemsize
            for shape, dims in self.layout(entry).values():
                state += math.prod(shape) * size
                is_summed = not set(entry.cuts) <= {*dims, None}
                sums += math.prod(shape) * wide * is_summed
            # An update, and for narrow dtypes wide copies of the gradient and of the weight.
            copies = 1 if entry.shard.dtype.itemsize == wide else 3
            largest = max(largest, copies * entry.weight.layout.widest * wide)
        return state, 2 * sums + largest


class TorchAdafactor(_Adafactor):
    factors, unfactored, keeps_axis = {-1: "row_var", -2: "col_var"}, "variance", True

    def state_dtype(self, entry: Entry) -> torch.dtype:
        return entry.shard.dtype

    def new_state(self, entry: Entry) -> State:
        step = torch.tensor(0.0, dtype=_wide(torch.get_default_dtype()), device="cpu")
        return {"step": step, **super().new_state(entry)}

    def average_in(self, entry: Entry, moment: Tensor, squares: Tensor) -> None:
        share = float(entry.state["step"]) ** entry.settings["beta2_decay"]
        moment.lerp_(squares.to(moment.dtype), share)

    def direction(self, entry: Entry, sums: _Sums) -> Tensor:
        floor = entry.settings["eps"][0]
        floor = torch.finfo(entry.shard.dtype).eps if floor is None else floor
        if len(entry.shape) < 2:
            moment = compat.local(entry.state[self.unfactored]).clone()
        else:
            moment = self.factor(entry, -1) * self.factor(entry, -2)
            moment.div_(self.row_mean(entry, sums).clamp_(min=floor))
        return moment.clamp_(min=floor * floor).rsqrt_().mul_(entry.grad)

    def apply(self, entry: Entry, update: Tensor, update_rms: Tensor, weight_rms: Tensor) -> None:
        settings = entry.settings
        lr = float(settings["lr"])
        rate = min(lr, float(entry.state["step"]) ** -0.5) * (1 if settings["maximize"] else -1)
        scale = weight_rms.clamp(min=settings["eps"][1]) / (update_rms / settings["d"]).clamp(min=1)
        if settings["weight_decay"]:
            entry.shard.mul_(1 - lr * settings["weight_decay"])
        entry.shard.addcmul_(update, scale, value=rate)


class TransformersAdafactor(_Adafactor):
    factors = {-1: "exp_avg_sq_row", -2: "exp_avg_sq_col"}
    unfactored, keeps_axis = "exp_avg_sq", False

    def state_dtype(self, entry: Entry) -> torch.dtype:
        return _wide(entry.shard.dtype)

    def layout(self, entry: Entry) -> dict[str, tuple[list[int], Dims]]:
        result = super().layout(entry)
        if entry.settings["beta1"] is not None:
            result["exp_avg"] = (list(entry.shard.shape), entry.dims)
        return result

    def new_state(self, entry: Entry) -> State:
        size = entry.shard.new_zeros((), dtype=self.state_dtype(entry))
        return {"step": 0, "RMS": size, **super().new_state(entry)}

    def average_in(self, entry: Entry, moment: Tensor, squares: Tensor) -> None:
        share = entry.state["step"] ** entry.settings["decay_rate"]
        moment.mul_(1 - share).add_(squares.add_(entry.settings["eps"][0]), alpha=share)

    def direction(self, entry: Entry, sums: _Sums) -> Tensor:
        if len(entry.shape) < 2:
            return compat.local(entry.state[self.unfactored]).rsqrt().mul_(entry.grad)
        rows = (self.factor(entry, -1) / self.row_mean(entry, sums)).rsqrt_()
        return (rows * self.factor(entry, -2).rsqrt()).mul_(entry.grad)

    def apply(self, entry: Entry, update: Tensor, update_rms: Tensor, weight_rms: Tensor) -> None:
        settings, state = entry.settings, entry.state
        state["RMS"], lr = weight_rms, settings["lr"]
        if settings["relative_step"]:
            lr = min(
                1e-6 * state["step"] if settings["warmup_init"] else 1e-2, state["step"] ** -0.5
            )
        if settings["scale_parameter"]:
            lr = weight_rms.clamp(min=settings["eps"][1]) * lr
        update.mul_(lr / (update_rms / settings["clip_threshold"]).clamp(min=1))
        if settings["beta1"] is not None:
            update = compat.local(state["exp_avg"]).lerp_(update, 1 - settings["beta1"])
        wide = entry.shard.to(update.dtype)
        if settings["weight_decay"]:
            wide.mul_(1 - lr * settings["weight_decay"])
        entry.shard.copy_(wide.sub_(update))
