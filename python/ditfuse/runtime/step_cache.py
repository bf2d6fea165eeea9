"""Skips all blocks but the first, at steps where that one does almost what it did at the last full step."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .distributed.mesh import Mesh

Block = TypeVar("Block")


class StepCache:
    """One network's, for both branches of guidance. The prompt's branch decides for both, and all ranks alike."""

    def __init__(self, threshold: float, mesh: Mesh) -> None:
        self._threshold = threshold
        self._mesh = mesh
        self._first_residuals: list[Tensor] = []  # what the first block added to each stream, in the prompt's branch
        self._residuals: dict[int, list[Tensor]] = {}  # what the other blocks added, in each branch
        self._verdict: tuple[bool, bool] | None = None

    def begin_step(self, may_skip: bool) -> None:
        self._verdict = None if may_skip and self._residuals else (False, False)

    def run_blocks(self, branch: int, blocks: Sequence[Block], streams: Sequence[Tensor]) -> Iterator[Block]:
        before = [stream.clone() for stream in streams] if branch == 0 else []
        yield blocks[0]
        first = [torch.sub(stream, old, out=old) for stream, old in zip(streams, before, strict=False)]
        self._verdict = self._verdict or self._decide(first)
        skips, everyone_skips = self._verdict
        if skips and everyone_skips:
            for stream, residual in zip(streams, self._residuals[branch], strict=True):
                stream += residual
            return
        before = [stream.clone() for stream in streams]
        yield from blocks[1:]
        if skips:  # The blocks ran only because other replicas needed our shards of their weights.
            for stream, old, residual in zip(streams, before, self._residuals[branch], strict=True):
                torch.add(old, residual, out=stream)
        else:
            self._first_residuals = first or self._first_residuals
            self._residuals[branch] = [torch.sub(new, old, out=old) for new, old in zip(streams, before, strict=True)]

    def _decide(self, first: Sequence[Tensor]) -> tuple[bool, bool]:
        """Whether this replica skips, and whether all that share its weights do."""
        mesh = self._mesh

        def measure() -> tuple[int, list[list[float]]]:
            pairs = zip(first, self._first_residuals, strict=False)
            return mesh.replica, [torch.stack((_l1(new - old), _l1(old))).tolist() for new, old in pairs]

        totals: dict[int, Tensor] = {}
        for replica, sizes in mesh.all_gather_object(measure):
            if sizes:
                totals[replica] = totals.get(replica, 0) + torch.tensor(sizes, dtype=torch.float64, device="cpu")
        skips = {replica: bool((t[:, 0] < self._threshold * t[:, 1]).all()) for replica, t in totals.items()}
        return skips[mesh.replica], mesh.shard_mesh is None or all(skips.values())


def _l1(x: Tensor) -> Tensor:
    return x.abs().sum(dtype=torch.float32)
