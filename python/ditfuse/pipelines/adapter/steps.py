"""Follows a diffusers pipeline's steps through its progress bar, which even those without a callback have."""

import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor


class Steps:
    """It has as much of tqdm as pipelines use. `report(done, total, latents)` gets 0 and then every step."""

    def __init__(
        self,
        report: Callable[[int, int, Tensor | None], None],
        iterable: Iterable[Any] | None = None,
        total: int | None = None,
    ) -> None:
        self._report = report
        self._items = list(() if iterable is None else iterable)
        self._total = len(self._items) if total is None else total
        self._done = 0

    def __enter__(self) -> "Steps":
        self._advance(0, sys._getframe(1))
        return self

    def __iter__(self) -> Iterator[Any]:
        self._advance(0, sys._getframe(1))
        for item in self._items:
            yield item
            self._advance(1, sys._getframe(1))

    def update(self, count: int = 1) -> None:
        self._advance(count, sys._getframe(1))

    def __exit__(self, *exception: object) -> None:
        pass

    def close(self) -> None:
        pass

    def set_description(self, text: str) -> None:
        pass

    def _advance(self, count: int, loop: FrameType) -> None:
        """The latents are the loop's variable of that name, which is where diffusers' own callbacks get them."""
        variables = loop.f_locals
        latents = getattr(variables.get("block_state"), "latents", variables.get("latents"))
        self._done += count
        self._total = max(self._total, self._done)
        self._report(self._done, self._total, latents if isinstance(latents, Tensor) else None)
