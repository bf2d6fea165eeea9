"""Turns what a user gave into an option's value. Like the options, this must not import torch."""

import itertools
import numbers
import os
import re
from collections.abc import Callable
from typing import Any

MAX_TEXT = 100_000
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

# Turns a Python value or a flag's text into the option's value, or raises ValueError with what would be accepted.
Parser = Callable[[Any], Any]


def boolean(value: Any) -> bool:
    if str(value).lower() not in TRUTH:
        raise ValueError("true or false")
    return TRUTH[str(value).lower()]


def text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or len(value) > MAX_TEXT:
        raise ValueError(f"text of at most {MAX_TEXT:,} characters")
    if any("\ud800" <= character <= "\udfff" or character == "\0" for character in value):
        raise ValueError("valid UTF-8 text")
    return value


def nonblank(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("text that is not blank")
    return text(value)


def number(low: float, high: float, whole: bool = False) -> Parser:
    accepted = f"a {'whole ' * whole}number from {low} to {high}"

    def parse(value: Any) -> float:
        try:
            if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
                raise ValueError
            parsed = int(value) if whole else float(value)  # type: ignore[arg-type]
            if parsed != parsed or (not isinstance(value, str) and parsed != value):
                raise ValueError
        except (ValueError, OverflowError):
            raise ValueError(accepted) from None
        if not low <= parsed <= high:
            raise ValueError(f"{accepted} (nearest: {min(max(parsed, low), high)})")
        return parsed

    return parse


def choice(*names: str, **synonyms: str) -> Parser:
    def parse(value: Any) -> str:
        name = synonyms.get(str(value).lower(), str(value).lower())
        if name not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return name

    return parse


def several(parse: Parser) -> Parser:
    """One value or a list of them. On the command line, they follow the flag, or it is repeated."""

    def parse_each(value: Any) -> tuple[Any, ...]:
        return tuple(map(parse, value if isinstance(value, (list, tuple)) else [value]))

    parse_each.takes_list = True  # type: ignore[attr-defined]
    return parse_each


def byte_count(value: Any) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?b)?|(b))?", str(value).strip().lower())
    if not found or isinstance(value, bool) or not 0 < float(found[1]) < 2**63:
        raise ValueError("an amount such as 12GB or 500MiB")
    amount = float(found[1])
    unit = found[2] or ("g" if float(found[1]) <= 4096 and not found[4] else " ")
    return max(int(amount * (1000 if found[3] == "b" else 1024) ** " kmgt".index(unit)), 1)


def image(value: Any) -> Any:
    try:
        return value if type(value).__module__.startswith("PIL.") else nonblank(value)
    except ValueError:
        raise ValueError("a path, an http(s) URL or a PIL image") from None


def timesteps(value: Any) -> tuple[float, ...]:
    steps = several(number(1, 1000))(value.strip("[] ").split(",") if isinstance(value, str) else value)
    if len(steps) > 1000 or any(later >= earlier for earlier, later in itertools.pairwise(steps)):
        raise ValueError("falling timesteps, such as 1000,757,522")
    return steps


def factor(value: Any) -> float:
    """A number, where true is 1 and false is 0."""
    return float(TRUTH[str(value).lower()]) if str(value).lower() in TRUTH else number(0, 100)(value)
