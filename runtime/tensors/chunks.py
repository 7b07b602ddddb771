"""Tells torch.distributed.checkpoint where a strided shard lies.

DTensor reports every shard as one block. A rank's part of a packed weight, such as a gate and an up
projection in one, is several, so a load would put the wrong rows in it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.tensors.pieces import Piece, index_of, pieces_of, runs_of


def is_strided(value: Any) -> bool:
    if not isinstance(value, DTensor):
        return False
    with compat.no_torch_function():
        return any(compat.split_factor(each) > 1 for each in value.placements) and value.numel() > 0


def _pieces(tensor: DTensor) -> dict[torch.Size, Piece]:
    with compat.no_torch_function():
        pieces = pieces_of(runs_of(tensor.shape, tensor.device_mesh, tensor.placements))
    return {torch.Size(each.start for each in piece.whole): piece for piece in pieces}


def chunk_list(tensor: DTensor) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    if not is_strided(tensor):
        with compat.no_torch_function():  # so that the shard does not count as lent
            return DTensor.__create_chunk_list__(tensor)
    return [
        ChunkStorageMetadata(offsets, torch.Size(map(len, piece.whole)))
        for offsets, piece in _pieces(tensor).items()
    ]


def write_items(tensor: DTensor, fqn: str, object: Any) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    if not is_strided(tensor):
        with compat.no_torch_function():
            return DTensor.__create_write_items__(tensor, fqn, object)
    properties = metadata.TensorProperties.create_from_tensor(compat.local(tensor))
    return [
        planner.WriteItem(
            metadata.MetadataIndex(fqn, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, tensor.shape),
        )
        for chunk in chunk_list(tensor)
    ]


def tensor_shard(tensor: DTensor, index: Any) -> Tensor:
    if not is_strided(tensor):
        with compat.no_torch_function():
            return DTensor.__get_tensor_shard__(tensor, index)
    return tensor.to_local()[index_of(_pieces(tensor)[index.offset].local)]
