"""A torch.profiler trace of part of a request's first output."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import first_line, note
from ..io.destination import atomic_write


class TraceRequest(NamedTuple):
    path: Path
    last_step: int | None  # -1 for every step; None for every stage


def trace_path(path: Path, rank: int, world: int) -> Path:
    return path.with_name(f"{path.stem}_rank{rank}{path.suffix}") if world > 1 else path


class Trace:
    def __init__(self, wanted: TraceRequest | None, rank: int, world: int) -> None:
        self._wanted = wanted
        self._place = (rank, world)
        self._profiler: torch.profiler.profile | None = None
        self._started = False
        if wanted and wanted.last_step is None:
            self._start()

    def _start(self) -> None:
        if not self._started:
            self._started = True
            self._profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profiler.start()

    def on_step(self, done: int, total: int) -> None:
        if self._wanted and self._wanted.last_step is not None:
            self._start()
            if done in (self._wanted.last_step, total):
                self.stop()

    def stop(self, save: bool = True) -> None:
        profiler = self._profiler
        self._profiler = None
        if profiler and self._wanted:
            profiler.stop()
            if save:
                self._save(profiler, trace_path(self._wanted.path, *self._place))

    def _save(self, profiler: torch.profiler.profile, path: Path) -> None:
        """A trace is never worth the output that it is a trace of."""
        try:
            with atomic_write(path) as partial:
                profiler.export_chrome_trace(str(partial))
                with partial.open("rb") as file:  # The profiler does not report a write that failed.
                    file.seek(-16, os.SEEK_END)
                    if not file.read().rstrip().endswith(b"}"):
                        raise OSError("it was cut off")
        except RuntimeError as error:
            note(f"the trace is not kept: {first_line(error)}")
