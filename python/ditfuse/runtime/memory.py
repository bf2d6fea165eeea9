"""Decides where each component's weights stay, from the flags and the memory that is free."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..errors import InputError
from . import devices
from .component import Component, Mode, Placement
from .options import EngineOptions

# From the one that it costs most to move, since it runs at every step, to the one that it costs least.
_STAGES = ("dit", "vae", "image_encoder", "text_encoder")
_WORDS = {"resident": "resident", "whole": "offloaded", "layerwise": "layer by layer", "sharded": "sharded"}


def _stage(component: Component) -> str:
    return "dit" if component.role == "expert" else component.role


def _size(component: Component) -> int:
    rest, table, blocks = component.sizes
    return rest + table + sum(blocks)


def _choices(stage: str, members: Sequence[Component], engine: EngineOptions) -> list[Mode]:
    """The modes that the flags allow, fastest first."""
    if stage == "dit" and engine.use_fsdp_inference:
        return ["sharded"]
    if stage == "dit" and engine.dit_layerwise_offload:
        return ["layerwise"]
    offload = getattr(engine, f"{stage}_cpu_offload")
    idle_mostly = any(c.role == "expert" or ("encoder" in stage and _size(c) > 2**30) for c in members)
    allowed: dict[Mode, bool] = {
        "resident": offload is False or (offload is None and not idle_mostly),
        "whole": offload is not False,
        "layerwise": engine.dit_layerwise_offload is None and not engine.enable_breakable_cuda_graph
        if stage == "dit"
        else stage != "vae" and offload is not False,
    }
    return [mode for mode in allowed if allowed[mode]]


def _needs(components: Sequence[Component], modes: Mapping[str, Mode], shards: int) -> dict[str, int]:
    """The bytes of weights on the device during each stage."""
    always, lent, experts = 0, dict.fromkeys(_STAGES, 0), [0]
    for component in components:
        (rest, table, blocks), mode = component.sizes, modes[_stage(component)]
        always += {"resident": rest + table + sum(blocks), "sharded": rest + sum(blocks) // shards}.get(mode, 0)
        two_blocks = 2 * max(blocks, default=0)
        visiting = {"whole": rest + sum(blocks), "layerwise": rest + two_blocks, "sharded": two_blocks}.get(mode, 0)
        if component.role == "expert":
            experts.append(visiting)
        else:
            lent[component.role] += visiting
    lent["dit"] += max(experts)
    return {stage: always + lent[stage] for stage in _STAGES}


def plan(
    components: Sequence[Component],
    engine: EngineOptions,
    activations: Mapping[str, int],
    certain: bool,
    neighbours: int = 1,
    mesh: Any = None,
) -> str:
    """Set each component's placement, and describe them in a line.

    `activations` are each stage's estimated bytes, and `certain` if they are those of the actual request. `neighbours`
    ranks share this machine's memory.
    """
    device, host = components[0].device, devices.free_host_bytes() // neighbours
    free = host if device.type == "cpu" else devices.free_device_bytes(device)
    budget, shards = min(engine.max_memory or free, free), 1 if mesh is None else mesh.size(-1)
    choices = [_choices(stage, [c for c in components if _stage(c) == stage], engine) for stage in _STAGES]

    def shortfall(modes: Mapping[str, Mode]) -> int:
        needs = _needs(components, modes, shards)
        return sum(max(need + activations.get(stage, 0) - budget, 0) for stage, need in needs.items())

    modes = min((dict(zip(_STAGES, chosen, strict=True)) for chosen in itertools.product(*choices)), key=shortfall)
    needs = _needs(components, modes, shards)
    # Only half of an estimate is sure enough to refuse by. Decoding can still fall back on tiles.
    needs["dit"] += activations["dit"] // 2 * certain
    if (least := max(needs.values())) > budget:
        limit = "--max-memory allows" if budget == engine.max_memory else f"{device} has free"
        raise InputError(
            f"nothing fits: with all the offloading that the flags allow, the {max(needs, key=needs.__getitem__)} "
            f"stage needs {readable(least)}, and {readable(budget)} is what {limit}; try a smaller size, "
            "a quantised --transformer-path, or more GPUs"
        )
    described, spare = [], 0 if device.type == "cpu" else int(0.8 * host)
    for component in sorted(components, key=lambda c: _STAGES.index(_stage(c))):
        mode, (rest, _, blocks) = modes[_stage(component)], component.sizes
        moves, size = mode in ("whole", "layerwise"), rest + sum(blocks)
        # Pinned memory comes in powers of two.
        rounded = sum(1 << (nbytes - 1).bit_length() for nbytes in (rest, *blocks))
        pinned = moves and engine.pin_cpu_memory and device.type == "cuda" and rounded <= spare
        in_host = moves and size <= spare
        spare -= rounded if pinned else size * in_host
        component.placement = Placement(mode, in_host, pinned, mesh)
        source = f" from {'RAM' if in_host else 'disk'}" * moves
        described.append(f"{component.name} {readable(_size(component))} {_WORDS[mode]}{source}")
    return f"{readable(budget)} on {device}: {', '.join(described)}"


def readable(nbytes: int) -> str:
    unit, scale = next(((u, s) for u, s in (("GiB", 2**30), ("MiB", 2**20)) if nbytes >= s), ("KiB", 2**10))
    return f"{nbytes / scale:.1f} {unit}"


def return_cached_memory(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        getattr(torch._C, "_host_emptyCache", lambda: None)()  # pinned memory
