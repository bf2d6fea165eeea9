"""Attention in torch's own operations: the reference, and what runs when a gradient is needed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import _masks, _private
from ._masks import AttentionCall, biases, logit_bias, mask_per_query, query_slices, valid_keys_values

Results = tuple[Tensor, Tensor | None]
# From a call, some of its queries' rows, and q, k and v as [B, H, S, D].
Attend = Callable[[AttentionCall, slice, Tensor, Tensor, Tensor], Results]


def reference(call: AttentionCall) -> Results:
    return _joined(call, _by_scores, _at_least_fp32(call), query_slices(call.q.shape[1], _scores_per_query(call)))


def differentiable(call: AttentionCall, fused: bool) -> Results:
    """Keeps nothing for the backward pass that grows with the square of the length. With `fused`, it may use SDPA."""
    queries = call.q.shape[1]
    is_empty = not call.q.numel() or not call.k.numel()
    # SDPA gives no log-sum-exp, and builds every score for a bias that needs a gradient.
    if not fused or is_empty or call.return_lse or any(bias.requires_grad for bias in biases(call)):
        # With fewer queries in a slice than channels, adding up the gradients of k and v would be most of the work.
        cost = min(_scores_per_query(call), _masks.SCORES_PER_SLICE // max(call.q.shape[3], 1))
        return _joined(call, _recomputed(_by_scores), _at_least_fp32(call), query_slices(queries, cost))
    dtype = call.q.dtype if _masks.bias_fits(call, call.q.dtype) else _at_least_fp32(call)
    if mask_per_query(call) and not _has_sdpas_diagonal(call):
        out, _ = _joined(call, _recomputed(_by_sdpa), dtype, query_slices(queries, mask_per_query(call)))
    else:
        out, _ = _joined(call, _by_sdpa, dtype, [slice(0, queries)])
    if torch.compiler.is_compiling():  # A compiled graph has no second derivative anyway.
        return out, None
    return _SecondDerivative.apply(out, call[8:], *call[:6]), None


def _at_least_fp32(call: AttentionCall) -> torch.dtype:
    return torch.promote_types(call.q.dtype, torch.float32)


def _scores_per_query(call: AttentionCall) -> int:
    return call.q.shape[0] * call.q.shape[2] * call.k.shape[1]


def _has_sdpas_diagonal(call: AttentionCall) -> bool:
    """Its own causal mask starts at the first key, goes with no other, and may be applied before the scale."""
    return call.causal and call.key_bias is None and _masks.is_dense(call) and call.scale > 0


def _joined(call: AttentionCall, attend: Attend, dtype: torch.dtype, slices: list[slice]) -> Results:
    q, k, v = (t.to(dtype).transpose(1, 2) for t in (call.q, *valid_keys_values(call)))
    if k.shape[1] != q.shape[1]:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    queries = q.split([rows.stop - rows.start for rows in slices], 2)
    with torch.autocast(q.device.type, enabled=False):
        parts = [attend(call, rows, part, k, v) for rows, part in zip(slices, queries, strict=True)]
    out = torch.cat([part.transpose(1, 2) for part, _ in parts], 1).to(call.q.dtype).contiguous()
    return out, torch.cat([lse for _, lse in parts if lse is not None], 2) if call.return_lse else None


def _by_scores(call: AttentionCall, rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Results:
    logits = q @ k.mT * call.scale
    bias = logit_bias(call, rows, q.dtype)
    logits = logits if bias is None else logits + bias
    keyless = (logits == -math.inf).all(-1, keepdim=True)
    if bias is not None:  # Whatever its hidden keys hold.
        keyless = keyless | (bias == -math.inf).all(-1, keepdim=True)
    # Rows with no keys are computed from stand-in logits and then blanked, which keeps NaN out of gradients too.
    logits = logits.masked_fill(keyless, 0)
    out = (logits.softmax(-1) @ v).masked_fill(keyless, 0)
    return out, logits.logsumexp(-1).masked_fill(keyless[..., 0], -math.inf) if call.return_lse else None


def _by_sdpa(call: AttentionCall, rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Results:
    # With strided channels it would build every score.
    q, k, v = (t if t.stride(3) == 1 else t.contiguous() for t in (q, k, v))
    attend = functools.partial(_private.torch_sdpa(), q, k, v, scale=call.scale)
    if _has_sdpas_diagonal(call):
        return attend(is_causal=True), None
    if (bias := logit_bias(call, rows, q.dtype)) is None:
        return attend(), None
    keyless = (bias == -math.inf).all(-1, keepdim=True)
    return attend(bias.masked_fill(keyless, 0)).masked_fill(keyless, 0), None


def _recomputed(attend: Attend) -> Attend:
    """A slice's scores or mask are made again in the backward pass."""

    def run(call: AttentionCall, rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Results:
        def part(*tensors: Any) -> Results:
            masked = call._replace(kv_lens=tensors[3], key_bias=tensors[4], block_mask=tensors[5])
            return attend(masked, rows, *tensors[:3])

        # The masks are arguments too, so that autograd notices if one is overwritten meanwhile.
        return checkpoint(part, q, k, v, *call[3:6], use_reentrant=False, preserve_rng_state=False)

    return run


class _SecondDerivative(torch.autograd.Function):
    """SDPA's backward kernels have no derivative, so a backward pass that is itself recorded takes the reference."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, options: tuple, *tensors: Tensor | None) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        ctx.mark_dirty(out)  # Otherwise the result would be a view that callers may not write to.
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        if not torch.is_grad_enabled():
            return gradient, *[None] * 7
        # One tensor may be q, k and v at once, and each role has its own gradient.
        tensors = [None if t is None else t.view_as(t) for t in ctx.saved_tensors]
        needed = ctx.needs_input_grad[2:]
        out, _ = reference(AttentionCall._make((*tensors, None, None, *ctx.options)))
        inputs: list[Any] = [t for t, need in zip(tensors, needed, strict=True) if need]
        gradients = iter(torch.autograd.grad(out, inputs, gradient, create_graph=True))
        return None, None, *(next(gradients) if need else None for need in needed)
