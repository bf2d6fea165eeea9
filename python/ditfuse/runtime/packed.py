"""Linear layers whose weights are quantised in memory: as a file has them, or to fp8 on request."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import ops
from ..io.weights import Weight
from ..models.layers import Linear


@dataclass(eq=False)
class PackedWeight(Weight):
    """Held as its pieces' bytes, side by side, so it travels like any other tensor."""

    def __post_init__(self) -> None:
        # Pieces may differ in type, and each must start where its type can be viewed.
        self._starts = [0, *itertools.accumulate(-(-piece.nbytes // 64) * 64 for piece in self.pieces)]

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    def view(self, raw: Tensor) -> Tensor:
        return raw

    def _split_bytes(self, raw: Tensor) -> list[Tensor]:
        return [raw[start:][: piece.nbytes] for start, piece in zip(self._starts, self.pieces, strict=False)]

    def read_into(self, target: Tensor, device: torch.device) -> None:
        for piece, part in zip(self.pieces, self._split_bytes(target), strict=True):
            piece.read_bytes(part)

    def widened(self, raw: Tensor) -> Tensor:
        values = torch.empty(self.shape, dtype=torch.float32 if self.deltas else self.dtype, device=raw.device)
        for piece, source, target in zip(self.pieces, self._split_bytes(raw), self.split(values), strict=True):
            target.copy_(piece.widened(source).view(-1))
        if self.deltas and self.deltas[0].up.device != raw.device:  # They are needed at every step.
            self.deltas = [
                d._replace(up=d.up.to(raw.device), down=None if d.down is None else d.down.to(raw.device))
                for d in self.deltas
            ]
        for delta in self.deltas:
            delta.add_to(values)
        return values.to(self.dtype)


class PackedLinear(Linear):
    packed: PackedWeight

    def operand(self) -> Tensor:
        return self.packed.widened(self.weight.view(torch.uint8))


@dataclass(eq=False)
class Fp8Weight(Weight):
    """Held as bytes: the values, and then each row's scale. LoRAs are merged before it is rounded."""

    @property
    def nbytes(self) -> int:
        return _scales_start(self.shape) + 4 * self.shape[0]

    def view(self, raw: Tensor) -> Tensor:
        return raw

    def read_into(self, target: Tensor, device: torch.device) -> None:
        exact = torch.empty(self.shape, dtype=torch.float32, device=device)
        super().read_into(exact, device)
        held, rounded = _as_fp8(target, self.shape, self.dtype), ops.Fp8.of(exact)
        held.values.copy_(rounded.values)
        held.scales.copy_(rounded.scales)


def _scales_start(shape: Sequence[int]) -> int:
    return -(-shape[0] * shape[1] // 256) * 256


def _as_fp8(raw: Tensor, shape: Sequence[int], dtype: torch.dtype) -> ops.Fp8:
    values = raw[: shape[0] * shape[1]].view(torch.float8_e4m3fn).view(shape)
    return ops.Fp8(values, raw[_scales_start(shape) :].view(torch.float32)[:, None], dtype)


class Fp8Linear(Linear):
    stands_for: torch.dtype

    def operand(self) -> ops.Fp8:
        return _as_fp8(self.weight.view(torch.uint8), (self.out_features, self.in_features), self.stands_for)
