"""A torch.profiler trace of part of a request's first output."""

from pathlib import Path

import torch

from ..io.destination import atomic_write
from .request import TraceRequest


def trace_path(path: Path, rank: int, world: int) -> Path:
    return path.with_name(f"{path.stem}_rank{rank}{path.suffix}") if world > 1 else path


class Trace:
    def __init__(self, wanted: TraceRequest | None, rank: int, world: int) -> None:
        self._wanted, self._place = wanted, (rank, world)
        self._profiler: torch.profiler.profile | None = None
        self._started = False
        if wanted and wanted.last_step is None:
            self._start()

    def _start(self) -> None:
        if not self._started:
            self._started, self._profiler = True, torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()

    def on_step(self, done: int, total: int) -> None:
        if self._wanted and self._wanted.last_step is not None:
            self._start()
            if done in (self._wanted.last_step, total):
                self.stop()

    def stop(self, save: bool = True) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler and self._wanted:
            profiler.stop()
            if save:
                with atomic_write(trace_path(self._wanted.path, *self._place)) as partial:
                    profiler.export_chrome_trace(str(partial))
