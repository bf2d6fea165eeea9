"""Turns what diffusers and transformers log or raise into ditfuse's notes and errors."""

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from ...errors import InputError, RunError, first_line, is_out_of_memory, note

_IRRELEVANT = re.compile(r"experimental feature|requires torchvision.*falling back|safe(ly| to) ignore|float32: \[\]")
_listener: ContextVar[Callable[[str], object] | None] = ContextVar("library_warnings", default=None)


def _is_shown(record: logging.LogRecord) -> bool:
    listener = _listener.get()
    if listener is None or record.levelno < logging.WARNING:
        return True
    message = " ".join(record.getMessage().split())
    # An error is logged on its way up, and will be reported when it arrives.
    if record.levelno == logging.WARNING and not _IRRELEVANT.search(message):
        listener(f"{record.name.partition('.')[0]} says: {message[:500]}")
    return False


@contextlib.contextmanager
def warnings_to(listener: Callable[[str], object] = note) -> Iterator[None]:
    """Those that the libraries log in this thread."""
    for library in ("diffusers", "transformers"):
        for handler in logging.getLogger(library).handlers:
            handler.addFilter(_is_shown)
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def without_deprecations() -> Iterator[None]:
    """Some of diffusers' networks are built from its own deprecated layers, which no user can help."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        yield


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Around a library's reading of the user's files, for whose faults it has no one kind of error."""
    try:
        yield
    except (InputError, RunError, Warning):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(f"out of memory: {what} ({first_line(error)})") from None
        raise InputError(f"{what}: {' '.join(str(error).split())[:300] or first_line(error)}") from error
