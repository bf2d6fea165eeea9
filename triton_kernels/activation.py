"""out = gelu(x + bias), or with values, silu(x + bias) * (values + values_bias). One program a piece of a token."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import enqueue, kernel, read_row, stride_unit, strided, times_sigmoid

PIECE = 1024


# fmt: off
@kernel
def activation_kernel(
    x: tensor, x_batch: tl.int64, x_token: tl.int64,
    values: tensor, values_batch: tl.int64, values_token: tl.int64,
    out: tensor, out_batch: tl.int64, out_token: tl.int64,
    bias: tensor, values_bias: tensor, tokens: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, UNIT: tl.constexpr,
) -> None:
    # fmt: on
    program, pieces = tl.program_id(0).to(tl.int64), (WIDTH + BLOCK - 1) // BLOCK
    batch, token = program // pieces // tokens, program // pieces % tokens
    columns = program % pieces * BLOCK + tl.arange(0, BLOCK)
    y = read_row(x + (batch * x_batch + token * x_token) * UNIT, columns, WIDTH)
    if bias is not None:
        y += read_row(bias, columns, WIDTH)
    if values is None:
        y = times_sigmoid(y, y * (1.5957691216057308 + 0.07135481627260025 * y * y))  # GELU in its tanh form
    else:
        other = read_row(values + (batch * values_batch + token * values_token) * UNIT, columns, WIDTH)
        if values_bias is not None:
            other += read_row(values_bias, columns, WIDTH)
        y = times_sigmoid(y, y) * other
    out += (batch * out_batch + token * out_token) * UNIT
    tl.store(out + columns, y.to(out.dtype.element_ty), columns < WIDTH)


def launch(x: Tensor, values: Tensor | None, bias: Tensor | None, values_bias: Tensor | None, out: Tensor) -> None:
    batch, tokens, width = x.shape
    unit, block = stride_unit(x, values, out), min(triton.next_power_of_2(width), PIECE)
    enqueue(
        activation_kernel,
        batch * tokens * triton.cdiv(width, block),
        *(argument for t in (x, values, out) for argument in strided(t, 2, unit)),
        *(bias, values_bias, tokens),
        WIDTH=width,
        BLOCK=block,
        UNIT=unit,
        num_warps=max(1, block // 512),
    )
