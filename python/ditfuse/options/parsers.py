"""Turns what a user gave into an option's value. Like the options, this must not import torch."""

import itertools
import json
import numbers
import os
import re
import reprlib
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

MAX_TEXT = 100_000
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

# Turns a Python value or a flag's text into the option's value, or raises ValueError with what would be accepted.
Parser = Callable[[Any], Any]


class _Brief(reprlib.Repr):
    def repr_int(self, value: int, level: int) -> str:
        # Python refuses to print an integer of thousands of digits.
        return repr(value) if abs(value) < 10**60 else "a number of over 60 digits"


def shown(value: Any) -> str:
    """At most 60 characters for a message, however large or deep the value is."""
    brief = _Brief()
    brief.maxlevel = 2
    brief.maxstring = brief.maxother = 1000
    words = brief.repr(value)
    return words if len(words) <= 60 else words[:57] + "..."


def _word(value: Any) -> str:
    return (shown(value) if isinstance(value, (list, tuple, dict)) or type(value) is int else str(value)).lower()


def means(value: Any, word: str) -> bool:
    """Whether `value` is `word`, or another spelling of that number or truth value."""
    parse = number(0, 2**53) if word.isdigit() else boolean if word in TRUTH else _word
    try:
        return bool(parse(value) == parse(word))
    except ValueError:
        return False


def boolean(value: Any) -> bool:
    if _word(value) not in TRUTH:
        raise ValueError("true or false")
    return TRUTH[_word(value)]


def text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or len(value) > MAX_TEXT:
        raise ValueError(f"text of at most {MAX_TEXT:,} characters")
    if re.search("[\0\ud800-\udfff]", value):
        raise ValueError("valid UTF-8 text, with no NUL character")
    return value


def nonblank(value: Any) -> str:
    if not text(value).strip():
        raise ValueError("text that is not blank")
    return text(value)


def path(value: Any) -> Path:
    return with_home(nonblank(value))


def with_home(given: str) -> Path:
    first = re.split(r"[/\\]", given)[0]
    if first.startswith("~") and first != "~" and not os.path.isdir(os.path.expanduser(first)):
        raise ValueError("a path whose ~user has a home folder here; write ./~ for a name that starts with ~")
    return Path(os.path.expanduser(given))


def _numeral(written: str, whole: bool) -> Any:
    """Leading zeros mean nothing. A whole number is exact, and may be written as 9.0."""
    if re.match(r"\s*[-+]?0[xb]", written):
        return int(written, 0)
    if not whole:
        return float(written)
    if "." not in written:
        return int(written)
    exact = Decimal(written)
    if exact.adjusted() > 60 or exact != exact.to_integral_value():
        raise ValueError
    return int(exact)


def number(low: float, high: float, whole: bool = False) -> Parser:
    accepted = f"a {'whole ' * whole}number from {low} to {high}"

    def parse(value: Any) -> float:
        try:
            if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
                raise ValueError
            given = _numeral(value, whole) if isinstance(value, str) else value
            parsed = int(given) if whole else float(given)  # type: ignore[arg-type]
            if parsed != given:
                raise ValueError
        except (ValueError, ArithmeticError):
            raise ValueError(accepted) from None
        if not low <= parsed <= high:
            raise ValueError(f"{accepted} (nearest: {min(max(parsed, low), high)})")
        return parsed

    parse.json_schema = {"minimum": low, "maximum": high}  # type: ignore[attr-defined]
    return parse


def choice(*names: str, **synonyms: str) -> Parser:
    def parse(value: Any) -> str:
        word = _word(value)
        if word in TRUTH and word not in names:
            word = str(TRUTH[word]).lower()
        name = synonyms.get(word, word)
        if name not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return name

    parse.json_schema = {"enum": list(names)}  # type: ignore[attr-defined]
    return parse


def several(parse: Parser) -> Parser:
    """One value or a list of them. On the command line, they follow the flag, or it is repeated."""

    def parse_each(value: Any) -> tuple[Any, ...]:
        return tuple(map(parse, value if isinstance(value, (list, tuple)) else [value]))

    parse_each.takes_list = True  # type: ignore[attr-defined]
    return parse_each


def byte_count(value: Any) -> int:
    digits = r"\d+(?:_\d+)*"
    numeral = rf"0x[\da-f]{{1,16}}|\+?(?:{digits}(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
    found = re.fullmatch(rf"({numeral}) *(?:([kmgt])(i?b)?|(b))?", _word(value).strip())
    if not found or not 0 < (amount := _numeral(found[1], whole=False)) < 2**63:
        raise ValueError("an amount such as 12GB or 500MiB")
    unit = found[2] or ("g" if amount <= 4096 and not found[4] else " ")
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


def sigmas(value: Any) -> tuple[float, ...]:
    """Numbers, or text that has them between commas or spaces."""
    items = several(lambda item: item)(value.tolist() if hasattr(value, "tolist") else value)
    pieces = (item.strip("[] ").replace(",", " ").split() if isinstance(item, str) else [item] for item in items)
    levels = tuple(map(number(0, 1), itertools.chain.from_iterable(pieces)))
    if not any(levels) or len(levels) > 1001 or any(later >= earlier for earlier, later in itertools.pairwise(levels)):
        raise ValueError("falling noise levels, such as 1,0.75,0.5,0.25")
    return levels


sigmas.takes_list = True  # type: ignore[attr-defined]


def keywords(value: Any) -> dict[str, Any]:
    """A mapping, or its JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict) or not all(isinstance(name, str) for name in value):
        raise ValueError('a JSON object, such as {"max_sequence_length": 256}')
    return dict(value)


def words(value: Any) -> list[str]:
    """Text, or a list of texts, that has them between commas or spaces."""
    return [word for item in several(text)(value) for word in item.replace(",", " ").split()]


def assignments(value: Any) -> dict[str, Any]:
    """A mapping, its JSON, or NAME=VALUE words."""
    if isinstance(value, (list, tuple)) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{")):
        pairs = list(keywords(value).items())
    else:
        pairs = [word.partition("=")[::2] for word in words(value)]
    if not pairs or not all(name and isinstance(assigned, str) and assigned for name, assigned in pairs):
        raise ValueError("one or more of NAME=VALUE")
    return {name.lower().replace("-", "_"): assigned for name, assigned in pairs}


def resolution(value: Any) -> tuple[int, int]:
    sides = value.lower().split("x") if isinstance(value, str) else value
    if not isinstance(sides, (list, tuple)) or len(sides) != 2:
        raise ValueError("WIDTHxHEIGHT, such as 832x480")
    width, height = map(number(1, 2**16, whole=True), sides)
    return int(width), int(height)


def factor(value: Any) -> float:
    """A number, where true is 1 and false is 0."""
    return float(TRUTH[_word(value)]) if _word(value) in TRUTH else number(0, 100)(value)
