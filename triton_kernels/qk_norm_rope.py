"""y = x / rms(x) * weight;  (a, b) -> (a cos - b sin, a sin + b cos) for each pair of channels

One program a token, first of q and then of k, so that its cos and sin are read once. It holds a tile of heads, and
walks in turn those that do not fit in one.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import kernel, stride_unit, strided, warps_for
from .launching import Launch

TILE_ELEMENTS = 8192


@triton.jit
def _read(start: tensor, offsets: tensor, mask: tensor) -> tensor:
    return tl.load(start + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def _shifted(columns: tensor, FIRST: tl.constexpr, SECOND: tl.constexpr, PAIRS: tl.constexpr) -> tensor:
    """Each half of the columns moved by its own amount."""
    moved = columns + tl.where(columns < PAIRS, FIRST, SECOND)
    if PAIRS % 8 == 0:  # The compiler cannot see through the select that runs of 8 stay together.
        moved = tl.max_contiguous(tl.multiple_of(moved, [1, 8]), [1, 8])
    return moved


# fmt: off
@triton.jit
def _one_token(
    x: tensor, x_head: tensor, out: tensor, out_head: tensor, weight: tensor, cos: tensor, sin: tensor, eps: tensor,
    HEADS: tl.constexpr, ACROSS: tl.constexpr, TILE_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, UNIT: tl.constexpr,
) -> None:
    # fmt: on
    tile, columns = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    if ACROSS and HEADS > TILE_HEADS:
        total = tl.zeros([TILE_HEADS, BLOCK], tl.float32)
        for first in range(0, HEADS, TILE_HEADS):
            heads = (first + tile).to(tl.int64)
            y = _read(x + heads * x_head * UNIT, columns, (heads < HEADS) & (columns < WIDTH))
            total += y * y
        squares = tl.sum(total)
    for first in range(0, HEADS, TILE_HEADS):
        heads = (first + tile).to(tl.int64)
        rows, inside = x + heads * x_head * UNIT, (heads < HEADS) & (columns < WIDTH)
        y = _read(rows, columns, inside)
        if weight is not None:
            if not ACROSS:
                factor = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
            elif HEADS > TILE_HEADS:
                factor = tl.rsqrt(squares / (HEADS * WIDTH) + eps)
            else:
                factor = tl.rsqrt(tl.sum(y * y) / (HEADS * WIDTH) + eps)
            weights = weight + heads * (WIDTH if ACROSS else 0)
            y *= factor * _read(weights, columns, inside)
        if cos is not None:
            turning = columns < 2 * PAIRS
            if INTERLEAVED:
                a, b = tl.split(tl.reshape(y, [TILE_HEADS, BLOCK // 2, 2]))
                turned = tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), [TILE_HEADS, BLOCK])
            else:
                # The other half comes from the cache again: cheaper than moving it between threads.
                partners = _shifted(columns, PAIRS, -PAIRS, PAIRS)
                other = _read(rows, partners, inside & turning)
                if weight is not None:
                    other *= factor * _read(weights, partners, inside & turning)
                other = tl.where(columns < PAIRS, -other, other)
                turned = y * cos + other * sin
                tl.debug_barrier()  # In place, every thread must have read its partner before any is overwritten.
            y = tl.where(turning, turned, y)
        tl.store(out + heads * out_head * UNIT + columns, y.to(out.dtype.element_ty), inside)


# fmt: off
@kernel
def qk_norm_rope_kernel(
    q: tensor, q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k: tensor, k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    q_out: tensor, q_out_batch: tl.int64, q_out_token: tl.int64, q_out_head: tl.int64,
    k_out: tensor, k_out_batch: tl.int64, k_out_token: tl.int64, k_out_head: tl.int64,
    cos: tensor, cos_batch: tl.int64, cos_token: tl.int64, sin: tensor, sin_batch: tl.int64, sin_token: tl.int64,
    q_weight: tensor, k_weight: tensor, q_tokens: tl.int64, k_tokens: tl.int64, eps: tl.float32,
    Q_HEADS: tl.constexpr, Q_ACROSS: tl.constexpr, Q_TILE: tl.constexpr,
    K_HEADS: tl.constexpr, K_ACROSS: tl.constexpr, K_TILE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    UNIT: tl.constexpr, ANGLE_UNIT: tl.constexpr,
) -> None:
    # fmt: on
    program = tl.program_id(0).to(tl.int64)
    tokens = tl.maximum(q_tokens, k_tokens)
    batch, token = program // tokens, program % tokens
    if cos is not None:
        if INTERLEAVED:
            pairs = tl.arange(0, BLOCK // 2)[None, :]
            turning = pairs < PAIRS
        else:
            columns = tl.arange(0, BLOCK)[None, :]
            pairs, turning = _shifted(columns, 0, -PAIRS, PAIRS), columns < 2 * PAIRS
        cos = _read(cos + (batch * cos_batch + token * cos_token) * ANGLE_UNIT, pairs, turning)
        sin = _read(sin + (batch * sin_batch + token * sin_token) * ANGLE_UNIT, pairs, turning)
    if token < q_tokens:
        _one_token(
            q + (batch * q_batch + token * q_token) * UNIT, q_head,
            q_out + (batch * q_out_batch + token * q_out_token) * UNIT, q_out_head,
            q_weight, cos, sin, eps, Q_HEADS, Q_ACROSS, Q_TILE, WIDTH, BLOCK, PAIRS, INTERLEAVED, UNIT,
        )  # fmt: skip
    if k is not None and token < k_tokens:
        _one_token(
            k + (batch * k_batch + token * k_token) * UNIT, k_head,
            k_out + (batch * k_out_batch + token * k_out_token) * UNIT, k_out_head,
            k_weight, cos, sin, eps, K_HEADS, K_ACROSS, K_TILE, WIDTH, BLOCK, PAIRS, INTERLEAVED, UNIT,
        )  # fmt: skip


def refusal(call: Any, architecture: str | None, variant: str | None) -> str | None:
    return f"its widest head is {TILE_ELEMENTS}" if call.q.shape[3] > TILE_ELEMENTS else None


def prepare(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    eps: float,
    interleaved: bool,
    variant: str | None = None,
) -> Launch:
    batch, q_tokens, q_heads, width = q.shape
    k_tokens, k_heads = (0, 1) if k is None else k.shape[1:3]
    block = max(2, triton.next_power_of_2(width))
    most_heads = max(1, TILE_ELEMENTS * 2 // q.itemsize // block)
    q_tile, k_tile = (min(triton.next_power_of_2(heads), most_heads) for heads in (q_heads, k_heads))
    q_across, k_across = (weight is not None and weight.shape[0] != width for weight in (q_weight, k_weight))
    unit, angle_unit = stride_unit(q, k, q_out, k_out), stride_unit(cos, sin)
    return Launch(
        qk_norm_rope_kernel,
        batch * max(q_tokens, k_tokens),
        *(argument for t in (q, k, q_out, k_out) for argument in strided(t, 3, unit)),
        *(*strided(cos, 2, angle_unit), *strided(sin, 2, angle_unit), q_weight, k_weight, q_tokens, k_tokens, eps),
        *(q_heads, q_across, q_tile, k_heads, k_across, k_tile),
        WIDTH=width,
        BLOCK=block,
        PAIRS=0 if cos is None else cos.shape[2],
        INTERLEAVED=interleaved,
        UNIT=unit,
        ANGLE_UNIT=angle_unit,
        num_warps=warps_for(max(q_tile, k_tile) * block, variant),
    )
