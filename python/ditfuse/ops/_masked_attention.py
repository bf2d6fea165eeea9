"""Attention with any mask. One of keys alone becomes a key bias, and any other a block mask with blocks of one."""

import math

import torch
from torch import Tensor

from ..errors import InputError
from ._arguments import FLOAT_DTYPES, check_tensor, needs_gradient, shape_error
from ._attention import ATTENTION, AttentionOp
from ._backends import default_backend
from ._dispatch import Results
from ._layout import check_storages
from ._masks import AttentionCall
from ._private import is_transformed
from ._torch_attention import TORCH_BACKENDS


def broadcasts(mask: Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    return mask.ndim <= len(shape) and all(size == 1 or size == full for size, full in pairs)


def compacted(mask: Tensor) -> Tensor:
    """With four axes, and only one of the heads or queries that it was expanded over. No value is read."""
    mask = mask[(None,) * (4 - mask.ndim)]
    if needs_gradient(mask) or is_transformed(mask):  # Equal values have derivatives of their own.
        return mask
    for axis in (1, 2):
        if mask.stride(axis) == 0 and mask.shape[axis] > 1:
            mask = mask.narrow(axis, 0, 1)
    return mask


def as_key_bias(mask: Tensor, keys: int, dtype: torch.dtype) -> Tensor | None:
    """A compacted mask as [B|1, S_kv], or None if it may differ between heads or queries."""
    if mask.shape[1] != 1 or mask.shape[2] != 1:
        return None
    mask = mask[:, 0, 0].expand(-1, keys)
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)  # Libraries take q's dtype as it is.


def with_mask(call: AttentionCall, mask: Tensor) -> tuple[AttentionOp, AttentionCall]:
    """The op that applies the mask as well as the call's own, and its call."""
    check_storages(mask=mask, key_bias=call.key_bias)
    call, _ = ATTENTION.checked(call)
    batch, queries, heads, _ = call.q.shape
    keys = call.k.shape[1]
    check_tensor("mask", mask, call.q.device, (torch.bool, *FLOAT_DTYPES))
    if not broadcasts(mask, (batch, heads, queries, keys)):
        raise shape_error("mask", mask, f"broadcastable to [B, H, S, S_kv], which is {[batch, heads, queries, keys]}")
    mask = compacted(mask)
    if (bias := as_key_bias(mask, keys, call.q.dtype)) is None:
        if call.block_mask is not None:
            raise InputError("a mask that differs between heads or queries cannot go with block_mask; join the two")
        return MASKED_ATTENTION, call._replace(block_mask=mask, block_size=1)
    if call.key_bias is not None:
        # The sum of two 16-bit biases would be rounded.
        wide = bias if mask.dtype == torch.bool else bias.to(torch.promote_types(bias.dtype, torch.float32))
        bias = wide + call.key_bias
    return ATTENTION, call._replace(key_bias=bias)


class MaskedAttentionOp(AttentionOp):
    """Its `block_mask` has been checked. It may be additive, and of size 1 along any axis."""

    name = "masked_attention"

    def checked(self, call: AttentionCall) -> tuple[AttentionCall, Results]:
        unmasked, results = super().checked(call._replace(block_mask=None))
        return unmasked._replace(block_mask=call.block_mask), results

    def fixed_order(self, call: AttentionCall) -> list[str]:
        return list(self.backends)

    def scoped_backend(self) -> str:
        return default_backend("attention")

    def refusal(self, name: str, call: AttentionCall) -> str | None:
        if name not in self.backends:
            return "only sdpa and torch take a mask that differs between heads or queries"
        return super().refusal(name, call)


MASKED_ATTENTION = MaskedAttentionOp(sdpa=TORCH_BACKENDS["sdpa"])
