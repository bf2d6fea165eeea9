"""The errors and warnings that ditfuse raises on purpose. Their messages are meant to be shown as they are."""

import contextlib
import difflib
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

# cuDNN finds no engine when none has room for its workspace.
_OUT_OF_MEMORY = re.compile(
    "DefaultCPUAllocator|out of memory|_STATUS_ALLOC_FAILED|ALLOCATION_FAILED|miopenStatusAllocFailed"
    "|unable to find an engine"
)


class InputError(ValueError):
    """An argument, option or file cannot be used. The command line exits with 2."""


class BackendError(InputError):
    """A backend that the caller named cannot run this call."""


class FaultyBackendError(BackendError):
    """It would take the call, but on a small input it was wrong or could not be launched."""


class MissingPackageError(InputError, ImportError):
    """What was asked for needs a package that is not installed."""


class RunError(RuntimeError):
    """A valid request failed while running. The command line exits with 1."""


class DecodingError(RunError):
    """Sampling finished, but decoding did not fit in memory. `pipe.decode(error.latents)` can be tried elsewhere."""

    def __init__(
        self, reason: str, latents: Any, settings: dict[str, Any], audio: Any, sample_rate: int | None
    ) -> None:
        super().__init__(reason, latents, settings, audio, sample_rate)
        self.reason, self.latents, self.settings, self.audio, self.sample_rate = self.args

    def __str__(self) -> str:
        return f"{self.reason}; give this error's .latents to pipe.decode on a larger device, or on the CPU"


class DitfuseWarning(UserWarning):
    """The work goes on, but not quite as the caller may expect."""


def note(message: str) -> None:
    warnings.warn(message, DitfuseWarning, stacklevel=2)


# Python's own recorder of warnings is shared by all threads.
_listener: ContextVar[Callable[[str], object] | None] = ContextVar("ditfuse_notes", default=None)


@contextlib.contextmanager
def routing_notes() -> Iterator[None]:
    """Makes `notes_to` work. It changes the whole process, so only a front end enters it, in its main thread."""
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *rest: Any) -> None:
        listener = _listener.get()
        if listener and issubclass(category, DitfuseWarning):
            listener(str(message))
        else:
            show_others(message, category, *rest)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def notes_to(listener: Callable[[str], object]) -> Iterator[None]:
    """Gives this thread's notes to `listener`, in place of showing them."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def is_out_of_memory(error: BaseException) -> bool:
    """Each library has its own way to say so."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.75)
    return f" (did you mean {close[0]}?)" if close else ""


def listed(names: Collection[str], limit: int = 4) -> str:
    shown = ", ".join(sorted(names)[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown
