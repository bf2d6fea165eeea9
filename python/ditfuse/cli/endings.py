"""Saves outputs so that Ctrl-C, a hang-up or SIGTERM leaves no partial file, and loses no finished one."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..io import media
from ..runtime import device as devices
from ..runtime.output import Output


def saved(
    chunks: Iterable[Output], files: media.ChunkFiles | None, keeps_part: bool
) -> Iterator[tuple[Output, Path | None]]:
    """Writes chunks as they come, and yields each output's last once its file is whole."""
    if files is None:
        yield from ((chunk, None) for chunk in chunks if chunk.final)
        return
    seconds: dict[int, dict[str, float]] = {}
    with contextlib.ExitStack() as signals, files:
        try:
            for chunk in chunks:
                if not files.unfinished:
                    signals.enter_context(_endings_as_interrupts())
                with devices.timed(seconds.setdefault(chunk.number, {}), "saving"):
                    files.add(chunk.number, chunk)
                if not chunk.final:
                    continue
                with _endings_delayed():
                    with devices.timed(seconds[chunk.number], "saving"):
                        path = files.finish(chunk.number)
                    chunk.timings |= seconds.pop(chunk.number)
                    yield chunk, path
                if not files.unfinished:
                    signals.close()
        except KeyboardInterrupt:
            with contextlib.suppress(KeyboardInterrupt), _endings_delayed():
                kept = [files.finish(number) for number in list(files.unfinished) if keeps_part]
            for path in kept:
                with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
                    print(path, flush=True)
            raise


def _signals(*names: str) -> list[signal.Signals]:
    """Those of them that this thread can handle."""
    is_main = threading.current_thread() is threading.main_thread()
    return [getattr(signal, name) for name in names if is_main and hasattr(signal, name)]


@contextlib.contextmanager
def _endings_delayed() -> Iterator[None]:
    """While a file is being finished, when an interrupt would cost all of it."""
    received = []
    endings = [ending for ending in _signals("SIGINT", "SIGTERM", "SIGHUP") if callable(signal.getsignal(ending))]
    handlers = {ending: signal.signal(ending, lambda number, _: received.append(number)) for ending in endings}
    try:
        yield
    finally:
        for ending, handler in handlers.items():
            signal.signal(ending, handler)
    if received:
        signal.raise_signal(received[0])


@contextlib.contextmanager
def _endings_as_interrupts() -> Iterator[None]:
    """While a file is half written. At other times, dying at once is better than waiting for a kernel to return."""
    ours = [ending for ending in _signals("SIGTERM", "SIGHUP") if signal.getsignal(ending) == signal.SIG_DFL]

    def interrupt(*_: object) -> None:
        for ending in ours:  # A closing terminal hangs up twice.
            signal.signal(ending, signal.SIG_IGN)
        raise KeyboardInterrupt

    try:
        for ending in ours:
            signal.signal(ending, interrupt)
        yield
    finally:
        for ending in ours:
            signal.signal(ending, signal.SIG_DFL)
