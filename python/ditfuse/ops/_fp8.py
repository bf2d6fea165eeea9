"""Rows in fp8, each with its own scale."""

import functools
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import DitfuseWarning, first_line, is_out_of_memory
from . import _buffers, _cards

FP8 = torch.float8_e4m3fn
_LARGEST = 448.0
_SMALLEST_SCALE = 1e-30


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
        result = Fp8.empty_like(x)
        for rows in _pieces(x):
            wide = x[rows].float()
            largest = wide.abs().amax(-1, keepdim=True) if x.shape[-1] else wide.sum(-1, keepdim=True)
            scales = (largest / _LARGEST).clamp(min=_SMALLEST_SCALE).nan_to_num(math.nan, math.nan)
            result.values[rows] = (wide / scales).to(FP8)
            result.scales[rows] = scales
        return result

    def widened(self) -> Tensor:
        if torch.compiler.is_compiling():
            return (self.values.float() * self.scales).to(self.dtype)
        result = _buffers.empty(self.values.shape, self.dtype, self.values.device)
        for rows in _pieces(self.values):
            values = self.values[rows]
            scales = self.scales[rows]
            if values.is_cpu:
                # torch converts fp8 an element at a time here. Moved to these places, its bits are an fp16 of 1/256
                # the value, subnormals too. NaN is not, but a row that has one has NaN for its scale.
                bits = values.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
                values = bits.view(torch.float16)
                scales = scales * 256
            result[rows] = values.float().mul_(scales)
        return result


def _pieces(x: Tensor) -> list[slice]:
    """Along the first axis, so that the fp32 temporaries of a large weight stay small: on a CPU, in its cache."""
    step = max((2**18 if x.is_cpu else 2**25) // max(math.prod(x.shape[1:]), 1), 1) if x.ndim > 1 else max(len(x), 1)
    return [slice(start, start + step) for start in range(0, len(x), step)]


@functools.cache
def _scaled_mm_works(device: torch.device) -> bool:
    """Some builds of torch, those for Windows among them, have none with a scale for each row."""
    rows = Fp8.of(torch.arange(1.0, 33 * 32 + 1, dtype=torch.float32, device="cpu").view(33, 32).sin())
    wanted = rows.widened() @ rows.widened()[:16].T
    values = rows.values.to(device)
    scales = rows.scales.to(device)
    try:
        made = torch._scaled_mm(values, values[:16].T, scales, scales[:16].T, out_dtype=torch.bfloat16).cpu()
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


def multiplies_fp8(device: torch.device) -> bool:
    """Whether the device has fp8 products with a scale for each row: NVIDIA's from Ada (sm_89) on."""
    card = _cards.card_of(device)
    return card is not None and card.capability >= 89 and _scaled_mm_works(device)


# What torch.compiler.assume_constant_result does, without the seconds that importing the compiler takes.
multiplies_fp8._dynamo_marked_constant = True  # type: ignore[attr-defined]
