"""The schedulers that the denoising loop follows."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, first_line
from ..options import SamplingOptions

# What a change of solver keeps of the checkpoint's config.
_SCHEDULE_KEYS = ("num_train_timesteps", "use_dynamic_shifting", "time_shift_type", "shift_terminal")
_EULER = "FlowMatchEulerDiscreteScheduler"
_UNIPC = "UniPCMultistepScheduler"


def make_scheduler(
    config: dict[str, Any], options: SamplingOptions, mu: float | None = None, sigmas: np.ndarray | None = None
) -> Any:
    """A new one for each sample, because schedulers remember past steps.

    `sigmas` are the family's own, before the shift; without them the scheduler spaces its steps itself. `mu` is the
    logarithm of the shift for this size.
    """
    import diffusers

    steps = options.num_inference_steps
    if options.sigmas:
        sigmas = np.array(options.sigmas)
    elif sigmas is None and options.scheduler in ("euler", "lcm"):
        sigmas = even_sigmas(steps)  # Left to itself, diffusers' Euler shifts its last sigma twice.
    if options.scheduler:
        config = with_solver(config, options.scheduler)
    name = str(config.get("_class_name"))
    kind = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if kind is None:
        raise InputError(f"the checkpoint's scheduler, {name}, is not one that diffusers has; choose a --scheduler")
    if options.flow_shift is not None:
        if _shift_key(config) not in inspect.signature(kind).parameters:
            raise InputError(f"flow_shift (--flow-shift) has no effect on this checkpoint's {name}")
        # A shift that is asked for is the whole of the warp, as it is in the recipes that name one.
        config = {**config, _shift_key(config): options.flow_shift, "use_dynamic_shifting": False}
        config.pop("shift_terminal", None)
    if options.sigmas and "sigmas" not in inspect.signature(kind.set_timesteps).parameters:
        raise InputError(f"this checkpoint's {name} takes no sigmas (--sigmas); choose a --scheduler")
    spacing: dict[str, Any] = {"num_inference_steps": steps} if sigmas is None else {"sigmas": sigmas}
    if config.get("use_dynamic_shifting"):
        spacing["mu"] = mu
    try:
        scheduler = kind.from_config(config)
        with np.errstate(all="ignore"):
            scheduler.set_timesteps(**spacing, device="cpu")
        scheduler.set_begin_index(0)
    except Exception as error:  # Each scheduler has its own way to reject a config.
        raise InputError(f"the checkpoint's {name} cannot be set up: {first_line(error)}") from None
    levels = scheduler.sigmas[:-1] if name == _UNIPC else scheduler.timesteps
    if not levels.isfinite().all():
        raise InputError(f"the checkpoint's {name} has no schedule of {steps} step(s); use more, or a --flow-shift")
    if name == _UNIPC and not ((levels.diff() < 0).all() and levels[-1] > 0):
        raise InputError("after the shift, some sigmas are too close together for UniPC; use --scheduler euler")
    return DMDScheduler(scheduler.timesteps.tolist(), scheduler.config) if options.scheduler == "lcm" else scheduler


def first_step(solver: Any, options: SamplingOptions) -> int:
    """A strength below 1 leaves out the noisiest steps."""
    steps = options.num_inference_steps
    return 0 if options.strength is None else int(steps - steps * options.strength) * solver.order


def even_sigmas(steps: int) -> np.ndarray:
    return np.linspace(1.0, 1 / steps, steps)


def with_solver(config: dict[str, Any], solver: str) -> dict[str, Any]:
    """The same schedule for another solver. lcm takes Euler's timesteps."""
    name = _UNIPC if solver == "unipc" else _EULER
    if config.get("_class_name") == name:
        return {**config, "stochastic_sampling": False} if name == _EULER else config
    kept = {key: config[key] for key in _SCHEDULE_KEYS if key in config} | {"_class_name": name}
    shift = config.get(_shift_key(config), 1.0)
    if name == _EULER:
        return {**kept, "shift": shift}
    return {**kept, "prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}


def fixed_shift(config: Mapping[str, Any]) -> float | None:
    """None where it depends on the size."""
    return None if config.get("use_dynamic_shifting") else config.get(_shift_key(config))


def _shift_key(config: Mapping[str, Any]) -> str:
    return "flow_shift" if config.get("use_flow_sigmas") else "shift"


def shift_for_size(config: dict[str, Any], tokens: int) -> float:
    """mu, on the line through the scheduler's two points."""
    small = config.get("base_image_seq_len", 256)
    large = config.get("max_image_seq_len", 4096)
    low = config.get("base_shift", 0.5)
    high = config.get("max_shift", 1.15)
    return low + (high - low) * (tokens - small) / (large - small)


class DMDScheduler:
    """The sampler of few-step models: predict the clean sample, then add fresh noise for the next timestep."""

    order = 1

    def __init__(self, timesteps: Sequence[float], config: Mapping[str, Any] | None = None) -> None:
        self.config = config or {}
        self.timesteps = torch.tensor(timesteps, device="cpu")
        self.sigmas = [timestep / 1000 for timestep in (*timesteps, 0.0)]
        self.set_begin_index(0)

    def set_begin_index(self, step: int) -> None:
        self._following = iter(self.sigmas[step + 1 :])

    def step(
        self, velocity: Tensor, timestep: Tensor, latents: Tensor, generator: torch.Generator, return_dict: bool
    ) -> tuple[Tensor]:
        clean = latents - float(timestep) / 1000 * velocity
        sigma = next(self._following)
        return (clean.lerp(noise(latents.shape, generator, latents.device), sigma) if sigma else clean,)


def noise(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)
    is_upload = drawn.is_cpu and device.type == "cuda"
    return drawn.pin_memory().to(device, non_blocking=True) if is_upload else drawn.to(device)
