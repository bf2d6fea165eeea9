"""Watches the denoising steps: a progress bar, and their times."""

import time
from typing import Any

from tqdm import tqdm


class Progress:
    def __init__(self, visible: bool) -> None:
        self._visible = visible
        self._bar: Any = None
        self._step_seconds: list[float] = []
        self._step_started = 0.0

    def on_progress(self, done: int, total: int) -> None:
        if done == 0:
            self._bar = tqdm(total=total, desc="denoising", unit="step", disable=not self._visible)
        else:
            self._step_seconds.append(time.perf_counter() - self._step_started)
            self._bar.update()
        if done == total:
            self._bar.close()
        self._step_started = time.perf_counter()

    def finish_output(self) -> list[float]:
        """The seconds that each of its steps took."""
        seconds = self._step_seconds
        self._step_seconds = []
        return seconds

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
