"""`attention_precision` inside the user's own torch.compile, where a block is not ours to trace.

Just before and after the block, these look at the graph that is being traced, and redirect its self-attention.
"""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..nn.functional import _key_bias
from ..rewriting._attention import is_self_attention
from ..rewriting.nodes import example

_SEEN = "ditfuse_seen"


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str,
    dtype: torch.dtype,
) -> Tensor:
    bias = None if attn_mask is None else _key_bias(attn_mask, len(key), key.shape[2], dtype)
    q, k, v = (t.to(dtype).transpose(1, 2) for t in (query, key, value))
    result = ops.attention(q, k, v, scale=scale, causal=is_causal, key_bias=bias, precision=precision).transpose(1, 2)
    # Later views count on its being laid out as the query is.
    return result if result.stride() == query.stride() else torch.empty_like(query, dtype=dtype).copy_(result)


def before_block(context: Any) -> None:
    for node in context.graph().nodes:
        node.meta[_SEEN] = True


def after_block(context: Any) -> None:
    precision = context.get_local("precision").as_python_constant()
    for node in context.graph().nodes:
        if _SEEN not in node.meta and is_self_attention(node):
            node.target = _attend
            node.kwargs = {**node.kwargs, "precision": precision, "dtype": example(node).dtype}
