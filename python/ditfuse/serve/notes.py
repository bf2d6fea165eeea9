"""Passes the pipeline's warnings, such as that a prompt was cut short, to the client whose request caused them."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from ..errors import DitfuseWarning

MAX_NOTES = 16
# Python's own recorder is shared by all threads.
_current: ContextVar[list[str] | None] = ContextVar("notes", default=None)


@contextlib.contextmanager
def routed() -> Iterator[None]:
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *rest: Any) -> None:
        notes = _current.get()
        if notes is None or not issubclass(category, DitfuseWarning):
            show_others(message, category, *rest)
        elif str(message) not in notes and len(notes) < MAX_NOTES:
            notes.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", DitfuseWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def collected(notes: list[str]) -> Iterator[list[str]]:
    """This thread's, while they are `routed`."""
    token = _current.set(notes)
    try:
        yield notes
    finally:
        _current.reset(token)
