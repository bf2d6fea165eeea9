"""`ops.attention` behind torch's and FlashAttention's signatures. What it does not cover goes to torch's kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..errors import InputError

__all__ = ["flash_attn_func", "scaled_dot_product_attention"]

# Not by its public name, to which a user may assign ours.
_torch_attention = torch._C._nn.scaled_dot_product_attention


def _key_bias(mask: Tensor, batch: int, keys: int, dtype: torch.dtype) -> Tensor | None:
    """An SDPA mask for 4-D inputs as [B|1, S_kv], or None if it differs between heads or queries."""
    shape = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if shape[1:] != (1, 1, keys) or shape[0] not in (1, batch):
        return None
    mask = mask.reshape(shape[0], keys)
    if mask.dtype == torch.bool:  # In the queries' dtype, the libraries take it as it is.
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
    return mask if mask.is_floating_point() else None


def _needs_gradient(*tensors: Tensor | None) -> bool:
    """torch's backward kernels never hold every score, and the op's reference would."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional's, for [B, H, S, D]. `is_causal` aligns the first query with the first key."""
    fits = query.ndim == key.ndim == 4 and key.shape == value.shape and not query.is_nested
    fits = fits and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
    fits = fits and (enable_gqa or key.shape[1] == query.shape[1])
    fits = fits and not (is_causal and (attn_mask is not None or query.shape[2] > key.shape[2]))
    fits = fits and not dropout_p and not _needs_gradient(query, key, value, attn_mask)
    autocast = torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(query.device.type) if autocast else query.dtype
    bias = _key_bias(attn_mask, query.shape[0], key.shape[2], dtype) if fits and attn_mask is not None else None
    if not fits or (attn_mask is not None and bias is None):
        return _torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    if autocast:
        query, key, value = (t.to(dtype) for t in (query, key, value))
    if is_causal:  # No query sees the later keys, and without them the two rules for the diagonal agree.
        key = key[:, :, : query.shape[2]]
        value = value[:, :, : query.shape[2]]
    q, k, v, out = (t.transpose(1, 2) for t in (query, key, value, torch.empty_like(query)))
    result = ops.attention(q, k, v, scale=scale, causal=is_causal, key_bias=bias, out=out, spare=True)
    # Callers view the result, and so count on its being laid out as the query is.
    return (result if result is out or result.stride() == out.stride() else out.copy_(result)).transpose(1, 2)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """FlashAttention 2's, for [B, S, H, D] on any device. `causal` aligns the last query with the last key.

    `return_attn_probs` gives (output, log-sum-exp, None). A window or ALiBi costs a mask of [S, S_kv].
    """
    left, right = window_size
    gradient = _needs_gradient(q, k, v)
    special = bool(dropout_p) or left >= 0 or right >= 0 or alibi_slopes is not None
    if softcap:
        raise InputError(f"softcap is {softcap}; ditfuse has no kernel that caps logits, so it must be 0")
    if deterministic and gradient and q.is_cuda and not torch.are_deterministic_algorithms_enabled():
        raise InputError(
            "torch runs the backward pass, so deterministic needs torch.use_deterministic_algorithms(True)"
        )
    if return_attn_probs:
        if special:
            raise InputError("return_attn_probs cannot be combined with dropout_p, window_size or alibi_slopes")
        return *ops.attention(q, k, v, scale=softmax_scale, causal=causal, return_lse=True), None
    if not special and not gradient:
        return ops.attention(q, k, v, scale=softmax_scale, causal=causal)

    mask = None
    queries, keys = (q.shape[1], k.shape[1])
    right = 0 if causal else right
    square_causal = causal and queries == keys and left < 0 and alibi_slopes is None
    if not square_causal and (left >= 0 or right >= 0 or alibi_slopes is not None):
        ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
        mask = (ahead >= (-left if left >= 0 else -keys)) & (ahead <= (right if right >= 0 else queries))
        if alibi_slopes is not None:
            mask = torch.where(mask, -alibi_slopes[..., None, None] * ahead.abs(), -math.inf).to(q.dtype)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    out = _torch_attention(
        q, k, v, mask, dropout_p, square_causal, scale=softmax_scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out.transpose(1, 2).contiguous()
