"""y = norm(x) * weight + bias;  (a, b) -> (a cos - b sin, a sin + b cos) for each pair of channels

One program a token, first of q and then of k, so that its cos and sin are read once. It holds a tile of heads, and
walks in turn those that do not fit in one.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .common import LAYER_NORM, kernel, stride_unit, strided, warps_for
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
def _angles(
    rows: tensor, rotates: tensor,
    BLOCK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, PER_CHANNEL: tl.constexpr,
) -> tensor:
    # fmt: on
    """A value for each channel, or for each pair where neighbours share one."""
    if INTERLEAVED and not PER_CHANNEL:
        columns = tl.arange(0, BLOCK // 2)[None, :]
        turning = columns < rotates * PAIRS
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        turning = columns < rotates * 2 * PAIRS
        if not PER_CHANNEL:
            columns = _shifted(columns, 0, -PAIRS, PAIRS)
    return _read(rows, columns, turning)


@triton.jit
def _neighbours(y: tensor) -> tensor:
    return tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))


@triton.jit
def _turned_in_pairs(y: tensor, cos: tensor, sin: tensor, PER_CHANNEL: tl.constexpr) -> tensor:
    a, b = _neighbours(y)
    if PER_CHANNEL:
        a_cos, b_cos = _neighbours(cos)
        a_sin, b_sin = _neighbours(sin)
    else:
        a_cos, b_cos, a_sin, b_sin = cos, cos, sin, sin
    return tl.reshape(tl.join(a * a_cos - b * a_sin, a * b_sin + b * b_cos), y.shape)


@triton.jit
def _total(y: tensor, ACROSS: tl.constexpr) -> tensor:
    return tl.sum(y) if ACROSS else tl.sum(y, 1, keep_dims=True)


# fmt: off
@triton.jit
def _total_of_tiles(
    x: tensor, x_head: tensor, mean: tensor, SQUARED: tl.constexpr,
    HEADS: tl.constexpr, TILE_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, UNIT: tl.constexpr,
) -> tensor:
    # fmt: on
    """Of the distances from the mean, if there is one, in all heads."""
    tile, columns = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([TILE_HEADS, BLOCK], tl.float32)
    for first in range(0, HEADS, TILE_HEADS):
        heads = (first + tile).to(tl.int64)
        inside = (heads < HEADS) & (columns < WIDTH)
        y = _read(x + heads * x_head * UNIT, columns, inside)
        if mean is not None:
            y = tl.where(inside, y - mean, 0.0)
        total += y * y if SQUARED else y
    return tl.sum(total)


@triton.jit
def _affine(y: tensor, factor: tensor, weights: tensor, biases: tensor, columns: tensor, inside: tensor) -> tensor:
    if weights is not None:
        y *= factor * _read(weights, columns, inside)
    elif factor is not None:
        y *= factor
    if biases is not None:
        y += _read(biases, columns, inside)
    return y


# fmt: off
@triton.jit
def _one_token(
    x: tensor, x_head: tensor, out: tensor, out_head: tensor,
    weight: tensor, weight_head: tensor, bias: tensor, bias_head: tensor,
    cos: tensor, cos_head: tensor, sin: tensor, sin_head: tensor, rotates: tensor, eps: tensor,
    HEADS: tl.constexpr, NORM: tl.constexpr, ACROSS: tl.constexpr, TILE_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, PER_CHANNEL: tl.constexpr, BY_HEAD: tl.constexpr,
    UNIT: tl.constexpr, AFFINE_UNIT: tl.constexpr, ANGLE_UNIT: tl.constexpr,
) -> None:
    # fmt: on
    """cos and sin are pointers if BY_HEAD, and otherwise values. `rotates` is 1, or 0 for a token outside the tables.

    A mean is taken twice, to take out the first sum's rounding error, which is all the spread that a constant head has.
    """
    tile, columns = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    COUNT: tl.constexpr = HEADS * WIDTH if ACROSS else WIDTH
    SPANS_TILES: tl.constexpr = ACROSS and HEADS > TILE_HEADS
    if SPANS_TILES:
        shared_mean = None
        if NORM == LAYER_NORM:
            shared_mean = 0.0
            for _ in tl.static_range(2):
                total = _total_of_tiles(x, x_head, shared_mean, False, HEADS, TILE_HEADS, WIDTH, BLOCK, UNIT)
                shared_mean += tl.div_rn(total, COUNT * 1.0)
        squares = _total_of_tiles(x, x_head, shared_mean, True, HEADS, TILE_HEADS, WIDTH, BLOCK, UNIT)
    for first in range(0, HEADS, TILE_HEADS):
        heads = (first + tile).to(tl.int64)
        rows, inside = x + heads * x_head * UNIT, (heads < HEADS) & (columns < WIDTH)
        y = _read(rows, columns, inside)
        if NORM == LAYER_NORM:
            if SPANS_TILES:
                mean = shared_mean
            else:
                mean = tl.div_rn(_total(y, ACROSS), COUNT * 1.0)
                mean += tl.div_rn(_total(tl.where(inside, y - mean, 0.0), ACROSS), COUNT * 1.0)
            y = tl.where(inside, y - mean, 0.0)
        factor = None
        if NORM:
            factor = tl.rsqrt((squares if SPANS_TILES else _total(y * y, ACROSS)) / COUNT + eps)
        weights = None if weight is None else weight + heads * weight_head * AFFINE_UNIT
        biases = None if bias is None else bias + heads * bias_head * AFFINE_UNIT
        y = _affine(y, factor, weights, biases, columns, inside)
        if cos is not None:
            turning = columns < rotates * 2 * PAIRS
            if BY_HEAD:
                exists = tl.where(heads < HEADS, rotates, 0)
                cosines = _angles(cos + heads * cos_head * ANGLE_UNIT, exists, BLOCK, PAIRS, INTERLEAVED, PER_CHANNEL)
                sines = _angles(sin + heads * sin_head * ANGLE_UNIT, exists, BLOCK, PAIRS, INTERLEAVED, PER_CHANNEL)
            else:
                cosines, sines = cos, sin
            if INTERLEAVED:
                turned = _turned_in_pairs(y, cosines, sines, PER_CHANNEL)
            else:
                # The other half comes from the cache again: cheaper than moving it between threads.
                partners = _shifted(columns, PAIRS, -PAIRS, PAIRS)
                other = _read(rows, partners, inside & turning)
                if NORM == LAYER_NORM:
                    other -= mean
                other = _affine(other, factor, weights, biases, partners, inside & turning)
                other = tl.where(columns < PAIRS, -other, other)
                turned = y * cosines + other * sines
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
    cos: tensor, cos_batch: tl.int64, cos_token: tl.int64, cos_head: tl.int64,
    sin: tensor, sin_batch: tl.int64, sin_token: tl.int64, sin_head: tl.int64,
    q_weight: tensor, q_weight_head: tl.int64, k_weight: tensor, k_weight_head: tl.int64,
    q_bias: tensor, q_bias_head: tl.int64, k_bias: tensor, k_bias_head: tl.int64,
    q_tokens: tl.int64, k_tokens: tl.int64, start: tl.int64, table_tokens: tl.int64, eps: tl.float32,
    Q_HEADS: tl.constexpr, Q_NORM: tl.constexpr, Q_ACROSS: tl.constexpr, Q_TILE: tl.constexpr,
    K_HEADS: tl.constexpr, K_NORM: tl.constexpr, K_ACROSS: tl.constexpr, K_TILE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, PER_CHANNEL: tl.constexpr, BY_HEAD: tl.constexpr,
    UNIT: tl.constexpr, AFFINE_UNIT: tl.constexpr, ANGLE_UNIT: tl.constexpr,
) -> None:
    # fmt: on
    program = tl.program_id(0).to(tl.int64)
    tokens = tl.maximum(q_tokens, k_tokens)
    batch, token = program // tokens, program % tokens
    table_row = token - start
    rotates = tl.where((table_row >= 0) & (table_row < table_tokens), 1, 0)
    if cos is not None:
        cos += (batch * cos_batch + table_row * cos_token) * ANGLE_UNIT
        sin += (batch * sin_batch + table_row * sin_token) * ANGLE_UNIT
        if not BY_HEAD:
            cos = _angles(cos, rotates, BLOCK, PAIRS, INTERLEAVED, PER_CHANNEL)
            sin = _angles(sin, rotates, BLOCK, PAIRS, INTERLEAVED, PER_CHANNEL)
    if token < q_tokens:
        _one_token(
            q + (batch * q_batch + token * q_token) * UNIT, q_head,
            q_out + (batch * q_out_batch + token * q_out_token) * UNIT, q_out_head,
            q_weight, q_weight_head, q_bias, q_bias_head, cos, cos_head, sin, sin_head, rotates, eps,
            Q_HEADS, Q_NORM, Q_ACROSS, Q_TILE,
            WIDTH, BLOCK, PAIRS, INTERLEAVED, PER_CHANNEL, BY_HEAD, UNIT, AFFINE_UNIT, ANGLE_UNIT,
        )  # fmt: skip
    if k is not None and token < k_tokens:
        _one_token(
            k + (batch * k_batch + token * k_token) * UNIT, k_head,
            k_out + (batch * k_out_batch + token * k_out_token) * UNIT, k_out_head,
            k_weight, k_weight_head, k_bias, k_bias_head, cos, cos_head, sin, sin_head, rotates, eps,
            K_HEADS, K_NORM, K_ACROSS, K_TILE,
            WIDTH, BLOCK, PAIRS, INTERLEAVED, PER_CHANNEL, BY_HEAD, UNIT, AFFINE_UNIT, ANGLE_UNIT,
        )  # fmt: skip


def refusal(call: Any, architecture: str | None, variant: str | None) -> str | None:
    return f"its widest head is {TILE_ELEMENTS}" if call.q.shape[3] > TILE_ELEMENTS else None


def prepare(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    eps: float,
    q_norm: int,
    k_norm: int,
    q_across: bool,
    k_across: bool,
    interleaved: bool,
    per_channel: bool,
    start: int,
    variant: str | None = None,
) -> Launch:
    batch, q_tokens, q_heads, width = q.shape
    k_tokens, k_heads = (0, 1) if k is None else k.shape[1:3]
    block = max(2, triton.next_power_of_2(width))
    most_heads = max(1, TILE_ELEMENTS * 2 // q.itemsize // block)
    q_tile, k_tile = (min(triton.next_power_of_2(heads), most_heads) for heads in (q_heads, k_heads))
    table_tokens, table_heads, columns = (0, 1, 0) if cos is None else cos.shape[1:]
    affine = q_weight, k_weight, q_bias, k_bias
    unit, affine_unit, angle_unit = stride_unit(q, k, q_out, k_out), stride_unit(*affine), stride_unit(cos, sin)
    return Launch(
        qk_norm_rope_kernel,
        batch * max(q_tokens, k_tokens),
        *(argument for t in (q, k, q_out, k_out) for argument in strided(t, 3, unit)),
        *(*strided(cos, 3, angle_unit), *strided(sin, 3, angle_unit)),
        *(argument for t in affine for argument in strided(t, 1, affine_unit)),
        *(q_tokens, k_tokens, start, table_tokens, eps),
        *(q_heads, q_norm, q_across, q_tile, k_heads, k_norm, k_across, k_tile),
        WIDTH=width,
        BLOCK=block,
        PAIRS=columns // 2 if per_channel else columns,
        INTERLEAVED=interleaved,
        PER_CHANNEL=per_channel,
        BY_HEAD=table_heads > 1,
        UNIT=unit,
        AFFINE_UNIT=affine_unit,
        ANGLE_UNIT=angle_unit,
        num_warps=warps_for(max(q_tile, k_tile) * block, variant),
    )
