"""What reaches stderr. Progress and notes are never worth a run, so a closed or broken one only silences them."""

import contextlib
import os
import sys
from collections.abc import Iterator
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


@contextlib.contextmanager
def hub_log_level(level: str) -> Iterator[None]:
    """Holds the Hub's client to --log-level: here by its switches, and in the ranks by its variables."""
    from huggingface_hub import utils
    from huggingface_hub.utils import logging

    with contextlib.ExitStack() as undo:

        def export(name: str, value: str) -> None:
            os.environ[name] = value
            undo.callback(os.environ.pop, name)

        if level != "info" and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
            export("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            if not utils.are_progress_bars_disabled():
                utils.disable_progress_bars()
                undo.callback(utils.enable_progress_bars)
        if level == "error" and "HF_HUB_VERBOSITY" not in os.environ:
            export("HF_HUB_VERBOSITY", "error")
            undo.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
        yield
