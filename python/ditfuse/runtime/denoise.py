"""The one denoising loop."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import RunError
from .schedulers import without_waiting

# (latents, timestep) -> the model's prediction
Predictor = Callable[[Tensor, float], Tensor]
# (steps done, steps in all, latents); called with 0 for the starting noise, then after every step.
StepCallback = Callable[[int, int, Tensor], None]


def denoise(
    predict: Predictor, scheduler: Any, latents: Tensor, generator: torch.Generator, on_step: StepCallback
) -> Tensor:
    scheduler = without_waiting(scheduler)
    seeded = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
    total = len(scheduler.timesteps)
    on_step(0, total, latents)
    for step, timestep in enumerate(scheduler.timesteps, 1):
        latents = scheduler.step(predict(latents, float(timestep)), timestep, latents, return_dict=False, **seeded)[0]
        on_step(step, total, latents)
    return latents


class FiniteWatch:
    """Raises once the latents are not finite. On a GPU it looks a step behind, so that the queue never runs dry."""

    def __init__(self) -> None:
        self._pending: list[tuple[int, int, Tensor, torch.cuda.Event | None]] = []

    def see(self, done: int, total: int, latents: Tensor) -> None:
        finite, arrival = latents.isfinite().all(), None
        if latents.is_cuda:
            finite = finite.to("cpu", non_blocking=True)
            arrival = torch.cuda.current_stream(latents.device).record_event()
        self._pending.append((done, total, finite, arrival))
        self.catch_up(lag=arrival is not None)

    def catch_up(self, lag: int = 0) -> None:
        while len(self._pending) > lag:
            step, total, finite, event = self._pending.pop(0)
            if event is not None:
                event.synchronize()
            if not finite:
                raise RunError(
                    f"the latents stopped being finite at step {step} of {total}: "
                    "a weight is damaged, or the precision is too narrow (fp16 overflows where bf16 does not)"
                )


def extrapolated(towards: Tensor, away: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance."""
    return away + scale * (towards - away)
