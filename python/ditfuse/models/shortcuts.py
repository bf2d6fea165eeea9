"""The places where one pass of a model can take over work from another. What is remembered is up to the runner."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")
Layer = Callable[[Tensor], Tensor]


class Time:
    """Something that depends on the timestep alone. It may be held for all steps, so that a layer runs only once."""

    def __init__(self, rows: Tensor, index: Tensor | None = None, known: dict[Layer, Any] | None = None) -> None:
        self._rows, self._index, self._known = rows, index, {} if known is None else known

    def then(self, layer: Layer) -> "Time":
        if layer not in self._known:
            self._known[layer] = layer(self._rows), {}
        rows, known = self._known[layer]
        return Time(rows, self._index, known)

    def now(self) -> Tensor:
        return self._rows if self._index is None else self._rows[self._index]


class Shortcuts:
    """Here: none."""

    def time(self, timesteps: Tensor, embed: Layer, key: Hashable) -> Time:
        """Passes with equal keys embed a timestep alike."""
        return Time(embed(timesteps))

    def shared(self, work: Callable[[], Result], key: Hashable = None) -> Result:
        """A tensor that both branches of guidance would find, if their keys are equal."""
        return work()

    def blocks(self, run: Callable[[int], object], count: int, *streams: Tensor) -> None:
        """Run each numbered block. They work in place, and only `streams` are read afterwards."""
        for layer in range(count):
            run(layer)


NO_SHORTCUTS = Shortcuts()
