"""Rows in fp8, each with its own scale."""

import functools
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import DitfuseWarning, first_line, is_out_of_memory
from . import _cards, _private
from ._dequantize import dequantize
from ._layout import check_storages

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448.0
SMALLEST_SCALE = 1e-30


class Fp8(NamedTuple):
    """Stands for values * scales. Each row of values reaches 448, and one that was not finite is all NaN."""

    values: Tensor  # float8_e4m3fn [..., C]
    scales: Tensor  # fp32 [..., 1]
    dtype: torch.dtype  # of what it stands for

    @staticmethod
    def empty_like(x: Tensor) -> "Fp8":
        return Fp8(x.new_empty(x.shape, dtype=FP8), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32), x.dtype)

    @staticmethod
    def of(x: Tensor) -> "Fp8":
        """In plain PyTorch, for any shape. `quantize_fp8` is the kernel."""
        check_storages(x=x)
        result = Fp8.empty_like(x)
        for rows in row_slices(x):
            wide = x[rows].float()
            largest = wide.abs().amax(-1, keepdim=True) if x.shape[-1] else wide.sum(-1, keepdim=True)
            scales = (largest / LARGEST_FP8).clamp(min=SMALLEST_SCALE).nan_to_num(math.nan, math.nan)
            result.values[rows] = (wide / scales).to(FP8)
            result.scales[rows] = scales
        return result

    def widened(self) -> Tensor:
        check_storages(values=self.values, scales=self.scales)
        if torch.compiler.is_compiling():
            return (self.values.float() * self.scales).to(self.dtype)
        shape = self.values.shape
        raw = self.values.view(torch.uint8).reshape(math.prod(shape[:-1]), shape[-1])
        return dequantize(raw, "e4m3", self.scales.reshape(-1, 1), dtype=self.dtype, backend="auto").view(shape)


def row_slices(x: Tensor) -> list[slice]:
    """Along the first axis, so that the fp32 temporaries of a large weight stay small: on a CPU, in its cache."""
    step = max((2**18 if x.is_cpu else 2**25) // max(math.prod(x.shape[1:]), 1), 1) if x.ndim > 1 else max(len(x), 1)
    return [slice(start, start + step) for start in range(0, len(x), step)]


def scaled_product(x: Fp8, weight: Fp8, bias: Tensor | None) -> Tensor:
    """For x of [rows, C]."""
    values = [x.values, weight.values]
    scales = x.scales
    if (card := _cards.card_of(x.values.device)) and card.architecture == "gfx942":
        # In the MI300's own e4m3, the same bits mean half as much, and those of -0 mean NaN.
        values = [torch.threshold(bits.view(torch.int8), -128, 0).view(torch.float8_e4m3fnuz) for bits in values]
        scales = scales * 4
    return _private.fp8_product()(values[0], values[1].T, scales, weight.scales.T, bias, out_dtype=weight.dtype)


@functools.cache
def _scaled_mm_works(device: torch.device) -> bool:
    """Some builds of torch, those for Windows among them, have none with a scale for each row."""
    rows = Fp8.of(torch.arange(1.0, 33 * 32 + 1, dtype=torch.float32, device="cpu").view(33, 32).sin())
    wanted = rows.widened() @ rows.widened()[:16].T
    x = Fp8(rows.values.to(device), rows.scales.to(device), torch.bfloat16)
    try:
        made = scaled_product(x, Fp8(x.values[:16], x.scales[:16], x.dtype), None).cpu()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        reason = first_line(error)
    else:
        if (made - wanted).norm() < 2**-6 * wanted.norm():
            return True
        reason = "they differ from the reference"
    warnings.warn(f"fp8 products are not used on {device}, so fp8 only saves memory: {reason}", DitfuseWarning, 2)
    return False


@_private.constant_when_compiled
def multiplies_fp8(device: torch.device) -> bool:
    """Whether the device has fp8 products with a scale for each row: NVIDIA's from sm_89 on, and AMD's MI300 on."""
    card = _cards.card_of(device)
    has_fp8 = card is not None and (card.capability >= 89 or card.architecture in ("gfx942", "gfx950"))
    return has_fp8 and _private.fp8_product() is not None and _scaled_mm_works(device)
