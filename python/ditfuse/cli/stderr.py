"""Progress and notes are never worth a run, so a stderr that is closed or broken only silences them."""

import contextlib
import os
import sys
from typing import Any


class _Tolerant:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._silenced_on_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._silenced_on_error():
            self._stream.flush()

    @contextlib.contextmanager
    def _silenced_on_error(self) -> Any:
        try:
            yield
        except OSError:  # Without this, Python would fail again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def tolerant_stderr() -> Any:
    if sys.stderr is not None:
        return _Tolerant(sys.stderr)
    # Otherwise the next file to be opened would get descriptor 2, and whatever libraries write there.
    null = open(os.devnull, "w")  # noqa: SIM115
    os.dup2(null.fileno(), 2)
    os.set_inheritable(2, True)
    return null
