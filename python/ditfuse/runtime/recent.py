"""Remembers the encodings of recent prompts."""

from collections.abc import Callable, Iterable
from typing import Any


class RecentPrompts:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._known: dict[str, Any] = {}  # the least recently used first

    def encodings(self, prompts: list[str], encode: Callable[[list[str]], Iterable[Any]]) -> dict[str, Any]:
        """`encode` gets those that are new, if any are."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._known]
        known = self._known | dict(zip(new, encode(new) if new else (), strict=True))
        wanted = {prompt: known.pop(prompt) for prompt in dict.fromkeys(prompts)}
        self._known = dict([*known.items(), *wanted.items()][-self.capacity :])
        return wanted
