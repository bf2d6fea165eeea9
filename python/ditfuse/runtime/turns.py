"""Whose turn it is to use a pipeline."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Any

# A callback that takes longer than this may be waiting for another thread that needs the pipeline.
_PATIENCE_SECONDS = 0.1


@dataclasses.dataclass(eq=False)
class _Turn:
    thread: int
    run: Any
    lent_at: float | None = None


class Turns:
    """A re-entrant lock. Turns nest: each ends before the one that it interrupted goes on."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._stack: list[_Turn] = []

    def own_runs(self) -> list[Any]:
        """What each of this thread's turns was taken for, outermost first."""
        return [turn.run for turn in self._stack.copy() if turn.thread == threading.get_ident()]

    @contextlib.contextmanager
    def taking(self, run: Any = None, only_if_idle: bool = False) -> Iterator[bool]:
        """Yields whether it has the turn."""
        turn = _Turn(threading.get_ident(), run)
        try:
            with self._changed:
                while not (only_if_idle or self._is_open()):
                    self._changed.wait(_PATIENCE_SECONDS / 2)
                if is_taken := not (only_if_idle and self._stack):
                    self._stack.append(turn)
            yield is_taken
        finally:
            with self._changed:
                if turn in self._stack:
                    self._stack.remove(turn)
                    self._changed.notify_all()

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Around a call to the user's code."""
        turn = self._stack[-1]
        turn.lent_at = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                turn.lent_at = None
                self._changed.wait_for(lambda: self._stack[-1] is turn)

    def _is_open(self) -> bool:
        if not self._stack or self._stack[-1].thread == threading.get_ident():
            return True
        lent_at = self._stack[-1].lent_at
        return lent_at is not None and time.monotonic() - lent_at > _PATIENCE_SECONDS
