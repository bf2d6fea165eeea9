"""`ops.attention` behind torch's and FlashAttention's signatures. What it does not cover goes to torch's kernels."""

import torch
from torch import Tensor

from .. import ops
from ..ops._arguments import needs_gradient
from ..ops._layout import check_storages
from ..ops._masked_attention import as_key_bias, broadcasts, compacted
from ..ops._private import is_transformed, torch_sdpa
from ._flash import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "scaled_dot_product_attention"]


def _key_bias(mask: Tensor, batch: int, keys: int, dtype: torch.dtype) -> Tensor | None:
    """An SDPA mask for 4-D inputs as [B|1, S_kv], or None if it may differ between heads or queries."""
    if mask.ndim > 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        return None
    mask = compacted(mask)
    return as_key_bias(mask, keys, dtype) if mask.shape[0] in (1, batch) and mask.shape[3] == keys else None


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
    check_storages(query=query, key=key, value=value, attn_mask=attn_mask)
    fits = query.ndim == key.ndim == 4 and key.shape == value.shape and not query.is_nested
    fits = fits and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
    fits = fits and (enable_gqa or key.shape[1] == query.shape[1])
    fits = fits and not (is_causal and (attn_mask is not None or query.shape[2] > key.shape[2]))
    fits = fits and (attn_mask is None or broadcasts(attn_mask, (*query.shape[:3], key.shape[2])))
    fits = fits and not dropout_p and not needs_gradient(query, key, value, attn_mask)
    autocast = torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(query.device.type) if autocast else query.dtype
    bias = _key_bias(attn_mask, query.shape[0], key.shape[2], dtype) if fits and attn_mask is not None else None
    if not fits or (attn_mask is not None and bias is None):
        return torch_sdpa()(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    if autocast:
        query, key, value = (t.to(dtype) for t in (query, key, value))
    if is_causal:  # No query sees the later keys, and without them the two rules for the diagonal agree.
        key = key[:, :, : query.shape[2]]
        value = value[:, :, : query.shape[2]]
    q, k, v, out = (t.transpose(1, 2) for t in (query, key, value, torch.empty_like(query)))
    result = ops.attention(q, k, v, scale=scale, causal=is_causal, key_bias=bias, out=out, spare=True)
    # Callers view the result, and so count on its being laid out as the query is.
    if result is not out and result.stride() != out.stride():
        # vmap cannot write batched keys' result into an unbatched query's memory.
        out = result.new_empty_strided(out.shape, out.stride()) if is_transformed(result) else out
        result = out.copy_(result)
    return result.transpose(1, 2)
