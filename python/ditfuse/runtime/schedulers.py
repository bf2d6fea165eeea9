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

    The picture models give `mu`, the logarithm of the shift for their size, and space their sigmas evenly.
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
    small, large = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
    low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
    return low + (high - low) * (tokens - small) / (large - small)


class Renoising:
    """The sampler of few-step (DMD) models: predict the clean sample, then add fresh noise for the next timestep."""

    def __init__(self, timesteps: Sequence[float]) -> None:
        self.config: dict[str, Any] = {}
        self.timesteps, self._following = torch.tensor(timesteps, device="cpu"), iter([*timesteps[1:], 0.0])

    def step(
        self, velocity: Tensor, timestep: Tensor, latents: Tensor, generator: torch.Generator, return_dict: bool
    ) -> tuple[Tensor]:
        clean, sigma = latents - float(timestep) / 1000 * velocity, next(self._following) / 1000
        return (clean.lerp(noise(latents.shape, generator, latents.device), sigma) if sigma else clean,)


def noise(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else drawn.to(device)


def without_waiting(scheduler: Any) -> Any:
    linear = type(scheduler).__name__ == "UniPCMultistepScheduler" and not scheduler.config.thresholding
    return _LinearSteps(scheduler) if linear and not scheduler.solver_p else scheduler


class _LinearSteps:
    """diffusers' UniPC solves for its coefficients on the latents' device, and waits there several times a step.

    Its update is linear. So it is run on unit vectors on the CPU, and the sums that it finds are made on the device.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self.timesteps = scheduler, scheduler.timesteps
        self._remembered: list[Tensor | None] = [None] * (1 + len(scheduler.model_outputs))

    def step(self, velocity: Tensor, timestep: Tensor, latents: Tensor, return_dict: bool) -> tuple[Tensor]:
        scheduler, terms = self._scheduler, [velocity, latents, *self._remembered]
        units = torch.eye(len(terms), dtype=torch.float64, device="cpu")[:, None]
        stand_ins = [None if term is None else unit for term, unit in zip(terms, units, strict=True)]
        scheduler.last_sample, *scheduler.model_outputs = stand_ins[2:]
        result = scheduler.step(units[0], timestep, units[1], return_dict=False)[0]
        kept = scheduler.last_sample, *scheduler.model_outputs
        self._remembered = [None if weights is None else _weighted(terms, weights) for weights in kept]
        return (_weighted(terms, result),)


def _weighted(terms: Sequence[Any], weights: Tensor) -> Tensor:
    pairs = [(term, weight) for term, weight in zip(terms, weights[0].tolist(), strict=True) if term is not None]
    (first, factor), *others = [pair for pair in pairs if pair[1]] or pairs[:1]
    total = first if factor == 1 and not others else first * factor
    for term, weight in others:
        total.add_(term, alpha=weight)
    return total
