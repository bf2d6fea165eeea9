"""Spreads a DiT's blocks over ranks with torch's FSDP2. No rank ever holds more than one whole tensor to load them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ...io.weight import Weight
from ..offload import WeightGroup, buffer_of


def is_sharded(module: nn.Module) -> bool:
    return hasattr(module, "shards")


def _hold_bytes_as_floats(blocks: Iterable[nn.Module]) -> None:
    """torch 2.11's FSDP wraps every weight as one that needs a gradient, which bytes cannot. It only copies them."""
    for layer in (layer for block in blocks for layer in block.modules()):
        for name, weight in layer.named_parameters(recurse=False):
            if weight.dtype == torch.int8:
                layer.register_parameter(name, nn.Parameter(weight.view(torch.float32), requires_grad=False))


def shard(module: Any, blocks: Sequence[tuple[nn.Module, WeightGroup]], mesh: Any, device: torch.device) -> None:
    from torch.distributed.fsdp import fully_shard

    if not is_sharded(module):
        _hold_bytes_as_floats(block for block, _ in blocks)
        rest = set(module.parameters()).difference(*(block.parameters() for block, _ in blocks))
        sharded = [fully_shard(block, mesh=mesh, reshard_after_forward=True) for block, _ in blocks]
        # The root holds nothing, but gives the blocks one set of streams, so each can fetch the next.
        fully_shard(module, mesh=mesh, ignored_params=rest)
        for block, following in itertools.pairwise(sharded):
            block.set_modules_to_forward_prefetch([following])
        module.shards = [block for block, _ in blocks]
    for block in module.shards:
        block.to_empty(device=device)
    read(module, (weight for _, group in blocks for weight in group.weights), device)
    # FSDP2 joins the blocks to their root at the root's first call, and some pipelines call only the blocks.
    module.forward = lambda: None
    module()
    del module.forward


def read(module: nn.Module, weights: Iterable[Weight], device: torch.device) -> None:
    for weight in weights:
        spread: Any = module.get_parameter(weight.names[0])
        whole = weight.view(buffer_of(weight.nbytes, device))
        mesh = spread.device_mesh
        weight.read_into(whole, device)
        whole = whole.view(spread.dtype)
        local = spread.to_local()
        rows = -(-len(whole) // mesh.size(-1))
        local.copy_(whole[rows * mesh.get_local_rank(mesh.ndim - 1) :][: len(local)])


def drop_prefetched(module: Any) -> None:
    """A block that was fetched ahead and then skipped would otherwise run with its weights as they were."""
    for block in module.shards:
        block.unshard()
        block.reshard()


def free(module: Any) -> None:
    for block in module.shards:
        block.reshard()
        block.to_empty(device="meta")
