"""What the kernels share, above all what keeps a new length from compiling a new kernel."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launching import current_architecture
from .tilings import ROW_VARIANTS

# Positions in NORMS of ops/_arguments.py, where 0 is no norm.
RMS_NORM, LAYER_NORM = tl.constexpr(1), tl.constexpr(2)


@triton.jit
def read_row(row: tensor, columns: tensor, WIDTH: tl.constexpr) -> tensor:
    return tl.load(row + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def times_sigmoid(x: tensor, of: tensor) -> tensor:
    return x / (1 + tl.exp2(of * -1.4426950408889634))


@triton.jit
def gelu(x: tensor) -> tensor:
    """In its tanh form."""
    return times_sigmoid(x, x * (1.5957691216057308 + 0.07135481627260025 * x * x))


def all_registers(architecture: str | None, warps: int = 8) -> dict[str, int]:
    """Left to itself, ptxas spills to fit another block on the multiprocessor."""
    return {"maxnreg": min(255, 2**16 // (32 * warps))} if architecture and architecture.startswith("sm_") else {}


def kernel(function: Callable) -> Any:
    """triton.jit, except that tl.int64 arguments are never specialised on being 1 or a multiple of 16."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is tl.int64])


def stride_unit(*tensors: Tensor | None, largest: int = 8) -> int:
    """The largest power of two up to `largest` that divides the width and every outer stride.

    Kernels take strides in this unit. That proves to the compiler that rows are aligned, which it needs for
    16-byte accesses, without specialising on any stride's value.
    """
    return math.gcd(largest, *(n for t in tensors if t is not None for n in (t.shape[-1], *_outer_strides(t))))


def _outer_strides(tensor: Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]


def strided(tensor: Tensor | None, count: int, unit: int = 1) -> tuple:
    """The tensor and its `count` outer strides, which are 0 along an axis of size 1."""
    return (None, *[0] * count) if tensor is None else (tensor, *[n // unit for n in _outer_strides(tensor)])


def warps_for(elements: int, variant: str | None) -> int:
    """Up to the 1,024 threads that 64-wide waves allow, and no more than leave each thread 16 bytes."""
    lanes = 64 if (current_architecture() or "").startswith("gfx9") else 32
    for_each_warp = max(32 * (ROW_VARIANTS[variant] if variant else 16), 8 * lanes)
    return max(1, min(16, elements // for_each_warp))
