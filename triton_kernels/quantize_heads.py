"""out * out_scales = x - minus, rotated;  dots = the sum of x * along. One program a run of tokens of one head."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import kernel, stride_unit, strided
from .launching import Launch
from .quantized_rows import as_int8, magnitudes, rotated, scale_for

VALUES_A_PROGRAM = 2048


# fmt: off
@kernel
def quantize_heads_kernel(
    x: tensor, x_batch: tl.int64, x_token: tl.int64, x_head: tl.int64,
    out: tensor, out_batch: tl.int64, out_token: tl.int64, out_head: tl.int64,
    minus: tensor, minus_batch: tl.int64, minus_head: tl.int64,
    along: tensor, along_batch: tl.int64, along_head: tl.int64,
    scales: tensor, scales_batch: tl.int64, scales_head: tl.int64,
    dots: tensor, dots_batch: tl.int64, dots_head: tl.int64,
    tokens: tl.int64, heads: tl.int64,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr, UNIT: tl.constexpr,
) -> None:
    # fmt: on
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(tokens, TILE)
    head = program % heads
    batch = program // heads // tiles
    rows = program // heads % tiles * TILE + tl.arange(0, TILE)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows[:, None] < tokens) & (columns < WIDTH)
    x += (batch * x_batch + head * x_head + rows[:, None] * x_token) * UNIT
    y = tl.load(x + columns, inside, other=0.0).to(tl.float32)
    if along is not None:
        direction = tl.load(along + batch * along_batch + head * along_head + columns, columns < WIDTH, other=0.0)
        tl.store(dots + batch * dots_batch + head * dots_head + rows, tl.sum(y * direction, 1), rows < tokens)
    if minus is not None:
        y -= tl.load(minus + batch * minus_batch + head * minus_head + columns, columns < WIDTH, other=0.0)
    y = rotated(y, GROUP)
    scale = scale_for(tl.max(magnitudes(y), 1), GROUP)
    tl.store(scales + batch * scales_batch + head * scales_head + rows, scale, rows < tokens)
    out += (batch * out_batch + head * out_head + rows[:, None] * out_token) * UNIT
    tl.store(out + columns, as_int8(y * (1 / scale)[:, None]), inside)


def prepare(
    x: Tensor,
    minus: Tensor | None,
    along: Tensor | None,
    out: Tensor,
    out_scales: Tensor,
    dots: Tensor | None,
    group: int,
    variant: str | None = None,
) -> Launch:
    batch, tokens, heads, width = x.shape
    block = triton.next_power_of_2(width)
    tile = max(VALUES_A_PROGRAM // block, 1)
    unit = stride_unit(x, out)
    return Launch(
        quantize_heads_kernel,
        batch * heads * triton.cdiv(tokens, tile),
        *(*strided(x, 3, unit), *strided(out, 3, unit)),
        *(argument for t in (minus, along, out_scales, dots) for argument in strided(t, 2)),
        *(tokens, heads),
        GROUP=group,
        WIDTH=width,
        BLOCK=block,
        TILE=tile,
        UNIT=unit,
        num_warps=4,
    )
