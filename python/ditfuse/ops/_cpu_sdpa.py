"""The sdpa backend on the CPU: PyTorch's flash kernel, with every mask.

It is called by name because the public function has no log-sum-exp, and may choose to build every score.
"""

import math

import torch
from torch import Tensor

from ._linear import multiplies_natively
from ._masks import AttentionCall, logit_bias, mask_per_query, query_slices
from ._private import cpu_attention

WIDENED_AT_ONCE = 2**20


def run_cpu_sdpa(call: AttentionCall) -> None:
    assert call.out is not None
    masked = call.causal or call.key_bias is not None or call.block_mask is not None
    if call.kv_lens is None and not masked and call.lse is None and multiplies_natively(call.q.dtype):
        q = call.q.transpose(1, 2)
        k = call.k.transpose(1, 2)
        v = call.v.transpose(1, 2)
        call.out.copy_(cpu_attention()(q, k, v, scale=call.scale)[0].transpose(1, 2))
        return
    if call.kv_lens is None:
        _by_heads(call, call.out, call.lse)
        return
    # Cutting the keys short saves their work, and keeps whatever lies beyond them out of the sums.
    for i, keys in enumerate(call.kv_lens.tolist()):
        sample = slice(i, i + 1)
        bias, mask = (t if t is None or len(t) == 1 else t[sample] for t in (call.key_bias, call.block_mask))
        q = call.q[sample]
        k = call.k[sample, :keys]
        v = call.v[sample, :keys]
        bias = None if bias is None else bias[:, :keys]
        alone = call._replace(q=q, k=k, v=v, kv_lens=None, key_bias=bias, block_mask=mask)
        _by_heads(alone, call.out[sample], None if call.lse is None else call.lse[sample])


def _by_heads(call: AttentionCall, out: Tensor, lse: Tensor | None) -> None:
    """Large 16-bit tensors are widened a quarter of their heads at a time, or the copies would set peak memory."""
    if multiplies_natively(call.q.dtype) or call.q.numel() <= WIDENED_AT_ONCE:
        return _cpu_flash(call, out, lse)
    kv_heads = call.k.shape[2]
    mask = call.block_mask
    step = -(-kv_heads // 4)
    group = call.q.shape[2] // kv_heads
    for start in range(0, kv_heads, step):
        shared = slice(start, start + step)
        own = slice(start * group, (start + step) * group)
        q = call.q[:, :, own]
        k = call.k[:, :, shared]
        v = call.v[:, :, shared]
        part = call._replace(q=q, k=k, v=v, block_mask=mask if mask is None or mask.shape[1] == 1 else mask[:, own])
        _cpu_flash(part, out[:, :, own], None if lse is None else lse[:, own])


def _cpu_flash(call: AttentionCall, out: Tensor, lse: Tensor | None) -> None:
    if call.k.shape[1] == 0:
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)
        return
    q, k, v, out = (t.transpose(1, 2) for t in (call.q, call.k, call.v, out))
    if not multiplies_natively(q.dtype):
        q = q.float()
        k = k.float()
        v = v.float()
    # A mask that differs from query to query is built a slice at a time.
    for rows in query_slices(call.q.shape[1], mask_per_query(call)):
        bias = logit_bias(call, rows, torch.promote_types(q.dtype, torch.float32))
        part, part_lse = cpu_attention()(q[:, :, rows], k, v, attn_mask=bias, scale=call.scale)
        if bias is not None:
            empty = bias.amax(-1) == -math.inf
            part = part.masked_fill_(empty[..., None], 0)
            part_lse = part_lse.masked_fill_(empty, -math.inf)
        out[:, :, rows] = part
        if lse is not None:
            lse[:, :, rows] = part_lse
