"""`attention_precision` inside the user's own torch.compile, where a block is not ours to trace."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..nn.functional import _key_bias
from ..rewriting.nodes import DTYPES

_SDPA = torch._C._nn.scaled_dot_product_attention


class AttendingIn(torch.overrides.TorchFunctionMode):
    """Takes over torch's self-attention, unless its mask differs between queries."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self.precision = precision

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = self._attention(*args, **kwargs or {}) if function is _SDPA else None
        return function(*args, **kwargs or {}) if result is None else result

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if query.ndim != 4 or query.dtype not in DTYPES or dropout_p or key.shape != value.shape:
            return None
        if key.ndim != 4 or (key.shape[0], *key.shape[2:]) != (query.shape[0], *query.shape[2:]):
            return None
        device = query.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
        bias = None if attn_mask is None else _key_bias(attn_mask, key.shape[0], key.shape[2], dtype)
        if attn_mask is not None and bias is None:
            return None
        q, k, v = (t.to(dtype).transpose(1, 2) for t in (query, key, value))
        result = ops.attention(q, k, v, scale=scale, causal=is_causal, key_bias=bias, precision=self.precision)
        return torch.empty_like(query, dtype=dtype).copy_(result.transpose(1, 2))  # As torch lays it out.
