"""What a mistyped name may have been. A name that merely looks like another, such as --ep and --dp, means nothing."""

import re
from collections.abc import Iterable

# Leaving one of these out, or adding it, changes no meaning.
_FILLERS = {"size", "path", "num", "enable"}


def suggestion(name: str, known: Iterable[str]) -> str:
    """Words to add to a message, if `name` is one slip away from exactly one known name."""
    typed = _words(name[:100])
    names = {other: _words(other) for other in known if other != name}
    vocabulary = {word for words in names.values() for word in words}
    close = [other for other, words in names.items() if _is_meant(typed, words, vocabulary)]
    return f" (did you mean {close[0]}?)" if len(close) == 1 else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _is_meant(typed: list[str], words: list[str], vocabulary: set[str]) -> bool:
    if "".join(typed) == "".join(words):
        return True
    core = [word for word in typed if word not in _FILLERS]
    if core and core == [word for word in words if word not in _FILLERS]:
        return True
    differing = [pair for pair in zip(typed, words, strict=False) if pair[0] != pair[1]]
    if len(typed) != len(words) or len(differing) != 1:
        return False
    wrong, right = differing[0]
    if right in (f"{wrong}s", wrong.removesuffix("s")):
        return True
    return len(right) > 3 and wrong not in vocabulary and bool(_shortened(wrong) & _shortened(right))


def _shortened(word: str) -> set[str]:
    """Two words share one of these if a letter was added, dropped, replaced or moved."""
    return {word[:at] + word[at + 1 :] for at in range(len(word) + 1)}
