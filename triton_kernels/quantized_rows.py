"""Writing a row as fp8, or as rotated int8, with a scale. A GROUP of 0 means fp8."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import strided
from .launching import Derived, current_architecture

_FOUR_TO_FP8 = tl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;
    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")


@triton.jit
def _partners(x: tensor, DISTANCE: tl.constexpr) -> tensor:
    """Element i takes the value of element i ^ DISTANCE. Sums of bits are exact, and compile to shuffles."""
    bits = x.to(tl.int32, bitcast=True).reshape(x.numel // (2 * DISTANCE), 2, DISTANCE)
    return (tl.sum(bits, 1, keep_dims=True) - bits).reshape(x.shape).to(tl.float32, bitcast=True)


@triton.jit
def rotated(y: tensor, GROUP: tl.constexpr) -> tensor:
    """By the regular Hadamard matrix. Each of its factors gives y[i] = half the sum of four - x[3 - i]."""
    for power in tl.static_range(4):
        if 4**power < GROUP:
            other = _partners(y, 4**power)
            y = (y + other) + _partners(y - other, 2 * 4**power)
    return y * GROUP**-0.5 if GROUP > 1 else y


@triton.jit
def magnitudes(y: tensor) -> tensor:
    """As bits, which are ordered as the magnitudes are, with NaN the largest."""
    return y.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def largest_magnitude(y: tensor, columns: tensor, WIDTH: tl.constexpr) -> tensor:
    return tl.max(tl.where(columns < WIDTH, magnitudes(y), 0))


@triton.jit
def scale_for(largest: tensor, GROUP: tl.constexpr) -> tensor:
    scale = tl.maximum(largest.to(tl.float32, bitcast=True) * (1 / 127 if GROUP else 1 / 448), 1e-30)
    return tl.where(largest >= 0x7F800000, float("nan"), scale)


@triton.jit
def as_int8(y: tensor) -> tensor:
    """Floats of this size are whole numbers, so adding it rounds, and leaves the integer in the low bits."""
    return (y + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def write_row(out: tensor, y: tensor, row_scale: tensor, columns: tensor, WIDTH: tl.constexpr) -> None:
    if row_scale is not None:
        y *= 1 / row_scale
        if out.dtype.element_ty == tl.int8:
            y = as_int8(y)
        elif out.dtype.element_ty == tl.uint8:  # In integers, as in csrc/common/float16.h.
            exponent = tl.maximum(tl.abs(y).to(tl.int32, bitcast=True) >> 23, 121)
            magic = (exponent + 20) << 23
            steps = (tl.abs(y) + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
            sign = y.to(tl.int32, bitcast=True) >> 24 & 0x80
            y = tl.where(y == y, sign | (((exponent - 121) << 3) + steps), 0x7F)
        else:  # Triton 3.6's own conversion goes through fp16 on sm_89, and so rounds twice.
            y = tl.inline_asm_elementwise(_FOUR_TO_FP8, "=r,f,f,f,f", [y], tl.uint8, is_pure=True, pack=4)
            y = y.to(out.dtype.element_ty, bitcast=True)
    tl.store(out + columns, y.to(out.dtype.element_ty), columns < WIDTH)


def strided_output(out: Tensor | None, unit: int) -> tuple[Any, ...]:
    """Like `strided`. On a GPU with no instruction for it, fp8 is handed over as bytes."""
    architecture = current_architecture() or ""
    in_hardware = architecture.startswith("sm_") and int(architecture[3:]) >= 89
    if out is None or out.dtype != torch.float8_e4m3fn or in_hardware:
        return strided(out, 2, unit)
    return Derived(lambda values: [values.view(torch.uint8)], out), *strided(out, 2, unit)[1:]
