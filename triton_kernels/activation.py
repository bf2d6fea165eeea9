"""out = function(x + bias), or with values, that times (values + values_bias)

One program a piece of a token. For 8 bits it is one a token, which first goes over the row for its largest value.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import gelu, kernel, read_row, stride_unit, strided, times_sigmoid, warps_for
from .launching import Launch
from .quantized_rows import magnitudes, rotated, scale_for, strided_output, write_row

PIECE = 1024
# Numbered as in ops/_activation.py.
GELU_TANH, GELU_ERF = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _activated(
    x: tensor,
    values: tensor,
    bias: tensor,
    values_bias: tensor,
    columns: tensor,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tensor:
    y = read_row(x, columns, WIDTH)
    if bias is not None:
        y += read_row(bias, columns, WIDTH)
    if FUNCTION == GELU_TANH:
        y = gelu(y)
    elif FUNCTION == GELU_ERF:
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    else:
        y = times_sigmoid(y, y)
    if values is not None:
        other = read_row(values, columns, WIDTH)
        if values_bias is not None:
            other += read_row(values_bias, columns, WIDTH)
        y *= other
    return y


# fmt: off
@kernel
def activation_kernel(
    x: tensor, x_batch: tl.int64, x_token: tl.int64,
    values: tensor, values_batch: tl.int64, values_token: tl.int64,
    out: tensor, out_batch: tl.int64, out_token: tl.int64,
    out_scales: tensor, out_scales_batch: tl.int64, out_scales_token: tl.int64,
    bias: tensor, values_bias: tensor, tokens: tl.int64,
    FUNCTION: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr, UNIT: tl.constexpr,
) -> None:
    # fmt: on
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    batch, token = program // PIECES // tokens, program // PIECES % tokens
    x += (batch * x_batch + token * x_token) * UNIT
    out += (batch * out_batch + token * out_token) * UNIT
    if values is not None:
        values += (batch * values_batch + token * values_token) * UNIT
    if out_scales is None:
        piece = program % PIECES * BLOCK + columns
        write_row(out, _activated(x, values, bias, values_bias, piece, FUNCTION, WIDTH), None, piece, WIDTH)
    else:
        largest = tl.zeros([BLOCK], tl.int32)
        for start in range(0, WIDTH, BLOCK):
            y = _activated(x, values, bias, values_bias, start + columns, FUNCTION, WIDTH)  # 0 past the row's end
            largest = tl.maximum(largest, magnitudes(rotated(y, GROUP)))
        row_scale = scale_for(tl.max(largest), GROUP)
        tl.store(out_scales + batch * out_scales_batch + token * out_scales_token, row_scale)
        for start in range(0, WIDTH, BLOCK):
            y = _activated(x, values, bias, values_bias, start + columns, FUNCTION, WIDTH)
            write_row(out, rotated(y, GROUP), row_scale, start + columns, WIDTH)


def prepare(
    x: Tensor,
    values: Tensor | None,
    bias: Tensor | None,
    values_bias: Tensor | None,
    out: Tensor,
    out_scales: Tensor | None,
    group: int,
    function: int,
    variant: str | None = None,
) -> Launch:
    batch, tokens, width = x.shape
    unit, block = stride_unit(x, values, out), min(triton.next_power_of_2(width), PIECE)
    pieces = triton.cdiv(width, block) if out_scales is None else 1
    return Launch(
        activation_kernel,
        batch * tokens * pieces,
        *(*strided(x, 2, unit), *strided(values, 2, unit), *strided_output(out, unit), *strided(out_scales, 2)),
        *(bias, values_bias, tokens),
        FUNCTION=function,
        GROUP=group,
        WIDTH=width,
        BLOCK=block,
        PIECES=pieces,
        UNIT=unit,
        num_warps=warps_for(block, variant),
    )
