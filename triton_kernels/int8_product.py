"""out = activation(x weight^T * x_scales * weight_scales + bias), for int8 x and weight. One program a tile."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import all_registers, gelu, kernel, stride_unit, strided, times_sigmoid
from .launching import Launch, current_architecture
from .tilings import product_tilings

GELU = tl.constexpr(1)
SWIGLU = tl.constexpr(2)
# Programs that run together share this many tiles of tokens, and so find their operands in the L2 cache.
TILES_TOGETHER = tl.constexpr(8)


@triton.jit
def _depths(rows: tensor, start: tensor, DEPTH: tl.constexpr, TILE_DEPTH: tl.constexpr) -> tensor:
    depths = start + tl.arange(0, TILE_DEPTH)[None, :]
    if DEPTH % TILE_DEPTH == 0:
        tile = tl.load(rows[:, None] + depths)
    else:
        tile = tl.load(rows[:, None] + depths, depths < DEPTH, other=0)
    return tile


@triton.jit
def _linear(
    sums: tensor, x_scales: tensor, scales: tensor, bias: tensor, first: tensor, valid: tensor, STEP: tl.constexpr
) -> tensor:
    """Columns lie at fixed distances from the first, so their addresses take no registers."""
    columns = tl.arange(0, sums.shape[1])
    weight_scales = tl.load(scales + first.to(tl.int64) * STEP + columns * STEP, columns < valid, other=0.0)
    y = sums.to(tl.float32) * x_scales[:, None] * weight_scales[None, :]
    if bias is not None:
        y += tl.load(bias + first + columns, columns < valid, other=0.0).to(tl.float32)[None, :]
    return y


# fmt: off
@kernel
def int8_product_kernel(
    x: tensor, x_batch: tl.int64, x_token: tl.int64,
    x_scales: tensor, x_scales_batch: tl.int64, x_scales_token: tl.int64,
    weight: tensor, weight_row: tl.int64, scales: tensor, bias: tensor,
    out: tensor, out_batch: tl.int64, out_token: tl.int64, tokens: tl.int64, column_units: tl.int64, depth: tl.int64,
    ACTIVATION: tl.constexpr, DEPTH: tl.constexpr, UNIT: tl.constexpr, OUT_UNIT: tl.constexpr,
    SCALES_STEP: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
) -> None:
    # fmt: on
    width = column_units.to(tl.int32) * OUT_UNIT
    down = tl.cdiv(tokens, TILE_TOKENS).to(tl.int32)
    across = tl.cdiv(width, TILE_COLUMNS)
    batch = (tl.program_id(0) // (down * across)).to(tl.int64)
    tile = tl.program_id(0) % (down * across)
    top = tile // (TILES_TOGETHER * across) * TILES_TOGETHER
    height = tl.minimum(down - top, TILES_TOGETHER)
    tile -= top * across
    first_token = (top + tile % height).to(tl.int64) * TILE_TOKENS
    first_column = tile // height * TILE_COLUMNS

    # Rows past the last repeat it, so that the loop needs no mask.
    x_rows = tl.minimum(first_token + tl.arange(0, TILE_TOKENS), tokens - 1)
    if ACTIVATION == SWIGLU:  # A gate and its value are neighbours, and so end up in one thread.
        places = tl.arange(0, 2 * TILE_COLUMNS)
        weight_rows = tl.minimum(first_column + places // 2, width - 1) + places % 2 * width
    else:
        weight_rows = tl.minimum(first_column + tl.arange(0, TILE_COLUMNS), width - 1)
    x += (batch * x_batch + x_rows * x_token) * UNIT
    weight += weight_rows.to(tl.int64) * weight_row * UNIT
    sums = tl.zeros([TILE_TOKENS, weight_rows.shape[0]], tl.int32)
    # Given a constant count, the compiler would unroll the whole loop, and spill.
    for start in range(0, depth.to(tl.int32), TILE_DEPTH):
        x_tile = _depths(x, start, DEPTH, TILE_DEPTH)
        sums = tl.dot(x_tile, tl.trans(_depths(weight, start, DEPTH, TILE_DEPTH)), sums, out_dtype=tl.int32)

    token_scales = tl.load(x_scales + batch * x_scales_batch + x_rows * x_scales_token)
    valid = width - first_column
    if ACTIVATION == SWIGLU:
        gate_sums, value_sums = sums.reshape(TILE_TOKENS, TILE_COLUMNS, 2).split()
        gates = _linear(gate_sums, token_scales, scales, bias, first_column, valid, SCALES_STEP)
        values = _linear(value_sums, token_scales, scales, bias, first_column + width, valid, SCALES_STEP)
        y = times_sigmoid(gates, gates) * values
    else:
        y = _linear(sums, token_scales, scales, bias, first_column, valid, SCALES_STEP)
    if ACTIVATION == GELU:
        y = gelu(y)
    rows = first_token + tl.arange(0, TILE_TOKENS)[:, None]
    columns = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
    out += (batch * out_batch + rows * out_token) * OUT_UNIT + columns
    tl.store(out, y.to(out.dtype.element_ty), (rows < tokens) & (columns < width))


def refusal(call: Any, architecture: str | None, variant: str | None) -> str | None:
    if not (tilings := product_tilings(architecture)):
        return f"on {architecture} Triton uses no tensor cores"
    return "that tiling is not a candidate on this GPU" if variant and variant not in map(str, tilings[1:]) else None


def prepare(
    x: Tensor,
    x_scales: Tensor,
    weight: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None,
    out: Tensor,
    activation: int,
    variant: str | None = None,
) -> Launch:
    batch, tokens, depth = x.shape
    width = out.shape[2]
    unit = stride_unit(x, weight, largest=16)
    out_unit = stride_unit(out)
    architecture = current_architecture()
    tiling = next(t for t in product_tilings(architecture) if variant in (None, str(t)))
    if unit < 16 or out_unit < 8:  # An address for every few bytes would not fit the registers.
        tiling = tiling._replace(tokens=32, columns=64, depth=32, warps=4, stages=1)
    # Half the sums are gates, and the epilogue would spill with over 128 in all.
    columns = min(tiling.columns, 128) // 2 if activation == SWIGLU.value else tiling.columns
    return Launch(
        int8_product_kernel,
        batch * triton.cdiv(tokens, tiling.tokens) * triton.cdiv(width, columns),
        *(*strided(x, 2, unit), *strided(x_scales, 2), *strided(weight, 1, unit), weight_scales, bias),
        *(*strided(out, 2, out_unit), tokens, width // out_unit, depth),
        ACTIVATION=activation,
        DEPTH=depth,
        UNIT=unit,
        OUT_UNIT=out_unit,
        SCALES_STEP=weight_scales.stride(0),
        TILE_TOKENS=tiling.tokens,
        TILE_COLUMNS=columns,
        TILE_DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **all_registers(architecture),
    )
