"""The schedulers that the denoising loop follows."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, first_line


def make_scheduler(config: dict[str, Any], steps: int, flow_shift: float | None, mu: float | None = None) -> Any:
    """A new one for each sample, because schedulers remember past steps.

    The image models give `mu`, the logarithm of the shift for their size, and space their sigmas evenly.
    """
    import diffusers

    name = str(config.get("_class_name"))
    kind = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if kind is None:
        raise InputError(f"the checkpoint's scheduler, {name}, is not one that diffusers has")
    if flow_shift is not None:
        key = "flow_shift" if config.get("use_flow_sigmas") else "shift"
        if key not in inspect.signature(kind).parameters:
            raise InputError(f"flow_shift (--flow-shift) has no effect on this checkpoint's {name}")
        config = {**config, key: flow_shift} | ({"use_dynamic_shifting": False} if mu is not None else {})
    try:
        scheduler = kind.from_config(config)
        with np.errstate(all="ignore"):
            if mu is None:
                scheduler.set_timesteps(steps, device="cpu")
            else:
                scheduler.set_timesteps(sigmas=np.linspace(1.0, 1 / steps, steps), mu=mu, device="cpu")
        scheduler.set_begin_index(0)
    except Exception as error:  # Each scheduler has its own way to reject a config.
        raise InputError(f"the checkpoint's {name} cannot be set up: {first_line(error)}") from None
    if not scheduler.timesteps.isfinite().all():
        raise InputError(f"the checkpoint's {name} has no schedule of {steps} step(s); use more")
    return scheduler


def shift_for_size(config: dict[str, Any], tokens: int) -> float:
    """mu, on the line through the scheduler's two points."""
    small = config.get("base_image_seq_len", 256)
    large = config.get("max_image_seq_len", 4096)
    low = config.get("base_shift", 0.5)
    high = config.get("max_shift", 1.15)
    return low + (high - low) * (tokens - small) / (large - small)


class DMDScheduler:
    """The sampler of few-step models: predict the clean sample, then add fresh noise for the next timestep."""

    def __init__(self, timesteps: Sequence[float]) -> None:
        self.config: dict[str, Any] = {}
        self.timesteps = torch.tensor(timesteps, device="cpu")
        self._following = iter([*timesteps[1:], 0.0])

    def step(
        self, velocity: Tensor, timestep: Tensor, latents: Tensor, generator: torch.Generator, return_dict: bool
    ) -> tuple[Tensor]:
        clean = latents - float(timestep) / 1000 * velocity
        sigma = next(self._following) / 1000
        return (clean.lerp(noise(latents.shape, generator, latents.device), sigma) if sigma else clean,)


def noise(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else drawn.to(device)
