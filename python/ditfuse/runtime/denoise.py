"""The one denoising loop, and the scheduler that it follows."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, RunError, first_line

# (latents, timestep) -> the model's guided prediction
Predictor = Callable[[Tensor, Tensor], Tensor]
# (steps done, steps in all, latents); called with 0 for the starting noise, then after every step.
StepCallback = Callable[[int, int, Tensor], None]


def make_scheduler(config: dict[str, Any], steps: int, flow_shift: float | None, device: torch.device) -> Any:
    """A new one for each sample, because schedulers remember past steps."""
    import diffusers

    name = str(config.get("_class_name"))
    kind = getattr(diffusers, name, None) if name.endswith("Scheduler") else None
    if kind is None:
        raise InputError(f"the checkpoint's scheduler, {name}, is not one that diffusers has")
    if flow_shift is not None:
        key = "flow_shift" if config.get("use_flow_sigmas") else "shift"
        if key not in inspect.signature(kind).parameters or config.get("use_dynamic_shifting"):
            raise InputError(f"flow_shift (--flow-shift) has no effect on this checkpoint's {name}")
        config = {**config, key: flow_shift}
    try:
        scheduler = kind.from_config(config)
        scheduler.set_timesteps(steps, device=device)
        scheduler.set_begin_index(0)
    except Exception as error:  # Each scheduler has its own way to reject a config.
        raise InputError(f"the checkpoint's {name} cannot be set up: {first_line(error)}") from None
    return scheduler


def denoise(
    predict: Predictor, scheduler: Any, shape: tuple[int, ...], seed: int, on_step: StepCallback | None
) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    latents = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(scheduler.timesteps.device)
    seeded = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
    total = len(scheduler.timesteps)
    if on_step:
        on_step(0, total, latents)
    for step, timestep in enumerate(scheduler.timesteps, 1):
        latents = scheduler.step(predict(latents, timestep), timestep, latents, return_dict=False, **seeded)[0]
        if not latents.isfinite().all():
            raise RunError(
                f"the latents stopped being finite at step {step} of {total}: "
                "a weight is damaged, or the precision is too narrow (fp16 overflows where bf16 does not)"
            )
        if on_step:
            on_step(step, total, latents)
    return latents


def guided(conditional: Predictor, unconditional: Predictor, scale: float) -> Predictor:
    """Classifier-free guidance."""

    def predict(latents: Tensor, timestep: Tensor) -> Tensor:
        towards, away = conditional(latents, timestep), unconditional(latents, timestep)
        return away + scale * (towards - away)

    return predict
