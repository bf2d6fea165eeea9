"""Tensor parallelism that adds no two ranks' sums, and so keeps one rank's bits. It sends several times as much.

int8 needs it to equal one rank: a last bit's difference tips a rounding, and that one tips more.
"""

from torch import Tensor

from ...io.cut import Cut
from ...models.layers import NormAcrossHeads, Rope
from .sequence import Axis, all_reduce


def _among_zeros(x: Tensor, cut: Cut, width: int) -> Tensor:
    whole = x.new_zeros(*x.shape[:-1], width)
    for start, run in cut.placed():
        whole[..., run.start : run.stop] = x[..., start : start + len(run)]
    return whole


def gathered(x: Tensor, cut: Cut, width: int, ranks: Axis) -> Tensor:
    """All channels, from each rank's `cut` of them. Summing over zeros lets the ranks' widths differ."""
    return all_reduce(_among_zeros(x, cut, width), ranks)


class GatheredNorm(NormAcrossHeads):
    """Runs one rank's kernel on all heads, and keeps ours. The others' results are not needed, and get no weights."""

    def __init__(self, width: int, eps: float, heads: Cut, ranks: Axis) -> None:
        super().__init__(width, eps)
        self._heads = heads._replace(axis=-1)
        self._ranks = ranks

    def _whole(self, x: Tensor) -> Tensor:
        return gathered(x, self._heads, self.width, self._ranks)

    def _weight(self, ours: Tensor) -> Tensor:
        return _among_zeros(ours, self._heads, self.width)

    def forward(self, x: Tensor, weight: Tensor) -> None:
        whole = self._whole(x)
        super().forward(whole, self._weight(weight))
        x.copy_(self._heads.take(whole))

    def with_rope(self, q: Tensor, k: Tensor, weights: tuple[Tensor, Tensor], rope: Rope | None, k_out: Tensor) -> None:
        whole_q, whole_k = (self._whole(x.flatten(2)).unflatten(2, (-1, q.shape[3])) for x in (q, k))
        super().with_rope(whole_q, whole_k, (self._weight(weights[0]), self._weight(weights[1])), rope, whole_k)
        for ours, whole in ((q, whole_q), (k_out, whole_k)):
            ours.copy_(self._heads.take(whole.flatten(2)).unflatten(2, q.shape[2:]))
