"""residual_out = residual + gate * (x_norm(x) * x_weight)
out = (norm(residual_out, or else x) * weight + bias) * (1 + scale) + shift

One program a token. A row that fits in registers is read once; a wider one is walked in pieces.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import RMS_NORM, all_registers, kernel, read_row, stride_unit, strided, times_sigmoid, warps_for
from .launching import Launch, current_architecture
from .quantized_rows import largest_magnitude, rotated, scale_for, strided_output, write_row

WIDEST_IN_REGISTERS, PIECE = 8192, 4096


@triton.jit
def _table_row(rows: tensor, token: tensor, tokens: tensor, named_row: tensor) -> tensor:
    """Which row of a table serves this token, and whether that row exists."""
    row = token // (tokens // rows) if named_row is None else tl.where(rows == 1, 0, named_row)
    exists = (row >= 0) & (row < rows)
    return tl.where(exists, row, 0), exists


@triton.jit
def _normalized(
    y: tensor, columns: tensor, eps: tensor, poison: tensor, RMS: tl.constexpr, WIDTH: tl.constexpr
) -> tensor:
    """For a whole row, with zeros past its end."""
    if not RMS:
        mean = tl.div_rn(tl.sum(y), WIDTH * 1.0)
        y = tl.where(columns < WIDTH, y - mean, 0.0)
    variance = tl.sum(y * y) / WIDTH
    # Beside so small a spread the mean's rounding error would show: a constant row has no other. So take it out.
    if not RMS and mean * mean > variance:
        y = tl.where(columns < WIDTH, y - tl.div_rn(tl.sum(y), WIDTH * 1.0), 0.0)
        variance = tl.sum(y * y) / WIDTH
    return y * (tl.rsqrt(variance + eps) * poison)


@triton.jit
def _sum_about(mean: tensor, row: tensor, SQUARED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tensor:
    columns, total = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        y = tl.where(start + columns < WIDTH, read_row(row, start + columns, WIDTH) - mean, 0.0)
        total += y * y if SQUARED else y
    return tl.sum(total)


@triton.jit
def _mean_and_factor(
    row: tensor, total: tensor, eps: tensor, RMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tensor:
    """As `_normalized`, for a row in memory whose sum is `total`."""
    mean = 0.0 if RMS else tl.div_rn(total, WIDTH * 1.0)
    variance = _sum_about(mean, row, True, WIDTH, BLOCK) / WIDTH
    if not RMS and mean * mean > variance:
        mean += tl.div_rn(_sum_about(mean, row, False, WIDTH, BLOCK), WIDTH * 1.0)
        variance = _sum_about(mean, row, True, WIDTH, BLOCK) / WIDTH
    return mean, tl.rsqrt(variance + eps)


@triton.jit
def _added(
    y: tensor,
    x_weight: tensor,
    residual: tensor,
    gate: tensor,
    stored: tensor,
    columns: tensor,
    poison: tensor,
    WIDTH: tl.constexpr,
) -> tensor:
    """What is to be normed, after storing the new residual if there is one."""
    if residual is not None:
        if x_weight is not None:
            y *= read_row(x_weight, columns, WIDTH)
        if gate is not None:
            y *= read_row(gate, columns, WIDTH) * poison
        y = (read_row(residual, columns, WIDTH) + y).to(stored.dtype.element_ty)
        tl.store(stored + columns, y, columns < WIDTH)
    return y.to(tl.float32)


@triton.jit
def _modulated(
    y: tensor,
    weight: tensor,
    bias: tensor,
    scale: tensor,
    shift: tensor,
    columns: tensor,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tensor:
    if weight is not None:
        y *= read_row(weight, columns, WIDTH)
    if bias is not None:
        y += read_row(bias, columns, WIDTH)
    if scale is not None:
        y *= 1 + read_row(scale, columns, WIDTH)
    if shift is not None:
        y += read_row(shift, columns, WIDTH)
    return times_sigmoid(y, y) if SILU else y


# fmt: off
@kernel
def norm_modulate_kernel(
    x: tensor, x_batch: tl.int64, x_token: tl.int64,
    residual: tensor, residual_batch: tl.int64, residual_token: tl.int64,
    out: tensor, out_batch: tl.int64, out_token: tl.int64,
    stored: tensor, stored_batch: tl.int64, stored_token: tl.int64,
    gate: tensor, gate_batch: tl.int64, gate_row: tl.int64,
    scale: tensor, scale_batch: tl.int64, scale_row: tl.int64,
    shift: tensor, shift_batch: tl.int64, shift_row: tl.int64,
    gate_rows: tl.int64, scale_rows: tl.int64, shift_rows: tl.int64,
    out_scales: tensor, out_scales_batch: tl.int64, out_scales_token: tl.int64,
    index: tensor, index_batch: tl.int64, weight: tensor, bias: tensor, x_weight: tensor,
    tokens: tl.int64, eps: tl.float32, x_eps: tl.float32,
    X_NORM: tl.constexpr, RMS: tl.constexpr, NORMALIZE: tl.constexpr, SILU: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, UNIT: tl.constexpr,
) -> None:
    # fmt: on
    program = tl.program_id(0).to(tl.int64)
    batch, token = program // tokens, program % tokens
    named_row = None if index is None else tl.load(index + batch * index_batch + token).to(tl.int64)
    # A kernel cannot raise, so an index outside its table turns the token into NaN.
    poison = 1.0
    x += (batch * x_batch + token * x_token) * UNIT
    if residual is not None:
        residual += (batch * residual_batch + token * residual_token) * UNIT
        stored += (batch * stored_batch + token * stored_token) * UNIT
    if out is not None:
        out += (batch * out_batch + token * out_token) * UNIT
    if gate is not None:
        row, exists = _table_row(gate_rows, token, tokens, named_row)
        gate += (batch * gate_batch + row * gate_row) * UNIT
        poison = tl.where(exists, poison, float("nan"))
    if scale is not None:
        row, exists = _table_row(scale_rows, token, tokens, named_row)
        scale += (batch * scale_batch + row * scale_row) * UNIT
        poison = tl.where(exists, poison, float("nan"))
    if shift is not None:
        row, exists = _table_row(shift_rows, token, tokens, named_row)
        shift += (batch * shift_batch + row * shift_row) * UNIT
        poison = tl.where(exists, poison, float("nan"))

    columns, row_scale = tl.arange(0, BLOCK), None
    if WIDTH <= BLOCK:
        y = read_row(x, columns, WIDTH)
        if X_NORM:
            y = _normalized(y, columns, x_eps, 1.0, X_NORM == RMS_NORM, WIDTH)
        y = _added(y, x_weight, residual, gate, stored, columns, poison, WIDTH)
        if out is not None:
            y = _normalized(y, columns, eps, poison, RMS, WIDTH) if NORMALIZE else y * poison
            y = rotated(_modulated(y, weight, bias, scale, shift, columns, SILU, WIDTH), GROUP)
            if out_scales is not None:
                row_scale = scale_for(largest_magnitude(y, columns, WIDTH), GROUP)
            write_row(out, y, row_scale, columns, WIDTH)
    else:
        if X_NORM:
            x_total = 0.0 if X_NORM == RMS_NORM else _sum_about(0.0, x, False, WIDTH, BLOCK)
            x_mean, x_factor = _mean_and_factor(x, x_total, x_eps, X_NORM == RMS_NORM, WIDTH, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            y = read_row(x, start + columns, WIDTH)
            if X_NORM:
                y = tl.where(start + columns < WIDTH, (y - x_mean) * x_factor, 0.0)
            total += _added(y, x_weight, residual, gate, stored, start + columns, poison, WIDTH)
        if out is not None:
            tl.debug_barrier()  # The residual just stored is read back, perhaps by other threads.
            source = x if residual is None else stored
            mean, factor = 0.0, poison
            if NORMALIZE:
                mean, factor = _mean_and_factor(source, tl.sum(total), eps, RMS, WIDTH, BLOCK)
                factor *= poison
            if out_scales is not None:
                largest = 0
                for start in range(0, WIDTH, BLOCK):
                    y = (read_row(source, start + columns, WIDTH) - mean) * factor
                    y = rotated(_modulated(y, weight, bias, scale, shift, start + columns, SILU, WIDTH), GROUP)
                    largest = tl.maximum(largest, largest_magnitude(y, start + columns, WIDTH))
                row_scale = scale_for(largest, GROUP)
            for start in range(0, WIDTH, BLOCK):
                y = (read_row(source, start + columns, WIDTH) - mean) * factor
                y = rotated(_modulated(y, weight, bias, scale, shift, start + columns, SILU, WIDTH), GROUP)
                write_row(out, y, row_scale, start + columns, WIDTH)
    if out_scales is not None:
        tl.store(out_scales + batch * out_scales_batch + token * out_scales_token, row_scale)


def prepare(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    index: Tensor | None,
    x_weight: Tensor | None,
    out: Tensor | None,
    residual_out: Tensor | None,
    out_scales: Tensor | None,
    eps: float,
    rms: bool,
    normalize: bool,
    silu: bool,
    group: int,
    x_norm: int,
    x_eps: float,
    normed: bool,
    variant: str | None = None,
) -> Launch:
    batch, tokens, width = x.shape
    tables = (gate, scale, shift)
    unit = stride_unit(x, residual, out, residual_out, *tables)
    piece = PIECE if out_scales is None else PIECE // 4  # Larger pieces spill on their way to 8 bits.
    block = triton.next_power_of_2(width) if width <= WIDEST_IN_REGISTERS else piece
    warps = warps_for(block, variant)
    return Launch(
        norm_modulate_kernel,
        batch * tokens,
        *(*strided(x, 2, unit), *strided(residual, 2, unit), *strided_output(out, unit)),
        *(argument for t in (residual_out, *tables) for argument in strided(t, 2, unit)),
        *(1 if table is None else table.shape[1] for table in tables),
        *(*strided(out_scales, 2), *strided(index, 1)),
        *(weight, bias, x_weight, tokens, eps, x_eps),
        X_NORM=x_norm,
        RMS=rms,
        NORMALIZE=normalize,
        SILU=silu,
        GROUP=group,
        WIDTH=width,
        BLOCK=block,
        UNIT=unit,
        num_warps=warps,
        **all_registers(current_architecture(), warps),
    )
