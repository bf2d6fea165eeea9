"""One attention call, and its masks as an additive bias for a slice of the queries."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Queries are taken in slices of about this many scores, so memory never grows with the square of the length.
SCORES_PER_SLICE = 2**24


class AttentionCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    kv_lens: Tensor | None
    key_bias: Tensor | None
    block_mask: Tensor | None
    out: Tensor | None
    lse: Tensor | None
    scale: float
    causal: bool
    block_size: int
    return_lse: bool


def query_slices(queries: int, scores_per_query: int) -> list[slice]:
    step = max(1, SCORES_PER_SLICE // max(1, scores_per_query))
    return [slice(start, min(start + step, queries)) for start in range(0, max(1, queries), step)]


def is_dense(call: AttentionCall) -> bool:
    """But for a key bias, and a causal mask where torch's diagonal, which starts at the first key, is ours too."""
    square = call.q.shape[1] == call.k.shape[1]
    return call.kv_lens is None and call.block_mask is None and (not call.causal or (square and call.key_bias is None))


def biases(call: AttentionCall) -> list[Tensor]:
    """The masks that are additive."""
    return [mask for mask in (call.key_bias, call.block_mask) if mask is not None and mask.is_floating_point()]


def bias_fits(call: AttentionCall, dtype: torch.dtype) -> bool:
    """Whether `logit_bias` rounds nothing in this dtype."""
    return [bias.dtype for bias in biases(call)] in ([], [dtype])


def mask_per_query(call: AttentionCall) -> int:
    """How much `logit_bias` grows with each query, at most."""
    heads = int(call.causal) if call.block_mask is None else call.block_mask.shape[1]
    return call.q.shape[0] * heads * call.k.shape[1]


def logit_bias(call: AttentionCall, rows: slice, dtype: torch.dtype) -> Tensor | None:
    """What to add to the scaled logits of these queries: [B|1, H|1, rows|1, S_kv], -inf where hidden."""
    if call.kv_lens is None and call.key_bias is None and call.block_mask is None and not call.causal:
        return None
    device = call.q.device
    length = call.k.shape[1]
    keys = torch.arange(length, device=device)
    queries = torch.arange(rows.start, rows.stop, device=device)[:, None]
    valid_keys = length if call.kv_lens is None else call.kv_lens.view(-1, 1, 1, 1).clamp(0, length)
    visible = keys < valid_keys
    if call.causal:
        visible = keys <= queries + (valid_keys - call.q.shape[1])
    bias = torch.zeros(1, length, device=device) if call.key_bias is None else call.key_bias
    bias = bias.to(dtype)[:, None, None]
    if (mask := call.block_mask) is not None:
        if call.block_size > 1:
            mask = mask[:, :, queries // call.block_size, keys // call.block_size]
        else:
            mask = mask[..., :length] if mask.shape[2] == 1 else mask[:, :, rows, :length]
        if mask.is_floating_point():
            bias = bias + mask.to(dtype)
        else:
            visible = visible & mask
    return torch.where(visible, bias, -math.inf)


def valid_keys_values(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """k and v with zeros past kv_lens: unused cache slots may hold anything, and 0 * NaN is NaN."""
    if call.kv_lens is None:
        return call.k, call.v
    unused = (torch.arange(call.k.shape[1], device=call.k.device) >= call.kv_lens[:, None])[..., None, None]
    return call.k.masked_fill(unused, 0), call.v.masked_fill(unused, 0)
