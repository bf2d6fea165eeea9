"""Where results go: checked before the work, named safely, and written whole or not at all."""

import contextlib
import os
import re
import secrets
import sys
import tempfile
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError, RunError

HINT_LETTERS = 48
HINT_BYTES = 96
# Letters and marks by their category, but they show nothing: fillers, joiners and variation selectors.
_INVISIBLE = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]")


def _spelled(letter: str) -> str:
    """As a file name can hold it and stdout can show it. Where the locale lacks it, that is its ASCII base, if any."""
    if unicodedata.category(letter)[0] not in "LMN":
        return " "
    try:
        for encoding in (sys.getfilesystemencoding(), getattr(sys.stdout, "encoding", None) or "utf-8"):
            letter.encode(encoding)
    except UnicodeEncodeError:
        return re.sub("[^A-Za-z0-9]", "", unicodedata.normalize("NFD", letter))
    return letter


def automatic_path(folder: Path, text: str, suffix: str) -> Path:
    """A short name that is not taken, and hints at `text` in its own script."""
    letters = "".join(map(_spelled, _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))))
    hint = "-".join(re.findall(r"\w\S*", letters))[:HINT_LETTERS]  # No word begins with a mark.
    hint = hint.encode()[:HINT_BYTES].decode(errors="ignore").strip("-") or "output"
    while True:
        path = folder / f"{hint}_{time.strftime('%Y%m%d-%H%M%S')}_{secrets.token_hex(4)}{suffix}"
        if not os.path.lexists(path):
            return path


def check_writable(path: Path) -> None:
    """Refuse a path where no file could be saved. Leaves nothing behind."""
    try:
        target = Path(os.path.realpath(path))
        if any(len(os.fsencode(part)) > 255 for part in target.parts):
            raise InputError(f"cannot write {path}: a name is longer than the limit of 255 bytes")
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is a folder or a device, not a file")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: the file is read-only")
        folder = next(parent for parent in target.parents if parent.exists())
        if not folder.is_dir():
            raise InputError(f"cannot write {path}: {folder} is not a folder")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` only if the block finishes."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".ditfuse-{secrets.token_hex(8)}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise RunError(f"could not write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
