"""Linear layers whose weights are quantised in memory: as a file has them, or by a method that a request names."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from .. import ops
from ..io.cut import Cut
from ..io.deltas import Delta, with_gains
from ..io.stored import Stored, read_together
from ..io.weight import Weight
from ..models.layers import Linear, Operand
from ..ops._fp8 import SMALLEST_SCALE, row_slices
from ..ops._int8 import GROUPS, group_for, rotate

# Dequantising takes up to 16 bytes a value in temporaries, so a large weight is done this many values at a time.
_VALUES_AT_ONCE = 2**23


class QuantizedWeight(Weight, abc.ABC):
    """It is held as bytes, and so travels like any other tensor."""

    int8_group = 0  # as `Linear` has it

    def view(self, raw: Tensor) -> Tensor:
        """Signed, since that tells transformers' T5 not to cast its activations to the weight's dtype."""
        return raw.view(torch.int8)

    @abc.abstractmethod
    def operand(self, raw: Tensor) -> Operand:
        """What `ops.linear` takes as the weight."""

    def multiplies_fp8(self, device: torch.device) -> bool:
        return False


class QuantizedLinear(Linear):
    held: QuantizedWeight

    def operand(self) -> Operand:
        return self.held.operand(self.weight.view(torch.uint8))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // 256) * 256


@dataclass(eq=False)
class PackedWeight(QuantizedWeight):
    """A quantised file's pieces and their rows' scales. They are dequantised, and LoRAs added, for each product."""

    used: Cut | None = None  # of its columns, where a part's edges lie inside blocks

    def __post_init__(self) -> None:
        sizes = (_aligned(p.packed_bytes) + 4 * p.shape[0] * (p.scale is not None) for p in self.pieces)
        self._starts = [0, *itertools.accumulate(map(_aligned, sizes))]

    @property
    def nbytes(self) -> int:
        return self._starts[-1]

    def part(self, cut: Cut) -> Weight:
        covering = cut.covering(max(piece.block for piece in self.pieces)) if cut.axis == 1 else cut
        part = super().part(covering)
        assert isinstance(part, PackedWeight)
        part.used = None if covering == cut else cut.within(covering)
        return part

    def scratch_bytes(self, has_deltas: bool) -> int:
        values = math.prod(self.shape)
        copies = 2 if self.used else 1
        return copies * values * self.dtype.itemsize + (16 + 4 * has_deltas) * min(values, _VALUES_AT_ONCE)

    def _parts(self, raw: Tensor) -> Iterator[tuple[Stored, Tensor, Tensor | None]]:
        for start, piece in zip(self._starts, self.pieces, strict=False):
            scales = raw[start + _aligned(piece.packed_bytes) :][: 4 * piece.shape[0]]
            yield (
                piece,
                raw[start:][: piece.packed_bytes],
                None if piece.scale is None else scales.view(torch.float32)[:, None],
            )

    def read_into(self, target: Tensor, device: torch.device) -> None:
        for piece, packed, scales in self._parts(target.view(torch.uint8)):
            piece.read_packed(packed)
            if scales is not None and piece.scale is not None:
                scales.copy_(piece.scale)

    def _blocks(self, raw: Tensor) -> Iterator[tuple[slice, Callable[[Tensor], Tensor]]]:
        """Some rows at a time, each with what dequantises them into a flat tensor."""
        # Any 256 rows hold a whole number of GGUF's blocks.
        step = max(_VALUES_AT_ONCE // self.shape[1] // 256, 1) * 256
        first = 0
        for piece, packed, scales in self._parts(raw):
            for start in range(0, piece.shape[0], step):
                rows = piece.rows(start, min(step, piece.shape[0] - start))
                source = packed[start * len(packed) // piece.shape[0] :][: rows.packed_bytes]
                own_scales = None if scales is None else scales[start : start + step]
                yield slice(first, first + rows.shape[0]), functools.partial(rows.dequantize, source, own_scales)
                first += rows.shape[0]

    def _in_fp32(self, raw: Tensor) -> Iterator[tuple[int, Tensor]]:
        for rows, dequantize in self._blocks(raw):
            wide = raw.new_empty(rows.stop - rows.start, self.shape[1], dtype=torch.float32)
            dequantize(wide.view(-1))
            yield rows.start, wide

    def operand(self, raw: Tensor) -> Tensor:
        values = self._dequantized(raw)
        return self.used.take(values) if self.used else values

    def _dequantized(self, raw: Tensor) -> Tensor:
        if not all(delta.is_ready_on(raw.device) for delta in self.deltas):  # They are needed at every step.
            self.deltas = with_gains([delta.to(raw.device) for delta in self.deltas], self._in_fp32(raw), raw.device)
        values = ops.empty(self.shape, self.dtype, raw.device)
        if not self.deltas:
            for rows, dequantize in self._blocks(raw):
                dequantize(values[rows].view(-1))
            return values
        for first, wide in self._in_fp32(raw):
            for delta in self.deltas:
                delta.add_to(wide, first)
            values[first:][: len(wide)] = wide
        return values


class ScaledWeight(QuantizedWeight):
    """A byte for each value, and then each row's scale. LoRAs are merged before it is rounded.

    A part has the very bytes and scales that the whole would have there.
    """

    @property
    def nbytes(self) -> int:
        return _aligned(math.prod(self.shape)) + 4 * self.shape[0]

    def own_deltas(self, deltas: list[Delta], device: torch.device) -> list[Delta]:
        return deltas  # A part that has any is cut from the whole, once that is rounded.

    def _rounds_whole(self, has_deltas: bool) -> bool:
        """Whether a part is cut from the rounded whole. A row's scale depends on all its columns."""
        return self.part_of is not None and (has_deltas or self.part_of[1].axis == 1)

    def scratch_bytes(self, has_deltas: bool) -> int:
        if self.part_of and self._rounds_whole(has_deltas):
            return self.part_of[0].scratch_bytes(has_deltas) + self.nbytes
        return self._rounding_bytes(has_deltas)

    def _rounding_bytes(self, has_deltas: bool) -> int:
        values = math.prod(self.shape)
        return 5 * values + 13 * min(values, 2**25)

    def _split(self, raw: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        count = math.prod(self.shape)
        return raw[:count].view(dtype).view(self.shape), raw[_aligned(count) :].view(torch.float32)[:, None]

    @abc.abstractmethod
    def rounded(self, device: torch.device) -> ops.Fp8 | ops.Int8:
        """It is worked out on `device` wherever it is to be held, so that placement never changes a bit."""

    def read_into(self, target: Tensor, device: torch.device) -> None:
        whole, cut = self, Cut(0, (range(self.shape[0]),))
        if self.part_of and self._rounds_whole(bool(self.deltas)):
            whole, cut = cast(ScaledWeight, replace(self.part_of[0], deltas=self.deltas)), self.part_of[1]
        rounded = whole.rounded(device)
        row_scales = rounded.scales.view(-1, 1)
        values, scales = self._split(target, torch.uint8)
        values.copy_(cut.take(rounded.values.view(torch.uint8).view(whole.shape)))
        scales.copy_(cut.take(row_scales) if cut.axis == 0 else row_scales)


class Fp8Weight(ScaledWeight):
    def rounded(self, device: torch.device) -> ops.Fp8:
        return ops.Fp8.of(self.read_fp32(device))

    def operand(self, raw: Tensor) -> ops.Fp8:
        return ops.Fp8(*self._split(raw, torch.float8_e4m3fn), self.dtype)

    def multiplies_fp8(self, device: torch.device) -> bool:
        return ops.takes_fp8(self.shape, self.dtype, device)


@dataclass(eq=False)
class Int8Weight(ScaledWeight):
    def __post_init__(self) -> None:
        whole = self.part_of[0] if self.part_of else self
        self.int8_group = group_for(whole.shape[1])

    def rounded(self, device: torch.device) -> ops.Int8:
        return ops.quantize_int8(self.read_fp32(device)[None], backend="auto")

    def operand(self, raw: Tensor) -> ops.Int8:
        return ops.Int8(*self._split(raw, torch.int8), self.dtype, self.int8_group)


@dataclass(eq=False)
class StoredInt8Weight(Int8Weight):
    """An int8 file's own values."""

    def __post_init__(self) -> None:
        self.int8_group = self.pieces[0].group

    @staticmethod
    def fits(weight: Weight) -> bool:
        group = weight.pieces[0].group
        return group in GROUPS and all(piece.group == group and not piece.is_weight_only for piece in weight.pieces)

    def _rounds_whole(self, has_deltas: bool) -> bool:
        return has_deltas

    def _rounding_bytes(self, has_deltas: bool) -> int:
        values = math.prod(self.shape)
        return (values + 22 * min(values, 2**25)) * has_deltas

    def _read_stored(self, values: Tensor, scales: Tensor) -> None:
        read_together((piece.as_bytes(), target) for piece, target in self.targets(values.view(torch.uint8)))
        scales.copy_(torch.cat([p.scale.expand(p.shape[0], 1) for p in self.pieces if p.scale is not None]))

    def read_into(self, target: Tensor, device: torch.device) -> None:
        if self.deltas:
            super().read_into(target, device)
        else:
            self._read_stored(*self._split(target, torch.int8))

    def rounded(self, device: torch.device) -> ops.Int8:
        """A LoRA moves most values by under half a level, which the nearest level would undo. So it is dithered."""
        held = self.operand(torch.empty(self.nbytes, dtype=torch.uint8, device=device))
        self._read_stored(held.values, held.scales)
        held.scales.clamp_(min=SMALLEST_SCALE)
        generator = torch.Generator("cpu" if device.type == "meta" else device).manual_seed(0)

        def widened(rows: slice) -> Tensor:
            return rotate(held.values[rows] * held.scales[rows], held.group)

        deltas = with_gains(self.deltas, ((rows.start, widened(rows)) for rows in row_slices(held.values)), device)
        rescales = any(delta.dora for delta in deltas)  # Only then does the change depend on the weight.
        for rows in row_slices(held.values):
            change = widened(rows) if rescales else torch.zeros_like(held.values[rows], dtype=torch.float32)
            for delta in deltas:
                delta.add_to(change, rows.start)
            if rescales:
                change -= widened(rows)
            levels = rotate(change, held.group).div_(held.scales[rows]).add_(held.values[rows])
            lowest, highest = levels.aminmax(dim=1, keepdim=True)
            growth = torch.maximum(highest / 127, lowest / -128).clamp_(min=1)
            dither = torch.empty_like(levels).uniform_(-0.499, 0.499, generator=generator)
            held.values[rows] = levels.div_(growth).add_(dither).round_().nan_to_num_()
            held.scales[rows] *= growth
            del change, levels, dither  # Or they would stay while the next rows are rotated.
        return held


# What `quantization` can name, and how it holds each linear weight of a network's blocks.
METHODS: dict[str, type[QuantizedWeight]] = {"fp8": Fp8Weight, "int8": Int8Weight}


def kind_of(weight: Weight, method: str | None, is_ignored: bool) -> type[Weight]:
    """How a linear layer's weight is held. An ignored one is never multiplied in 8 bits."""
    # Every token depends on a modulation, so it is not given fp8's error, which is three times int8's.
    method = None if is_ignored or (method == "fp8" and "modulation" in weight.names[0]) else method
    if StoredInt8Weight.fits(weight) and method in (None, "int8") and not is_ignored:
        return StoredInt8Weight
    if method:
        return METHODS[method]
    return PackedWeight if any(piece.quantized for piece in weight.pieces) else Weight
