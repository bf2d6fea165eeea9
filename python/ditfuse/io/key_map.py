"""Finds a module's tensors under the names that a file uses for them.

A key map turns one of our names into a file's keys. Several keys are tensors that we join along the first axis, in
equal shares, and a repeated key has that many shares. `key#i` is one half of a tensor, and `key#i/3` a third.
"""

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

KeyMap = Callable[[str], list[str]]


class Piece(NamedTuple):
    """`rows` rows of ours, from row `at`, are the stored tensor `key`, or number `half` of its equal `parts`."""

    key: str
    at: int
    rows: int
    half: int | None
    parts: int = 1


def pieces(key_map: KeyMap, name: str, rows: int) -> list[Piece]:
    shares = key_map(name)
    found: list[Piece] = []
    at = 0
    for key, repeats in itertools.groupby(shares):
        count = rows // len(shares) * len(list(repeats))
        if part := re.search(r"#(\d)(?:/(\d))?", key):
            found.append(Piece(key.replace(part[0], ""), at, count, int(part[1]), int(part[2] or 2)))
        else:
            found.append(Piece(key, at, count, None))
        at += count
    return found


def keys(key_map: KeyMap, name: str) -> list[str]:
    return list(dict.fromkeys(piece.key for piece in pieces(key_map, name, 0)))


def standard(key: str) -> str:
    """FLUX's authors call a norm's weight its scale, and ComfyUI writes either."""
    return key.removesuffix("scale") + "weight" if key.endswith("_norm.scale") else key


def recognise(key_maps: Sequence[KeyMap], names: Collection[str], stored: Collection[str]) -> list[tuple[KeyMap, str]]:
    """The key maps, each with a prefix before its keys, that find most of these names."""
    candidates = []
    for key_map in key_maps:
        wanted = [key for name in names for key in keys(key_map, name)]
        samples = ["." + key for key in wanted[:: max(len(wanted) // 8, 1)]]
        prefixes = {key[: 1 - len(sample)] for key in stored for sample in samples if key.endswith(sample)}
        for prefix in ("", *sorted(prefixes)):
            candidates.append((sum(prefix + key in stored for key in wanted), key_map, prefix))
    most = max(found for found, _, _ in candidates)
    return [(key_map, prefix) for found, key_map, prefix in candidates if found == most]
