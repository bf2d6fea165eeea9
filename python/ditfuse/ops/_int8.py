"""Rows in int8, rotated in groups and each with its own scale: ConvRot's format, and so ComfyUI's."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ._fp8 import SMALLEST_SCALE, Fp8, row_slices
from ._layout import check_storages
from ._private import is_transformed

GROUPS = (256, 64, 16, 4, 1)
_LARGEST = 127.0


def group_for(width: int) -> int:
    """The largest group that divides rows of this width."""
    return next(group for group in GROUPS if width % group == 0)


def check_group(group: int, width: int) -> None:
    if isinstance(group, float) or group not in GROUPS or width % group:
        raise InputError(f"group is {group!r}; it must be 1, 4, 16, 64 or 256, and divide the width, {width}")


def rotate(x: Tensor, group: int) -> Tensor:
    """Multiplies each group of columns by the regular Hadamard matrix, which is its own inverse.

    That spreads an outlier over its group. The matrix is a Kronecker power of the 4 x 4 one, applied factor by factor.
    """
    shape = x.shape
    step = 1
    while step < group:
        a, b, c, d = x.reshape(-1, 4, step).unbind(1)
        x = torch.stack(((a + b) + (c - d), (a + b) - (c - d), (c + d) + (a - b), (c + d) - (a - b)), 1).mul_(0.5)
        step *= 4
    return x.reshape(shape)


class Int8(NamedTuple):
    """Stands for rotate(values * scales). A row that was not finite has NaN for its scale."""

    values: Tensor  # int8 [..., C]
    scales: Tensor  # fp32 [..., 1]
    dtype: torch.dtype  # of what it stands for
    group: int  # 1 for no rotation

    @staticmethod
    def empty_like(x: Tensor, group: int | None = None) -> "Int8":
        group = group_for(x.shape[-1]) if group is None else group
        check_group(group, x.shape[-1])
        scales = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        return Int8(x.new_empty(x.shape, dtype=torch.int8), scales, x.dtype, group)

    @staticmethod
    def of(x: Tensor, group: int | None = None) -> "Int8":
        """In plain PyTorch, for any shape. `quantize_int8` is the kernel."""
        check_storages(x=x)
        result = Int8.empty_like(x, group)
        for rows in row_slices(x):
            wide = rotate(x[rows].detach().float(), result.group)
            largest = wide.abs().amax(-1, keepdim=True) if x.shape[-1] else wide.sum(-1, keepdim=True)
            scales = (largest / _LARGEST).clamp(min=SMALLEST_SCALE).nan_to_num(math.nan, math.nan)
            result.values[rows] = (wide * scales.reciprocal()).round().nan_to_num()
            result.scales[rows] = scales
        return result

    def widened(self) -> Tensor:
        check_storages(values=self.values, scales=self.scales)
        if is_transformed(self.values, self.scales):  # A transform cannot fill a tensor that it has not wrapped.
            return (rotate(self.values.float(), self.group) * self.scales).to(self.dtype)
        result = self.scales.new_empty(self.values.shape, dtype=self.dtype)
        for rows in row_slices(self.values):
            result[rows] = rotate(self.values[rows].float(), self.group) * self.scales[rows]
        return result


def split_quantized(out: Any) -> tuple[Tensor | None, Tensor | None, int]:
    """An op's `out` as values, scales and a group, which is 0 unless it is an `Int8`."""
    if isinstance(out, (Fp8, Int8)):
        return out.values, out.scales, out.group if isinstance(out, Int8) else 0
    return out, None, 0


def quantized_results(x: Tensor, group: int) -> tuple[tuple, tuple]:
    """The shapes and dtypes of the values and the scales that a row kernel writes in x's place."""
    if group:
        check_group(group, x.shape[-1])
    return (x.shape, torch.int8 if group else torch.float8_e4m3fn), ((*x.shape[:2], 1), torch.float32)


def quantized(y: Tensor, group: int) -> tuple[Tensor, Tensor]:
    result = Int8.of(y, group) if group else Fp8.of(y)
    return result.values, result.scales


def quantized_variant(out_scales: Tensor | None, group: int) -> list[str]:
    return [] if out_scales is None else [f"to-int8-in-{group}s" if group else "to-fp8"]
