"""A part of a tensor that is held without the rest."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    """Runs of rows (axis 0) or of columns (axis 1), joined in their order."""

    axis: int
    runs: tuple[range, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    @property
    def indices(self) -> list[int]:
        return list(itertools.chain(*self.runs))

    def placed(self) -> list[tuple[int, range]]:
        """Each run, with where it starts once they are joined."""
        return list(zip(itertools.accumulate(map(len, self.runs), initial=0), self.runs, strict=False))

    def take(self, whole: Tensor) -> Tensor:
        """A view, if there is only one run."""
        parts = [whole.narrow(self.axis, run.start, len(run)) for run in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)

    def scaled(self, times: int, over: int) -> "Cut":
        return Cut(self.axis, tuple(range(run.start * times // over, run.stop * times // over) for run in self.runs))

    def covering(self, block: int) -> "Cut":
        """Each run, grown to whole blocks."""
        grown = (range(run.start - run.start % block, run.stop + -run.stop % block) for run in self.runs)
        return Cut(self.axis, tuple(grown))

    def within(self, covering: "Cut") -> "Cut":
        """Where its runs lie in what `covering` takes."""
        pairs = zip(self.runs, covering.placed(), strict=True)
        starts = [(at + run.start - grown.start, len(run)) for run, (at, grown) in pairs]
        return Cut(self.axis, tuple(range(start, start + count) for start, count in starts))


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
