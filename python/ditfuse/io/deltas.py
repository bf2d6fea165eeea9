"""What adapters change in a weight. A change is kept as its factors, and multiplied out a few rows at a time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .cut import Cut, overlap

_VALUES_AT_ONCE = 2**23


def temporary_bytes(values: int) -> int:
    """What it takes to add any delta to so many values: three blocks in fp32."""
    return 12 * min(values, _VALUES_AT_ONCE)


class Product(NamedTuple):
    """up @ down, or up alone."""

    up: Tensor
    down: Tensor | None = None

    def rows(self, which: slice | Tensor, like: Tensor) -> Tensor:
        up = self.up[which].to(like, copy=self.down is None)
        return up if self.down is None else up @ self.down.to(like)

    def columns(self, cut: Cut) -> "Product":
        return Product(cut.take(self.up)) if self.down is None else Product(self.up, cut.take(self.down))


class Hadamard(NamedTuple):
    """LoHa's product."""

    left: Product
    right: Product

    def rows(self, which: slice, like: Tensor) -> Tensor:
        return self.left.rows(which, like).mul_(self.right.rows(which, like))

    def columns(self, cut: Cut) -> "Hadamard":
        return Hadamard(self.left.columns(cut), self.right.columns(cut))


class Kronecker(NamedTuple):
    """LoKr's product."""

    left: Product
    right: Product
    cut: Cut | None = None  # of its columns, which neither factor has alone

    def rows(self, which: slice, like: Tensor) -> Tensor:
        numbers = torch.arange(which.start, which.stop, device=self.left.up.device)
        left = self.left.rows(numbers // len(self.right.up), like)
        right = self.right.rows(numbers % len(self.right.up), like)
        rows = (left[:, :, None] * right[:, None, :]).flatten(1)
        return rows if self.cut is None else self.cut.take(rows)

    def columns(self, cut: Cut) -> "Kronecker":
        return self._replace(cut=cut)


Matrix = Product | Hadamard | Kronecker


class Span(NamedTuple):
    """`rows` rows of a weight, from row `at`, are an adapted layer's from row `first`."""

    at: int
    rows: int
    first: int = 0


class Dora(NamedTuple):
    """Rescales an adapted layer, so that its rows or its input channels have these lengths."""

    magnitudes: Tensor  # [rows, 1, 1] or [1, channels, 1]; a convolution's kernel lies along the last axis
    share: float = 1.0  # how far the weight moves towards the result
    gains: Tensor | None = None  # the magnitudes over the lengths, once `with_gains` has seen the weight

    @property
    def is_for_rows(self) -> bool:
        return self.magnitudes.shape[1] == 1

    def grouped(self, values: Tensor) -> Tensor:
        return values.view(len(values), self.magnitudes.shape[1], -1)

    def part(self, tensor: Tensor, which: slice) -> Tensor:
        """Of a tensor that is shaped like the magnitudes, what belongs to these rows."""
        return tensor[which] if self.is_for_rows else tensor

    def columns(self, cut: Cut) -> "Dora":
        assert self.gains is not None
        return self if self.is_for_rows else Dora(cut.take(self.magnitudes), self.share, cut.take(self.gains))


class Delta(NamedTuple):
    """Adds factor * matrix to one layer as a file knows it, which may be only some of a weight's rows."""

    spans: Sequence[Span]
    factor: float
    matrix: Matrix
    dora: Dora | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self) if isinstance(leaf, Tensor)]

    def is_ready_on(self, device: torch.device) -> bool:
        product = self.matrix if isinstance(self.matrix, Product) else self.matrix.left
        return product.up.device == device and (self.dora is None or self.dora.gains is not None)

    def to(self, device: torch.device) -> "Delta":
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), self)

    def for_cut(self, cut: Cut) -> "Delta":
        """What it changes in that part of the weight. A DoRA must have its gains, which depend on the whole."""
        if cut.axis == 1:
            return self._replace(matrix=self.matrix.columns(cut), dora=self.dora and self.dora.columns(cut))
        spans = []
        for (at, run), span in itertools.product(cut.placed(), self.spans):
            if rows := overlap(run, range(span.at, span.at + span.rows)):
                spans.append(Span(at + rows.start - run.start, len(rows), span.first + rows.start - span.at))
        return self._replace(spans=spans)

    def blocks(self, values: Tensor, first: int) -> Iterator[tuple[Tensor, slice]]:
        """`values` are a weight's rows from `first` on. Yields those that change, with their numbers in the layer."""
        values = values.view(len(values), -1)
        step = max(_VALUES_AT_ONCE // values.shape[1], 1)
        for span in self.spans:
            end = min(span.at + span.rows, first + len(values))
            for start in range(max(span.at, first), end, step):
                rows = values[start - first : min(start + step, end) - first]
                number = span.first + start - span.at
                yield rows, slice(number, number + len(rows))

    def add_to(self, values: Tensor, first: int = 0) -> None:
        matrix = self.matrix
        for rows, which in self.blocks(values, first):
            if self.dora is not None:
                self._add_and_rescale(self.dora, rows, which)
            elif isinstance(matrix, Product) and matrix.down is not None:
                rows.addmm_(matrix.up[which].to(rows), matrix.down.to(rows), alpha=self.factor)
            else:
                rows.add_(matrix.rows(which, rows), alpha=self.factor)

    def added(self, rows: Tensor, which: slice) -> Tensor:
        return self.matrix.rows(which, rows).mul_(self.factor).add_(rows)

    def _add_and_rescale(self, dora: Dora, rows: Tensor, which: slice) -> None:
        assert dora.gains is not None
        result = self.added(rows, which)
        dora.grouped(result).mul_(dora.part(dora.gains, which))
        rows.lerp_(result, dora.share)


def with_gains(deltas: Sequence[Delta], checkpoint: Iterable[tuple[int, Tensor]], device: torch.device) -> list[Delta]:
    """The deltas, ready to add. `checkpoint` yields row numbers with fp32 rows, and is read only for a DoRA.

    As in PEFT, a DoRA's lengths are those of the checkpoint plus its own change, whatever else is stacked with it.
    """
    doras = {number: delta.dora for number, delta in enumerate(deltas) if delta.dora and delta.dora.gains is None}
    squares = {n: torch.zeros_like(dora.magnitudes, dtype=torch.float32, device=device) for n, dora in doras.items()}
    for first, values in checkpoint if doras else ():
        for number, dora in doras.items():
            axes = (1, 2) if dora.is_for_rows else (0, 2)
            for rows, which in deltas[number].blocks(values, first):
                sums = dora.grouped(deltas[number].added(rows, which)).square_().sum(axes, keepdim=True)
                dora.part(squares[number], which).add_(sums)
    ready = list(deltas)
    for number, dora in doras.items():
        lengths = squares[number].sqrt_().clamp_(min=torch.finfo(torch.float32).eps)
        ready[number] = deltas[number]._replace(dora=dora._replace(gains=dora.magnitudes.to(lengths) / lengths))
    return ready
