"""bitsandbytes' optimizers, whose own kernels run on each shard.

Note [Block scales]
An 8-bit moment has one scale for each block of 256 elements, and a rank counts blocks from the
start of its shard, with the sharded dimension first. So the scales depend on the number of ranks.
A state dict lists them by row instead: for each row, the scales of the blocks that touch it. That
table is sharded as the weight is, and has one shape for any number of ranks. With the length of the
shards that it was saved from, a rank can decode its own rows. It quantises them again only where
the blocks have moved. Under tensor or expert parallelism each part of the weight has such a table,
and they are stacked, so the parts must stay as they were.
"""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers.shards import Dims, Entry, State, hollow_twin

BLOCK = 256
# Each moment, its scales, and the values of its 256 codes.
_MOMENTS = (("state1", "absmax1", "qmap1"), ("state2", "absmax2", "qmap2"))
_CHUNK, _DIM, _PARTS = "shard_length", "shard_dim", "parts"


def config_of(entry: Entry) -> dict[str, Any]:
    """The settings for one weight, with the script's overrides."""
    optimizer: Any = entry.optimizer
    if not optimizer.initialized and entry.place not in optimizer.mng.index2config:
        optimizer.check_overrides()
    config = optimizer.get_config(*entry.place, entry.settings)
    # The whole weight's size picks 8 or 32 bits, so all ranks pick alike.
    is_small = entry.shape.numel() < config["min_8bit_size"]
    return {**config, "min_8bit_size": math.inf if is_small else 0}


def has_even_parts(entry: Entry) -> bool:
    counts = [1 for _ in entry.shape]
    for axis in entry.own_axes:
        factor = compat.split_factor(entry.weight.param.placements[axis])
        counts[entry.cuts[axis] or 0] *= entry.mesh.size(axis) * factor
    return not any(size % count for size, count in zip(entry.shape, counts, strict=True))


def _cuts(entry: Entry) -> State:
    """Returns the state entries that record the sharding, on which the block scales depend.

    `_PARTS` is present only under tensor or expert parallelism.
    """
    places = entry.weight.param.placements
    parts = [
        (entry.cuts[axis], compat.split_factor(places[axis]), entry.mesh.size(axis))
        for axis in entry.own_axes
    ]
    # As a number, because `load_state_dict` rebuilds whatever is iterable, and spoils a string.
    digest = {_PARTS: zlib.crc32(repr(parts).encode())} if parts else {}
    return {_CHUNK: entry.chunk, _DIM: entry.dim} | digest


class Blockwise:
    def new_state(self, entry: Entry) -> State:
        state = _initial(entry, _rows_first(entry, entry.shard).contiguous())
        if entry.dim is not None and "absmax1" in state:
            state |= _cuts(entry)
        return state | _wrapped_moments(entry, state)

    def conform(self, entry: Entry, state: State) -> None:
        if state.get(_DIM, entry.dim) != entry.dim:
            raise ValueError(
                f"The 8-bit optimizer state of {entry.weight.name} was saved from shards along "
                f"dimension {state[_DIM]}, but the weight is now cut along {entry.dim}. Shard it "
                "as it was, with shard_placement_fn, or start with a new optimizer."
            )
        if _CHUNK in state and state.get(_PARTS) != _cuts(entry).get(_PARTS):
            raise ValueError(
                f"The 8-bit optimizer state of {entry.weight.name} was saved under other tensor or "
                f"expert parallelism than its present placements, {entry.weight.param.placements}. "
                "Split it as it was, or start with a new optimizer."
            )
        for name, scales, codes in (each for each in _MOMENTS if each[0] in state):
            moment, lead = state[name], state[name].dim() - len(entry.shape)
            state[name] = entry.conformed(moment, _dims(entry, moment))
            if entry.dim is None or scales not in state:
                continue
            found = state[scales]
            if found.dim() > lead + 1:
                _read_table(entry, state, name, scales, codes)
            elif isinstance(found, DTensor) or not isinstance(moment, DTensor):
                # From one process. `set_state_dict` has cut its scales as if they were a table.
                found = DTensor.full_tensor(found) if isinstance(found, DTensor) else found
                each = found.repeat_interleave(BLOCK, -1)[..., : entry.shape.numel()]
                each = entry.conformed(each.reshape(moment.shape), _dims(entry, moment))
                each = compat.local(each)
                _requantise(entry, state, name, scales, codes, _rows_first(entry, each))
        if entry.dim is not None and "absmax1" in state:
            state |= _cuts(entry)

    def saved(self, entry: Entry, state: State) -> State:
        """See Note [Block scales]."""
        tables = {
            name: _table(entry, state[name])
            for _, name, _ in _MOMENTS
            if _CHUNK in state and type(state.get(name)) is Tensor
        }
        return state | tables

    def step(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            state, view = entry.state, _rows_first(entry, entry.shard)
            if not view.numel():
                state["step"] += 1
                continue
            own, twin = view.contiguous(), _twin(entry)
            own.grad = _rows_first(entry, entry.grad).contiguous()
            local = twin.state[own] = state | {
                name: _rows_first(entry, compat.local(state[name])).contiguous()
                for name, _, _ in _MOMENTS
                if name in state
            }
            twin.prefetch_state(own)
            twin.update_step(entry.settings, own, *entry.place)
            own.grad = None
            if own is not view:
                view.copy_(own)
            state |= local | _wrapped_moments(entry, local)
        if entries[0].optimizer.is_paged:  # type: ignore[attr-defined]
            from bitsandbytes.utils import sync_gpu

            sync_gpu(entries[0].shard)

    def footprint(self, entries: Sequence[Entry]) -> tuple[int, int]:
        """Returns the bytes of the state and of the step's temporaries.

        Paged state counts too, since it stays on the device while there is room.
        """
        state = step = 0
        for entry in (each for each in entries if each.weight.shard_bytes):
            probe = torch.empty(BLOCK, device="cpu")
            made = _initial(
                entry, probe, is_paged=False, name2qmap={"dynamic": probe, "udynamic": probe}
            )
            per_block = sum(made[n].nbytes for each in _MOMENTS for n in each[:2] if n in made)
            state += per_block * entry.weight.layout.widest // BLOCK
            # A GPU's kernels work in place. The CPU's decode the moments and make temporaries.
            copies = 2 * bool(entry.dim) * entry.weight.shard_bytes
            step = max(step, copies + entry.shard.is_cpu * 6 * 4 * entry.weight.layout.widest)
        return state, step


def _twin(entry: Entry, **attributes: Any) -> Any:
    twin, config = hollow_twin(entry.optimizer), config_of(entry)
    vars(twin).update(attributes, state=defaultdict(dict), get_config=lambda *_: config)
    return twin


def _initial(entry: Entry, param: Tensor, **attributes: Any) -> State:
    twin = _twin(entry, **attributes)
    twin.init_state(entry.settings, param, *entry.place)
    return twin.state.pop(param)


def _rows_first(entry: Entry, part: Tensor) -> Tensor:
    """Moves the sharded dimension first, or second where AdEMAMix has stacked two moments."""
    lead = part.dim() - len(entry.shape)
    return part.movedim(entry.dim + lead, lead) if entry.dim else part


def _dims(entry: Entry, moment: Tensor) -> Dims:
    return [*[None] * (moment.dim() - len(entry.shape)), *entry.dims]


def _wrapped_moments(entry: Entry, state: State) -> State:
    result = {}
    for name in (each[0] for each in _MOMENTS if each[0] in state):
        part, lead = state[name], state[name].dim() - len(entry.shape)
        part = part.movedim(lead, lead + entry.dim) if entry.dim else part
        result[name] = entry.wrap(part, _dims(entry, part))
    return result


def _row_length(entry: Entry) -> int:
    return math.prod(size for dim, size in enumerate(entry.weight.shape) if dim != entry.dim)


def _blocks(entry: Entry, like: Tensor) -> Tensor:
    """Returns the blocks that touch each of this rank's rows, padded by repeating the last."""
    length = _row_length(entry)
    most = (length + 2 * BLOCK - math.gcd(length, BLOCK) - 1) // BLOCK
    starts = torch.arange(entry.span()[1], device=like.device)[:, None] * length
    blocks = starts // BLOCK + torch.arange(most, device=like.device)
    return torch.minimum(blocks, (starts + length - 1) // BLOCK)


def _table_placements(entry: Entry, count: int) -> tuple[Placement, ...]:
    """Returns the placements of a table of scales that has `count` dimensions.

    The first dimensions stack the weight's parts, and the last but one runs over its rows.
    """
    places: list[Placement] = [Replicate()] * entry.mesh.ndim
    for dim, axis in enumerate(entry.own_axes):
        places[axis] = Shard(dim)
    if entry.cuts[entry.axis] is not None:
        places[entry.axis] = Shard(count - 2)
    return tuple(places)


def _table(entry: Entry, scales: Tensor) -> DTensor:
    own, parts = scales[..., _blocks(entry, scales)], map(entry.mesh.size, entry.own_axes)
    shape = torch.Size([*parts, *own.shape[:-2], entry.weight.shape[entry.dim or 0], own.shape[-1]])
    own = own.view(*[1] * len(entry.own_axes), *own.shape)
    return compat.make_dtensor(own, entry.mesh, _table_placements(entry, len(shape)), shape)


def _read_table(entry: Entry, state: State, name: str, scales: str, codes: str) -> None:
    table = compat.local(entry.placed(state[scales], _table_placements(entry, state[scales].dim())))
    table = table[(0,) * len(entry.own_axes)]
    length = _row_length(entry)
    chunk, (start, count) = state[_CHUNK], entry.span()
    if chunk == entry.chunk or not any(n * length % BLOCK for n in (chunk, entry.chunk)):
        state[scales] = table.new_zeros((*table.shape[:-2], -(-count * length // BLOCK)))
        state[scales][..., _blocks(entry, table)] = table
        return
    rows = torch.arange(start, start + count, device=table.device)[:, None]
    columns = (rows % chunk * length % BLOCK + torch.arange(length, device=table.device)) // BLOCK
    each = table.gather(-1, columns.expand(*table.shape[:-1], length))
    _requantise(entry, state, name, scales, codes, each)


def _requantise(
    entry: Entry, state: State, name: str, scales: str, codes: str, each: Tensor
) -> None:
    """Decodes the moment `name`, and quantises it again in this rank's blocks.

    `each` has the old scale of every element of this rank, with the rows first.
    """
    from bitsandbytes.functional import quantize_blockwise

    old, device = _rows_first(entry, compat.local(state[name])), entry.shard.device
    lead, count = old.shape[: old.dim() - len(entry.shape)], entry.shard.numel()
    code = state[codes] = state[codes].to(device)
    values = code[old.to(device).int()] * each.to(device).reshape(old.shape)
    new = torch.zeros((lead.numel(), count), dtype=torch.uint8, device=device)
    maxima = values.new_zeros((lead.numel(), -(-count // BLOCK)))
    for index, flat in enumerate(values.reshape(new.shape) if count else ()):
        new[index], found = quantize_blockwise(flat.contiguous(), code, blocksize=BLOCK)
        maxima[index] = found.absmax
    state[scales] = maxima.view(*lead, maxima.shape[1])
    state |= _wrapped_moments(entry, {name: new.view(old.shape)})


def check_not_sharded_state(optimizer: Any) -> None:
    """For an optimizer with no sharded parameter. See Note [Block scales]."""
    if any(isinstance(state, dict) and _CHUNK in state for state in optimizer.state.values()):
        raise RuntimeError(
            f"This {type(optimizer).__name__} was given the 8-bit state of a sharded job, whose "
            "scales only fsdpc can read. Shard the model first, on any number of ranks, with "
            'torch.compile(model, backend="fsdpc").'
        )
