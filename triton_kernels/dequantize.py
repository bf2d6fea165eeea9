"""Widens the rows of a quantised file. One program a piece of a row; ops/_dequantize.py describes the formats."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import kernel, stride_unit, strided
from .launching import Launch

PIECE = 1024
E4M3, E5M2, NVFP4, Q4_0, Q8_0, Q4_K, Q5_K, Q6_K = map(tl.constexpr, range(8))


@triton.jit
def _byte(at: tensor) -> tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed(byte: tensor) -> tensor:
    return ((byte ^ 128) - 128).to(tl.float32)


@triton.jit
def _from_fp16(bits: tensor) -> tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _half(at: tensor) -> tensor:
    return _from_fp16(_byte(at) | _byte(at + 1) << 8)


@triton.jit
def _from_e4m3(byte: tensor) -> tensor:
    """Moved to these places, its bits are an fp16 of 1/256 the value."""
    return _from_fp16(tl.where(byte & 127 == 127, 0x7E00, (byte & 128) << 8 | (byte & 127) << 7)) * 256


@triton.jit
def _q4_k_or_q5_k(block: tensor, run: tensor, i: tensor, FIFTH_BIT: tl.constexpr) -> tensor:
    first = _byte(block + 4 + run % 4)
    second = _byte(block + 8 + run % 4)
    third = _byte(block + 12 + run % 4)
    scale = tl.where(run < 4, first & 63, (third & 15) | first >> 6 << 4)
    minimum = tl.where(run < 4, second & 63, third >> 4 | second >> 6 << 4)
    level = _byte(block + (48 if FIFTH_BIT else 16) + run // 2 * 32 + i) >> run % 2 * 4 & 15
    if FIFTH_BIT:
        level |= (_byte(block + 16 + i) >> run & 1) << 4
    return _half(block) * scale * level - _half(block + 2) * minimum


@triton.jit
def _q6_k(block: tensor, run: tensor, i: tensor) -> tensor:
    low = _byte(block + run // 4 * 64 + run % 2 * 32 + i) >> run // 2 % 2 * 4 & 15
    high = _byte(block + 128 + run // 4 * 32 + i) >> run % 4 * 2 & 3
    return _half(block + 208) * _signed(_byte(block + 192 + 2 * run + i // 16)) * ((low | high << 4) - 32)


# fmt: off
@kernel
def dequantize_kernel(
    raw: tensor, raw_row: tl.int64, scales: tensor, scales_row: tl.int64, out: tensor, out_row: tl.int64,
    PACKING: tl.constexpr, WIDTH: tl.constexpr, RUNS: tl.constexpr, PIECES: tl.constexpr, UNIT: tl.constexpr,
) -> None:
    # fmt: on
    row = (tl.program_id(0) // PIECES).to(tl.int64)
    raw += row * raw_row
    # Values are taken in runs of 32, so that a run's scales are worked out once. Those past the end repeat the last.
    runs = tl.program_id(0) % PIECES * RUNS + tl.arange(0, RUNS)[:, None]
    i = tl.arange(0, 32)[None, :]
    columns = runs * 32 + i
    run = tl.minimum(runs, (WIDTH - 1) // 32)
    column = tl.minimum(columns, WIDTH - 1)
    if PACKING == E4M3:
        y = _from_e4m3(_byte(raw + column))
    elif PACKING == E5M2:
        y = _from_fp16(_byte(raw + column) << 8)
    elif PACKING == NVFP4:
        code = _byte(raw + column // 2) >> (1 - column % 2) * 4
        level = _from_fp16((code & 8) << 12 | (code & 7) << 9) * 16384
        y = level * _from_e4m3(_byte(raw + WIDTH // 2 + column // 16))
    elif PACKING == Q4_0:
        y = _half(raw + run * 18) * ((_byte(raw + run * 18 + 2 + i % 16) >> i // 16 * 4 & 15) - 8)
    elif PACKING == Q8_0:
        y = _half(raw + run * 34) * _signed(_byte(raw + run * 34 + 2 + i))
    elif PACKING == Q6_K:
        y = _q6_k(raw + run // 8 * 210, run % 8, i)
    else:
        y = _q4_k_or_q5_k(raw + run // 8 * (176 if PACKING == Q5_K else 144), run % 8, i, PACKING == Q5_K)
    if scales is not None:
        y *= tl.load(scales + row * scales_row)
    tl.store(out + row * out_row * UNIT + columns, y.to(out.dtype.element_ty), columns < WIDTH)


def prepare(raw: Tensor, scales: Tensor | None, out: Tensor, packing: int, variant: str | None = None) -> Launch:
    rows, width = out.shape
    piece = min(max(triton.next_power_of_2(width), 32), PIECE)
    pieces = triton.cdiv(width, piece)
    unit = stride_unit(out)
    return Launch(
        dequantize_kernel,
        rows * pieces,
        *(*strided(raw, 1), *strided(scales, 1), *strided(out, 1, unit)),
        PACKING=packing,
        WIDTH=width,
        RUNS=piece // 32,
        PIECES=pieces,
        UNIT=unit,
        num_warps=4,
    )
