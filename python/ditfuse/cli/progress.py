"""Watches the denoising steps: a progress bar, step times and the profiler."""

import time
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..io.destination import atomic_write, check_writable
from .arguments import OutputOptions


class Trace:
    """A torch.profiler trace of part of the first output."""

    def __init__(self, path: Path, flags: OutputOptions) -> None:
        check_writable(path)
        self.path, self.all_stages = path, flags.profile_all_stages
        self.last_step = None if self.all_stages else flags.num_profiled_timesteps or 5
        self._profiler: torch.profiler.profile | None = None
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started, self._profiler = True, torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()

    def stop(self, save: bool = True) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
            if save:
                with atomic_write(self.path) as partial:
                    profiler.export_chrome_trace(str(partial))


class Progress:
    def __init__(self, visible: bool, trace: Trace | None) -> None:
        self._visible, self._trace = visible, trace
        self._bar: Any = None
        self._step_seconds: list[float] = []
        self._step_started = 0.0

    def on_step(self, done: int, total: int, latents: torch.Tensor) -> None:
        if done == 0:
            self._bar = tqdm(total=total, desc="denoising", unit="step", disable=not self._visible)
        else:
            self._step_seconds.append(time.perf_counter() - self._step_started)
            self._bar.update()
        if done == total:
            self._bar.close()
        if self._trace and not self._trace.all_stages:
            self._trace.start()
            if done in (self._trace.last_step, total):
                self._trace.stop()
        self._step_started = time.perf_counter()

    def finish_output(self) -> list[float]:
        """The seconds that each of its steps took."""
        if self._trace:
            self._trace.stop()
        seconds, self._step_seconds = self._step_seconds, []
        return seconds

    def __enter__(self) -> "Progress":
        if self._trace and self._trace.all_stages:
            self._trace.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._trace:
            self._trace.stop(save=False)
