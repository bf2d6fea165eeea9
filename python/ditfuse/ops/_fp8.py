"""Rows in fp8, each with its own scale."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_LARGEST, _SMALLEST_SCALE = 448.0, 1e-30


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
        wide = x.float()
        largest = wide.abs().amax(-1, keepdim=True) if x.shape[-1] else wide.sum(-1, keepdim=True)
        scales = (largest / _LARGEST).clamp(min=_SMALLEST_SCALE).nan_to_num(math.nan, math.nan)
        return Fp8((wide / scales).to(FP8).contiguous(), scales, x.dtype)

    def widened(self) -> Tensor:
        if not self.values.is_cpu or torch.compiler.is_compiling():
            return (self.values.float() * self.scales).to(self.dtype)
        # torch converts fp8 an element at a time on the CPU. Moved to these places, its bits are an fp16 of 1/256 the
        # value, subnormals too. NaN is not, but a row that has one has NaN for its scale.
        bits = self.values.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
        return bits.view(torch.float16).float().mul_(self.scales * 256).to(self.dtype)


@torch.compiler.assume_constant_result
def multiplies_fp8(device: torch.device) -> bool:
    """Whether the device has fp8 products with a scale for each row: NVIDIA's from Ada (sm_89) on."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
