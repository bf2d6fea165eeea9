"""Linear layers whose weights are quantised in memory: as a file has them, or by a method that a request names."""

import abc
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import ops
from ..io.state_dict import Weight
from ..io.tensors import Stored, read_together
from ..models.layers import Linear

# Dequantising takes up to 16 bytes a value in temporaries, so a large weight is done this many values at a time.
_VALUES_AT_ONCE = 2**23


class QuantizedWeight(Weight, abc.ABC):
    """It is held as bytes, and so travels like any other tensor."""

    def view(self, raw: Tensor) -> Tensor:
        return raw

    @abc.abstractmethod
    def operand(self, raw: Tensor) -> Tensor | ops.Fp8:
        """What `ops.linear` takes as the weight."""

    def multiplies_fp8(self, device: torch.device) -> bool:
        return False


class QuantizedLinear(Linear):
    held: QuantizedWeight

    def operand(self) -> Tensor | ops.Fp8:
        return self.held.operand(self.weight.view(torch.uint8))


@dataclass(eq=False)
class PackedWeight(QuantizedWeight):
    """The bytes of a quantised file's pieces, side by side. They are dequantised, and LoRAs added, for each product."""

    def __post_init__(self) -> None:
        # Pieces may differ in type, and each must start where its type can be viewed.
        self._starts = [0, *itertools.accumulate(-(-piece.nbytes // 64) * 64 for piece in self.pieces)]

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    def scratch_bytes(self, has_deltas: bool) -> int:
        values = math.prod(self.shape)
        return values * (self.dtype.itemsize + 4 * has_deltas) + 16 * min(values, _VALUES_AT_ONCE)

    def _split_bytes(self, raw: Tensor) -> list[Tensor]:
        return [raw[start:][: piece.nbytes] for start, piece in zip(self._starts, self.pieces, strict=False)]

    def read_into(self, target: Tensor, device: torch.device) -> None:
        read_together(zip((piece.as_bytes() for piece in self.pieces), self._split_bytes(target), strict=True))

    def operand(self, raw: Tensor) -> Tensor:
        values = torch.empty(self.shape, dtype=torch.float32 if self.deltas else self.dtype, device=raw.device)
        for (piece, target), source in zip(self.targets(values), self._split_bytes(raw), strict=True):
            for rows, at in _in_rows(piece):
                part = rows.dequantize(source[rows.offset - piece.offset :][: rows.nbytes]).view(-1)
                target[at : at + len(part)] = part
        if self.deltas and self.deltas[0].up.device != raw.device:  # They are needed at every step.
            self.deltas = [delta.to(raw.device) for delta in self.deltas]
        for delta in self.deltas:
            delta.add_to(values)
        return values.to(self.dtype)


def _in_rows(piece: Stored) -> Iterator[tuple[Stored, int]]:
    """Runs of its rows, and the value that each starts at. Any 256 rows hold a whole number of GGUF's blocks."""
    columns = math.prod(piece.shape[1:])
    step = max(_VALUES_AT_ONCE // columns // 256, 1) * 256
    for start in range(0, piece.shape[0], step):
        yield piece.rows(start, min(step, piece.shape[0] - start)), start * columns


class Fp8Weight(QuantizedWeight):
    """The values in e4m3, and then each row's scale. LoRAs are merged before it is rounded."""

    @property
    def _scales_start(self) -> int:
        return -(-math.prod(self.shape) // 256) * 256

    @property
    def nbytes(self) -> int:
        return self._scales_start + 4 * self.shape[0]

    def scratch_bytes(self, has_deltas: bool) -> int:
        values = math.prod(self.shape)
        return 5 * values + 13 * min(values, 2**25)

    def read_into(self, target: Tensor, device: torch.device) -> None:
        rounded = ops.Fp8.of(self.read_fp32(device))
        held = self.operand(target)
        held.values.copy_(rounded.values)
        held.scales.copy_(rounded.scales)

    def operand(self, raw: Tensor) -> ops.Fp8:
        values = raw[: math.prod(self.shape)].view(torch.float8_e4m3fn).view(self.shape)
        return ops.Fp8(values, raw[self._scales_start :].view(torch.float32)[:, None], self.dtype)

    def multiplies_fp8(self, device: torch.device) -> bool:
        return ops.takes_fp8(self.shape, self.dtype, device)


# What `quantization` can name, and how it holds each linear weight of a DiT's blocks.
METHODS: dict[str, type[QuantizedWeight]] = {"fp8": Fp8Weight}
