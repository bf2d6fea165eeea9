"""The names that files use for a module's tensors.

A module's `checkpoint_names` maps a dotted part of our names to each naming's word for it: diffusers', then the
original's. Several words are tensors that we join along the first axis, in equal shares, and a repeated word has
that many shares. `word#i` is one half of a tensor.
"""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from torch import nn

# One of our names -> the stored tensors that make it up, in order.
Spelling = Callable[[str], list[str]]


class Piece(NamedTuple):
    """`rows` rows of ours, from row `at`, are the stored tensor `key`, or its half number `half`."""

    key: str
    at: int
    rows: int
    half: int | None


def spellings(module: nn.Module) -> list[Spelling]:
    table: Mapping[str, Sequence[str]] = getattr(module, "checkpoint_names", {})
    listed = [
        _from_table({ours: words[column] for ours, words in table.items()})
        for column in range(min(map(len, table.values()), default=0))
    ]
    return [*(listed or [lambda name: [name]]), *getattr(module, "other_spellings", ())]


def _from_table(table: Mapping[str, str]) -> Spelling:
    parts = map(re.escape, sorted(table, key=len, reverse=True))
    pattern = re.compile(rf"(?<![^.])({'|'.join(parts)})(?![^.])")

    def spell(name: str) -> list[str]:
        choices = [table[text].split() if i % 2 else [text] for i, text in enumerate(pattern.split(name))]
        return ["".join(words) for words in itertools.product(*choices)]

    return spell


def pieces(spelling: Spelling, name: str, rows: int) -> list[Piece]:
    words, at, found = spelling(name), 0, []
    for word, repeats in itertools.groupby(words):
        count, half = rows // len(words) * len(list(repeats)), re.search(r"#(\d)", word)
        found.append(Piece(re.sub(r"#\d", "", word), at, count, int(half[1]) if half else None))
        at += count
    return found


def keys(spelling: Spelling, name: str) -> list[str]:
    return list(dict.fromkeys(piece.key for piece in pieces(spelling, name, 0)))


def standard(key: str) -> str:
    """FLUX's authors call a norm's weight its scale, and ComfyUI writes either."""
    return key.removesuffix("scale") + "weight" if key.endswith("_norm.scale") else key


def recognise(module: nn.Module, stored: Collection[str]) -> tuple[Spelling, str]:
    """The spelling, and the prefix before it, that find most of the module's tensors."""
    names, best = list(module.state_dict()), (-1, spellings(module)[0], "")
    for spelling in spellings(module):
        wanted = [key for name in names for key in keys(spelling, name)]
        samples = ["." + key for key in wanted[:: max(len(wanted) // 8, 1)]]
        prefixes = {key[: 1 - len(sample)] for key in stored for sample in samples if key.endswith(sample)}
        for prefix in ("", *sorted(prefixes)):
            if (count := sum(prefix + key in stored for key in wanted)) > best[0]:
                best = count, spelling, prefix
    return best[1:]


def listed(names: Collection[str], limit: int = 4) -> str:
    return ", ".join(sorted(names)[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
