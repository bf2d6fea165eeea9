"""Tensor parallelism: each rank holds some of every block's heads and feed-forward columns, and all of its tokens.

It is attached to a finished model, by the `splits` that its modules declare. A layer whose outputs are split needs no
traffic, and the layer after it, whose inputs are, ends with an all-reduce. A model that `gathers` splits the outputs of
that layer too, and gives it all its inputs.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...io.cut import Cut
from ...models.layers import Linear, NormAcrossHeads, Rope
from ...models.splits import Columns, Heads, Split, Splits, outputs, whole_outputs
from ...ops._int8 import GROUPS
from ..offload import blocks_of
from .gathering import GatheredNorm, gathered
from .sequence import Axis, all_reduce, shares

# With fewer runs of columns for each rank, one run more or less would make their work too unequal.
_FEWEST_RUNS = 4


def _declared(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules of its blocks that have splits."""
    for prefix, block in blocks_of(model):
        named = block.named_modules(prefix=prefix.removesuffix("."))
        yield from ((name, module) for name, module in named if hasattr(module, "splits"))


def _splits(model: nn.Module) -> list[Split]:
    return [split for _, module in _declared(model) for split in module.splits.values()]


def head_counts(model: nn.Module) -> set[int]:
    return {part.number for split in _splits(model) for part in split.parts if isinstance(part, Heads)}


def widest_input(model: nn.Module) -> int:
    """Of the layers whose inputs are split."""
    return max((sum(part.width for part in split.parts) for split in _splits(model) if split.axis == 1), default=0)


def _widths(part: Heads | Columns, ranks: int) -> list[int]:
    """Each rank's. Columns go in long runs, which suit the products and keep int8's groups and GGUF's blocks whole."""
    if isinstance(part, Heads):
        unit = part.size
    else:
        unit = next((run for run in GROUPS if part.width % run == 0 and part.width >= _FEWEST_RUNS * ranks * run), 1)
    return [count * unit for count in shares(part.width // unit, ranks)]


@functools.cache
def _cuts(split: Split, ranks: int) -> list[Cut]:
    """Each rank's."""
    runs: list[list[range]] = [[] for _ in range(ranks)]
    start = 0
    for part in split.parts:
        for own, width in zip(runs, _widths(part, ranks), strict=True):
            own.append(range(start, start + width))
            start += width
    return [Cut(split.axis, tuple(own)) for own in runs]


def _narrowed(split: Split, cut: Cut) -> Split:
    parts = [
        Heads(len(run) // part.size, part.size) if isinstance(part, Heads) else Columns(len(run))
        for part, run in zip(split.parts, cut.runs, strict=True)
    ]
    return split._replace(parts=tuple(parts))


def _as_held(layer: Linear, split: Split, gathers: bool) -> Split:
    return whole_outputs(layer.out_features) if gathers and split.axis == 1 else split


def own_cuts(model: nn.Module, ranks: Axis, gathers: bool = False) -> dict[str, Cut | None]:
    """What this rank holds of each tensor that it does not hold whole. None is nothing of it."""
    cuts: dict[str, Cut | None] = {}
    for prefix, module in _declared(model):
        for name, split in module.splits.items():
            if not isinstance(layer := getattr(module, name), Linear):
                cuts[f"{prefix}.{name}"] = _cuts(split, ranks.size)[ranks.rank]
                continue
            cut = _cuts(_as_held(layer, split, gathers), ranks.size)[ranks.rank]
            cuts[f"{prefix}.{name}.weight"] = cut
            if cut.axis == 0:
                cuts[f"{prefix}.{name}.bias"] = cut
            elif ranks.rank:  # The ranks' results are summed, so only the first adds the bias.
                cuts[f"{prefix}.{name}.bias"] = None
    return cuts


def attach(model: nn.Module, ranks: Axis, device: torch.device, gathers: bool) -> None:
    """For a model that will be given the weights of `own_cuts`, and whose layers know how they are quantised."""
    for _, module in list(_declared(model)):
        for name, norm in list(module.named_children()):
            if isinstance(norm, NormAcrossHeads):
                setattr(module, name, _split_norm(norm, module.splits, ranks, gathers))
        own = {}
        for name, split in module.splits.items():
            cut = _cuts(split, ranks.size)[ranks.rank]
            own[name] = _narrowed(split, cut)
            if isinstance(layer := getattr(module, name), Linear):
                if gathers and split.axis == 1:
                    layer.register_forward_pre_hook(functools.partial(_whole_input, cut, ranks))
                _split_layer(layer, _as_held(layer, split, gathers), ranks, device)
        module.splits = own


def _split_norm(norm: NormAcrossHeads, splits: Splits, ranks: Axis, gathers: bool) -> NormAcrossHeads:
    if not gathers:
        return NormAcrossRanks(norm.width, norm.eps, ranks)
    heads = next(part for split in splits.values() for part in split.parts if isinstance(part, Heads))
    return GatheredNorm(norm.width, norm.eps, _cuts(outputs(heads), ranks.size)[ranks.rank], ranks)


def _split_layer(layer: Linear, split: Split, ranks: Axis, device: torch.device) -> None:
    cuts = _cuts(split, ranks.size)
    cut = cuts[ranks.rank]
    if split.is_needed_whole:
        width = layer.out_features
        layer.register_forward_hook(lambda layer, inputs, ours: gathered(ours, cut, width, ranks))
    if split.axis == 0:
        layer.out_features = cut.size
        return
    layer.in_features = cut.size
    if ranks.rank:
        layer.register_parameter("bias", None)
    if layer.int8_group:
        layer.register_forward_pre_hook(Int8Inputs(cuts, layer.int8_group, ranks, device))
    layer.register_forward_hook(lambda layer, inputs, partial_sums: all_reduce(partial_sums, ranks))


def _whole_input(cut: Cut, ranks: Axis, layer: Linear, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (gathered(inputs[0], cut, layer.in_features, ranks),)


class Int8Inputs:
    """Rounds a rank's columns of a layer's input, with their own scale. They are rotated in the whole row's groups."""

    def __init__(self, cuts: Sequence[Cut], group: int, ranks: Axis, device: torch.device) -> None:
        self._group = group
        self._ranks = ranks
        cut = cuts[ranks.rank]
        covering = cut.covering(group)
        # A group that lies across two ranks, as 256 columns do after an odd number of heads, is completed on both.
        holders = collections.Counter(column for each in cuts for column in set(each.covering(group).indices))
        shared = sorted(column for column, count in holders.items() if count > 1)
        own = {column: place for place, column in enumerate(cut.indices)}
        received = {column: cut.size + place for place, column in enumerate(shared)}
        self._is_ours = torch.tensor([column in own for column in shared], dtype=torch.bool, device=device)
        self._sent = torch.tensor([own.get(column, 0) for column in shared], dtype=torch.int64, device=device)
        self._order = torch.tensor([own[c] if c in own else received[c] for c in covering.indices], device=device)
        self._has_whole_groups = not shared and covering == cut
        self._own = Cut(-1, (range(cut.size),) if covering == cut else cut.within(covering).runs)

    def __call__(self, layer: Linear, inputs: tuple[Tensor]) -> tuple[ops.Int8]:
        x = inputs[0] if self._has_whole_groups else self._completed(inputs[0])
        rounded = ops.quantize_int8(x, self._group)
        return (rounded._replace(values=self._own.take(rounded.values)),)

    def _completed(self, x: Tensor) -> Tensor:
        shared = all_reduce(torch.where(self._is_ours, x.index_select(-1, self._sent), 0), self._ranks)
        return torch.cat((x, shared), -1).index_select(-1, self._order)


class NormAcrossRanks(NormAcrossHeads):
    """The fused kernel norms our heads by their own size. One factor a token then makes that the size of all heads."""

    def __init__(self, width: int, eps: float, ranks: Axis) -> None:
        super().__init__(width, eps)
        self._ranks = ranks

    def _factors(self, *tensors: Tensor) -> Tensor:
        """[tensors, B, S], from [B, S, C] each."""
        squares = torch.stack([torch.linalg.vector_norm(x, dim=2, dtype=torch.float32) for x in tensors]).square_()
        ours = squares / tensors[0].shape[2] + self.eps
        whole = all_reduce(squares, self._ranks) / self.width + self.eps
        return (ours / whole).sqrt_()

    def forward(self, x: Tensor, weight: Tensor) -> None:
        (factor,) = self._factors(x)
        super().forward(x, weight)
        x *= factor[..., None]

    def with_rope(self, q: Tensor, k: Tensor, weights: tuple[Tensor, Tensor], rope: Rope | None, k_out: Tensor) -> None:
        q_factor, k_factor = self._factors(q.flatten(2), k.flatten(2))
        super().with_rope(q, k, weights, rope, k_out)
        q *= q_factor[..., None, None]
        k_out *= k_factor[..., None, None]
