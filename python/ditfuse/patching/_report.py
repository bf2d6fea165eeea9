"""What `patch` and `quantize` did."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    path: str
    kind: str  # The module's class.
    detail: str  # What was fused, or why nothing was.


@dataclass(frozen=True, repr=False)
class Report:
    """One entry a module. Printed, it has one line for modules that are alike."""

    fused: tuple[Entry, ...]
    skipped: tuple[Entry, ...]

    def __repr__(self) -> str:
        return _table("Fused", self.fused, self.skipped)


@dataclass(frozen=True, repr=False)
class QuantizationReport:
    """One entry a linear layer."""

    quantized: tuple[Entry, ...]
    skipped: tuple[Entry, ...]

    def __repr__(self) -> str:
        return _table("Quantised", self.quantized, self.skipped)


def _table(verb: str, done: tuple[Entry, ...], skipped: tuple[Entry, ...]) -> str:
    sections = {verb: _rows(done), "Skipped": _rows(skipped)}
    every = [row for rows in sections.values() for row in rows]
    count, kind, path = (max((len(row[column]) for row in every), default=0) for column in range(3))
    lines = [] if done else [f"Nothing was {verb.lower()}."]
    for title, rows in sections.items():
        lines += [f"{title}:"] * bool(rows)
        lines += [f"  {row[0]:>{count}} x {row[1]:{kind}}  {row[2]:{path}}  {row[3]}" for row in rows]
    return "\n".join(lines)


def _rows(entries: tuple[Entry, ...]) -> list[tuple[str, str, str, str]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        groups.setdefault((entry.kind, entry.detail), []).append(entry.path or "(the model)")
    return [(str(len(paths)), kind, _pattern(paths), detail) for (kind, detail), paths in groups.items()]


def _pattern(paths: list[str]) -> str:
    first, *others = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths)
    return paths[0] if len(paths) == 1 else first + ", ..." * bool(others)
