"""What a network declares so that it can be loaded: its tensors' names in files, and their precisions."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

Config = TypeVar("Config")
# From one of our names to the keys in a file that make it up; io/key_map.py says how they are joined.
KeyMap = Callable[[str], list[str]]


def same_names(name: str) -> list[str]:
    return [name]


@dataclasses.dataclass(frozen=True)
class LoadSpec:
    """Every network has one as its `load_spec`. The strings are regular expressions, and "$^" matches nothing."""

    key_maps: Sequence[KeyMap] = (same_names,)  # one for each naming that files use
    unused: str = "$^"  # keys that a file may have and that are not read
    fp32: str = "$^"  # our tensors that stay in fp32 at any precision
    fp32_in_fp16: str = "$^"  # those that do so only in fp16
    refused: Mapping[str, str] = dataclasses.field(default_factory=dict)  # keys of models that we lack, and why
    tied: Mapping[str, str] = dataclasses.field(default_factory=dict)  # modules that are another module


def key_maps(table: Mapping[str, Sequence[str]]) -> list[KeyMap]:
    """From a table of the dotted parts of our names, with a column for each naming. Spaces separate several keys."""
    parts = map(re.escape, sorted(table, key=len, reverse=True))
    pattern = re.compile(rf"(?<![^.])({'|'.join(parts)})(?![^.])")

    def key_map(column: int) -> KeyMap:
        def keys(name: str) -> list[str]:
            choices = [table[text][column].split() if i % 2 else [text] for i, text in enumerate(pattern.split(name))]
            return ["".join(words) for words in itertools.product(*choices)]

        return keys

    return [key_map(column) for column in range(min(map(len, table.values())))]


def rewriting(*rules: tuple[str, Any]) -> KeyMap:
    """From patterns and their replacements, applied in turn."""

    def keys(name: str) -> list[str]:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return [name]

    return keys


class Shapes(Protocol):
    """What a file of weights shows of a model's sizes, by the model's own names."""

    def has(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def depth(self, blocks: str) -> int: ...


def read_config(kind: type[Config], values: Mapping[str, Any], **required: Any) -> Config:
    """A config dataclass from the keys that it knows. `required` are switches that we have one setting of."""
    for key, value in required.items():
        if values.get(key, value) != value:
            raise ValueError(f"{key} is {values[key]}, and only {value} is supported")
    known = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: values[name] for name in known if name in values})
