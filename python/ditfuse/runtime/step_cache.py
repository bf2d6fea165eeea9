"""Skips all blocks but the first, at steps where that one does almost what it did at the last full step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .parallel.ranks import Ranks


class StepCache:
    """One network's, for both branches of guidance. The prompt's branch decides for both, and all ranks alike."""

    def __init__(self, threshold: float, ranks: Ranks) -> None:
        self._threshold, self._ranks = threshold, ranks
        self.forget()

    def forget(self) -> None:
        # What the first block added to each stream in the prompt's branch, and what the others added in each branch.
        self._first: list[Tensor] = []
        self._rest: dict[int, list[Tensor]] = {}
        self._verdict: tuple[bool, bool] | None = None

    def begin_step(self, may_skip: bool) -> None:
        self._verdict = None if may_skip and self._rest else (False, False)

    def blocks(self, branch: int, run: Callable[[int], object], count: int, streams: Sequence[Tensor]) -> None:
        before = [stream.clone() for stream in streams] if branch == 0 else []
        run(0)
        first = [torch.sub(stream, old, out=old) for stream, old in zip(streams, before, strict=False)]
        skips, everyone_skips = self._verdict = self._verdict or self._decide(first)
        if skips and everyone_skips:
            for stream, added in zip(streams, self._rest[branch], strict=True):
                stream += added
            return
        before = [stream.clone() for stream in streams]
        for layer in range(1, count):
            run(layer)
        if skips:  # The blocks ran only because other replicas needed our shards of their weights.
            for stream, old, added in zip(streams, before, self._rest[branch], strict=True):
                torch.add(old, added, out=stream)
        else:
            self._first = first or self._first
            self._rest[branch] = [torch.sub(stream, old, out=old) for stream, old in zip(streams, before, strict=True)]

    def _decide(self, first: Sequence[Tensor]) -> tuple[bool, bool]:
        """Whether this replica skips, and whether all that share its weights do."""
        ranks = self._ranks

        def measure() -> tuple[int, list[list[float]]]:
            pairs = zip(first, self._first, strict=False)
            return ranks.replica, [torch.stack((_size(new - old), _size(old))).tolist() for new, old in pairs]

        totals: dict[int, Tensor] = {}
        for replica, sizes in ranks.share(measure):
            if sizes:
                totals[replica] = totals.get(replica, 0) + torch.tensor(sizes, dtype=torch.float64, device="cpu")
        skips = {replica: bool((t[:, 0] < self._threshold * t[:, 1]).all()) for replica, t in totals.items()}
        return skips[ranks.replica], ranks.shard_mesh is None or all(skips.values())


def _size(x: Tensor) -> Tensor:
    return x.abs().sum(dtype=torch.float32)
