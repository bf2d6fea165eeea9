"""Flash attention: out = softmax(scale * q k^T + key_bias) v, one program a tile of queries of one head.

Keys arrive a tile at a time. Each query keeps its largest logit so far, and its sum and output relative to that.
With scales, q and k are int8, and v may be fp8 with the keys along its rows.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .common import all_registers, kernel, stride_unit, strided
from .launching import Derived, Launch, current_architecture
from .tilings import Tiling, attention_tilings

WIDEST_HEAD, SMALLEST_TILE = 512, 16
_COPIED = torch.float16, torch.bfloat16, torch.int8
LOG2_E = tl.constexpr(1.4426950408889634)
# Weights are at most 1, and e4m3 reaches 448.
WEIGHT_GAIN = tl.constexpr(256.0)


@triton.jit
def _each_query(factor: tensor) -> tensor:
    """For a factor that is the same for all queries, or differs between them."""
    if len(factor.shape) == 1:
        factor = factor[:, None]
    return factor


# fmt: off
@triton.jit
def _add_keys(
    top: tensor, total: tensor, result: tensor, q: tensor, k: tensor, k_token: tensor, v: tensor, v_token: tensor,
    k_map: tensor, v_map: tensor, batch: tensor, kv_head: tensor,
    k_scales: tensor, key_bias: tensor, start: tensor, keys: tensor, last_key: tensor, scale: tensor,
    EDGE: tl.constexpr, CAUSAL: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE_KEYS: tl.constexpr,
    K_UNIT: tl.constexpr, V_UNIT: tl.constexpr,
) -> tensor:
    # fmt: on
    """Fold in one tile of keys. Only an EDGE tile can hold keys that are past the end or after a query."""
    tile, columns = tl.arange(0, TILE_KEYS), tl.arange(0, BLOCK)[None, :]
    positions = start + tile
    inside = columns < WIDTH
    if EDGE:
        inside &= positions[:, None] < keys
    offsets = positions.to(tl.int64)[:, None]
    if k_map is None:
        k_tile = tl.load(k + offsets * k_token * K_UNIT + columns, inside, other=0)
    else:
        k_tile = k_map.load([batch, start, kv_head, 0]).reshape(TILE_KEYS, BLOCK)
    if k_scales is None:
        logits = tl.dot(q, tl.trans(k_tile), input_precision="ieee")
    else:
        factors = tl.load(k_scales + positions, positions < keys, other=0.0) if EDGE else tl.load(k_scales + positions)
        logits = tl.dot(q, tl.trans(k_tile), out_dtype=tl.int32).to(tl.float32) * factors[None, :]
    # Without a bias, the scale is applied after the maximum is subtracted. The other order compiles to a fused
    # multiply-add, whose unrounded product can exceed the rounded maximum enough to overflow.
    exponent = scale * LOG2_E
    if key_bias is not None:
        bias = tl.load(key_bias + positions, positions < keys, other=0.0).to(tl.float32)
        logits = logits * _each_query(scale) + bias[None, :]
        exponent = tl.full([], LOG2_E, tl.float32)
    if EDGE:
        visible = positions[None, :] <= last_key[:, None] if CAUSAL else positions[None, :] < keys
        logits = tl.where(visible, logits, float("-inf"))
    new_top = tl.maximum(top, tl.max(logits, 1))
    origin = tl.where(new_top == float("-inf"), 0.0, new_top)
    weights = tl.exp2((logits - origin[:, None]) * _each_query(exponent))
    decay = tl.exp2((top - origin) * exponent)
    if v.dtype.element_ty == tl.float8e4nv:
        run = tl.multiple_of(start, TILE_KEYS) + tile
        v_tile = tl.load(v + tl.arange(0, BLOCK)[:, None] * v_token * V_UNIT + run[None, :])
        # Tensor cores keep too few bits of an fp8 product's sum for a long sequence, so each step's is added here.
        step = tl.dot((weights * WEIGHT_GAIN).to(tl.float8e4nv), tl.trans(v_tile))
        result = tl.fma(result, decay[:, None], step)
    else:
        if v_map is None:
            v_tile = tl.load(v + offsets * v_token * V_UNIT + columns, inside, other=0.0)
        else:
            v_tile = v_map.load([batch, start, kv_head, 0]).reshape(TILE_KEYS, BLOCK)
        result = tl.dot(weights.to(v_tile.dtype), v_tile, result * decay[:, None], input_precision="ieee")
    return new_top, total * decay + tl.sum(weights, 1), result


@triton.jit
def _among_attended(key: tensor, before: tensor, MASK_BLOCK: tl.constexpr) -> tensor:
    """How many of the keys before this one are in blocks that are attended to."""
    if before is not None:
        blocks, through = tl.load(before + key // MASK_BLOCK), tl.load(before + key // MASK_BLOCK + 1)
        key = blocks * MASK_BLOCK + (through - blocks) * (key % MASK_BLOCK)
    return key


@triton.jit
def _attended_key(count: tensor, attended: tensor, MASK_BLOCK: tl.constexpr) -> tensor:
    """The way back."""
    if attended is not None:
        count = tl.load(attended + count // MASK_BLOCK) * MASK_BLOCK + count % MASK_BLOCK
    return count


# fmt: off
@kernel
def attention_kernel(
    q: tensor, q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k: tensor, k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v: tensor, v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    out: tensor, out_batch: tl.int64, out_token: tl.int64, out_head: tl.int64,
    lse: tensor, lse_batch: tl.int64, lse_head: tl.int64, kv_lens: tensor, key_bias: tensor, key_bias_batch: tl.int64,
    q_scales: tensor, q_scales_batch: tl.int64, q_scales_head: tl.int64,
    k_scales: tensor, k_scales_batch: tl.int64, k_scales_head: tl.int64,
    v_scales: tensor, v_scales_batch: tl.int64, v_scales_head: tl.int64,
    k_map: tensor, v_map: tensor,
    attended: tensor, before: tensor, mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    queries: tl.int64, length: tl.int64, heads: tl.int64, group: tl.int64, scale: tl.float32,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr, MASK_BLOCK: tl.constexpr,
    K_UNIT: tl.constexpr, V_UNIT: tl.constexpr, UNIT: tl.constexpr,
) -> None:
    # fmt: on
    program, tiles = tl.program_id(0), ((queries + TILE_QUERIES - 1) // TILE_QUERIES).to(tl.int32)
    first, task = program % tiles * TILE_QUERIES, program // tiles
    head, batch = task % heads.to(tl.int32), task // heads.to(tl.int32)
    kv_head = head // group.to(tl.int32)
    head, batch, kv_head = head.to(tl.int64), batch.to(tl.int64), kv_head.to(tl.int64)
    # Rows stay 32-bit until they meet a stride, which saves registers.
    rows, columns = first + tl.arange(0, TILE_QUERIES), tl.arange(0, BLOCK)[None, :]
    inside = (rows[:, None] < queries.to(tl.int32)) & (columns < WIDTH)
    q += (batch * q_batch + head * q_head + rows[:, None].to(tl.int64) * q_token) * K_UNIT + columns
    q_tile = tl.load(q, inside, other=0)
    k += (batch * k_batch + kv_head * k_head) * K_UNIT
    v += (batch * v_batch + kv_head * v_head) * V_UNIT
    scale = tl.cast(scale, tl.float32)  # In the interpreter it is Python's float.
    if q_scales is not None:
        q_scales += batch * q_scales_batch + head * q_scales_head
        scale = scale * tl.load(q_scales + rows, rows < queries, other=1.0)
        k_scales += batch * k_scales_batch + kv_head * k_scales_head
    if key_bias is not None:
        key_bias += batch * key_bias_batch
    keys = tl.cast(length if kv_lens is None else tl.minimum(tl.maximum(tl.load(kv_lens + batch), 0), length), tl.int32)

    # Every query of the tile sees the keys before `shared`, and none sees those from `end` on.
    last_key = rows + (keys - queries).to(tl.int32)
    shared, end = keys, keys
    if CAUSAL:
        shared = tl.maximum(first + 1 + keys - queries, 0).to(tl.int32)
        end = tl.minimum(tl.maximum(first + TILE_QUERIES + keys - queries, 0), keys).to(tl.int32)
    if attended is not None:
        offset = batch * mask_batch + head * mask_head + (first // MASK_BLOCK).to(tl.int64) * mask_row
        attended, before = attended + offset, before + offset
    # The loops count attended keys only, so a masked block costs nothing.
    shared = _among_attended(shared // TILE_KEYS * TILE_KEYS, before, MASK_BLOCK)
    end = _among_attended(end, before, MASK_BLOCK)

    top = tl.full([TILE_QUERIES], float("-inf"), tl.float32)
    total, result = tl.zeros([TILE_QUERIES], tl.float32), tl.zeros([TILE_QUERIES, BLOCK], tl.float32)
    # Descriptors cannot mask: a cache holds anything past kv_lens, so these last tiles use pointers.
    # They come first, so that those do not take up registers during the long loop.
    for count in tl.range(shared, end, TILE_KEYS, num_stages=1):
        start = _attended_key(count, attended, MASK_BLOCK)
        top, total, result = _add_keys(
            top, total, result, q_tile, k, k_token, v, v_token, None, None, None, None,
            k_scales, key_bias, start, keys, last_key, scale, True, CAUSAL, WIDTH, BLOCK, TILE_KEYS, K_UNIT, V_UNIT,
        )  # fmt: skip
    for count in range(0, shared, TILE_KEYS):
        start = _attended_key(count, attended, MASK_BLOCK)
        top, total, result = _add_keys(
            top, total, result, q_tile, k, k_token, v, v_token, k_map, v_map, batch.to(tl.int32), kv_head.to(tl.int32),
            k_scales, key_bias, start, keys, last_key, scale, False, CAUSAL, WIDTH, BLOCK, TILE_KEYS, K_UNIT, V_UNIT,
        )  # fmt: skip

    if v_scales is not None:
        result *= tl.load(v_scales + batch * v_scales_batch + kv_head * v_scales_head + columns) * (1 / WEIGHT_GAIN)
    # A query with no keys: its top is still -inf. Its weights were 0, but 0 times an infinite value is NaN.
    result = tl.where(total[:, None] == 0, 0.0, result)
    total = tl.where(total == 0, 1.0, total)
    out += (batch * out_batch + head * out_head + rows[:, None].to(tl.int64) * out_token) * UNIT + columns
    tl.store(out, (result / total[:, None]).to(out.dtype.element_ty), inside)
    if lse is not None:
        top = top * scale if key_bias is None else top
        tl.store(lse + batch * lse_batch + head * lse_head + rows, top + tl.log(total), rows < queries)


def _strides(x: Tensor) -> list[int]:
    """That of an axis of size 1 is arbitrary, so any valid one will do."""
    return [*(16 if size == 1 else stride for size, stride in zip(x.shape[:3], x.stride(), strict=False)), 1]


def _descriptor(x: Tensor, keys: int, block: int, architecture: str | None) -> Derived | None:
    """For the bulk copy engine of Hopper and later, if it can address this tensor."""
    is_aligned = x.data_ptr() % 16 == 0 and all(s and s * x.itemsize % 16 == 0 for s in _strides(x)[:3])
    if x.dtype not in _COPIED or block > 128 or not is_aligned:
        return None
    if architecture != "sm_90" and x.nbytes < 2**17:
        # On Blackwell, drivers up to 13.1 may fault on a map of so small a tensor unless it is dense.
        dense = x.shape, _strides(torch.empty(x.shape, device="meta")), [1, keys, 1, block]
        return Derived(lambda base: [TensorDescriptor(base.contiguous(), *map(list, dense))], x)
    layout = list(x.shape), _strides(x), [1, keys, 1, block]
    return Derived(lambda base: [TensorDescriptor(base, *layout)], x)


def _mask_tables(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the blocks that it attends to, and how many of them come before each block."""
    padded = torch.nn.functional.pad(mask.to(torch.int32), (0, 2)).contiguous()
    return padded.argsort(dim=-1, descending=True, stable=True).int(), padded.cumsum(-1, dtype=torch.int32) - padded


def _mask_arguments(mask: Tensor | None) -> tuple:
    if mask is None:
        return None, None, 0, 0, 0
    tables = torch.empty(*mask.shape[:3], mask.shape[3] + 2, device="meta")
    return Derived(_mask_tables, mask, 2), *strided(tables, 3)[1:]


def refusal(call: Any, architecture: str | None, variant: str | None) -> str | None:
    if call.block_mask is not None and call.block_size % SMALLEST_TILE:
        return f"its block_size must be a multiple of {SMALLEST_TILE}"
    if call.q.shape[3] > WIDEST_HEAD:
        return f"its widest head is {WIDEST_HEAD}"
    eight_bits = call.q.itemsize == 1, call.v.itemsize == 1
    if not (tilings := attention_tilings(architecture, call.q.shape[3], call.out.itemsize, *eight_bits)):
        return f"on {architecture} it would spill registers with {call.q.dtype} heads of {call.q.shape[3]}"
    if variant and variant not in map(str, tilings[1:]):
        return "that tiling is not a candidate for this call on this GPU"
    if max(call.q.shape[1], call.k.shape[1]) > 2**30:
        return "its longest sequence is 2^30 tokens"
    return None if call.scale > 0 else "it needs a positive scale"


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor | None,
    key_bias: Tensor | None,
    block_mask: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    scale: float,
    causal: bool,
    block_size: int,
    return_lse: bool,
    variant: str | None = None,
    scales: tuple[Tensor | None, ...] = (None, None, None),
) -> Launch:
    batch, queries, heads, width = q.shape
    block = max(32 if q.itemsize == 1 else SMALLEST_TILE, triton.next_power_of_2(width))
    is_fp8 = v.itemsize == 1
    v_unit = stride_unit(v, largest=16 if is_fp8 else 8)
    k_unit = stride_unit(q, k, largest=16 if q.itemsize == 1 else 8)
    unit = stride_unit(out)
    v_batch, v_first, v_second = strided(v, 3, v_unit)[1:]
    architecture = current_architecture()
    # sm_120 has the copy engine too, but there Triton 3.6 reaches it through a call into the driver.
    bulk_copies = architecture in ("sm_90", "sm_100", "sm_103") and min(unit, k_unit, v_unit) >= 8
    tilings = attention_tilings(architecture, width, out.itemsize, q.itemsize == 1, is_fp8)
    tiling = next(t for t in tilings if variant in (None, str(t)))
    if causal and q.itemsize == 1:  # The scales leave no registers for so wide a mask.
        tiling = tiling._replace(keys=min(tiling.keys, 64))
    if block_mask is not None:  # No tile may straddle two blocks.
        rows, keys = math.gcd(tiling.queries, block_size), math.gcd(tiling.keys, block_size)
        tiling = Tiling(rows, keys, max(2, tiling.warps * rows // tiling.queries), tiling.stages)
        # Looking a block up takes every other stage of the pipeline.
        tiling = tiling._replace(stages=2 * tiling.stages - 1)
    return Launch(
        attention_kernel,
        batch * heads * triton.cdiv(queries, tiling.queries),
        *(*strided(q, 3, k_unit), *strided(k, 3, k_unit)),
        *((v, v_batch, v_second, v_first) if is_fp8 else (v, v_batch, v_first, v_second)),  # Its "token" is a channel.
        *strided(out, 3, unit),
        *(*strided(lse, 2), kv_lens, *strided(key_bias, 1)),
        *(argument for t in scales for argument in strided(t, 2)),
        *(_descriptor(t, tiling.keys, block, architecture) if bulk_copies else None for t in (k, v)),
        *_mask_arguments(block_mask),
        *(queries, k.shape[1], heads, heads // k.shape[2], scale),
        CAUSAL=causal,
        WIDTH=width,
        BLOCK=block,
        TILE_QUERIES=tiling.queries,
        TILE_KEYS=tiling.keys,
        MASK_BLOCK=0 if block_mask is None else block_size,
        K_UNIT=k_unit,
        V_UNIT=v_unit,
        UNIT=unit,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **all_registers(architecture),
    )
