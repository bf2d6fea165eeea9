"""Where a diffusers pipeline's networks are kept, by diffusers' own kinds of offload."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from diffusers.hooks import apply_group_offloading

from ...options import EngineOptions
from ...runtime.device import free_device_bytes
from .engine import is_denoiser

RESIDENT = "every network stays on the device"
BY_NETWORK = "one network at a time is on the device"
BY_BLOCK = "the denoiser's blocks and the encoders' layers take turns on the device"
_FOR_WEIGHTS = 0.7  # of the memory. The rest is for activations, of which nothing is known.


def choose(engine: EngineOptions, networks: Mapping[str, Any], device: torch.device) -> str:
    """diffusers offloads all of a pipeline or none, so what is asked for one network holds for all."""
    if device.type == "cpu":
        return RESIDENT
    modes = set((engine.component_residency or {}).values())
    room = _FOR_WEIGHTS * min(free_device_bytes(device), engine.max_memory or 2**63)
    needs = [sum(tensor.nbytes for tensor in network.parameters()) for network in networks.values()]
    if engine.dit_layerwise_offload or "layerwise-offload" in modes or engine.performance_mode == "memory":
        return BY_BLOCK
    if max(needs) > room and engine.dit_layerwise_offload is None:
        return BY_BLOCK
    flags = [engine.text_encoder_cpu_offload, engine.image_encoder_cpu_offload, engine.vae_cpu_offload]
    if engine.dit_cpu_offload or any(flags) or "component-offload" in modes:
        return BY_NETWORK
    return BY_NETWORK if sum(needs) > room and engine.dit_cpu_offload is None else RESIDENT


def place(plan: str, networks: Mapping[str, Any], device: torch.device, pins: bool) -> None:
    if plan == BY_NETWORK:
        manager = diffusers.ComponentsManager()
        for name, network in networks.items():
            manager.add(name, network)
        manager.enable_auto_cpu_offload(device, offload_strategy=lambda hooks, **_: hooks)
        return
    for name, network in networks.items():
        if plan == BY_BLOCK and is_denoiser(name):
            ahead = {"use_stream": device.type == "cuda", "low_cpu_mem_usage": not pins}
            apply_group_offloading(network, device, num_blocks_per_group=1, **ahead)
        elif plan == BY_BLOCK and name.startswith(("text_encoder", "prompt_enhancer")):
            apply_group_offloading(network, device, offload_type="leaf_level")
        else:
            network.to(device)
