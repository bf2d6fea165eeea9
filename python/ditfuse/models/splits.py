"""What a module of a DiT's block declares, as its `splits`: which channels of its layers never mix with each other."""

from collections.abc import Mapping
from typing import NamedTuple


class Heads(NamedTuple):
    number: int
    size: int

    @property
    def width(self) -> int:
        return self.number * self.size


class Columns(NamedTuple):
    """Channels that are each worked on alone, such as a feed-forward layer's."""

    width: int


class Split(NamedTuple):
    """One axis of a layer's weight, or of a vector, is made of these parts. The module must work with any widths."""

    axis: int
    parts: tuple[Heads | Columns, ...]
    is_needed_whole: bool = False  # What reads the layer's result needs every channel of it.


# By the name of the module's layer or vector.
Splits = Mapping[str, Split]


def outputs(*parts: Heads | Columns) -> Split:
    return Split(0, parts)


def inputs(*parts: Heads | Columns) -> Split:
    return Split(1, parts)


def whole_outputs(width: int) -> Split:
    return Split(0, (Columns(width),), is_needed_whole=True)
