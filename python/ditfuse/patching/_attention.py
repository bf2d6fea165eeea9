"""Wan's QK-norm and RoPE, in terms of the other codebase's layers and tables."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ._hooks import is_hooked, may_overwrite

FUSES = "QK-norm + RoPE, attention"
Rotation = tuple[Tensor, Tensor]


def from_complex(turns: Tensor, device: torch.device) -> Rotation:
    cos, sin = torch.view_as_real(turns.resolve_conj()).unbind(-1)
    return _dense(cos, device), _dense(sin, device)


def _dense(table: Tensor, device: torch.device) -> Tensor:
    return table.to(device, torch.float32).contiguous()


def is_table(table: Any, *shapes: tuple[int, ...], complex: bool = False) -> bool:
    return isinstance(table, Tensor) and table.is_complex() == complex and any(table.shape == s for s in shapes)


def _is_plain_rms(norm: Any) -> bool:
    if norm is None or isinstance(norm, nn.LayerNorm) or is_hooked(norm) or getattr(norm, "bias", None) is not None:
        return False
    return type(getattr(norm, "weight", None)) is nn.Parameter and isinstance(getattr(norm, "eps", None), float)


def normed(norm: Any, projection: nn.Module, x: Tensor) -> Tensor:
    """The norm of a projection [B, S, H * D] that has just been made, across its heads. Ours to overwrite."""
    if not _is_plain_rms(norm):
        return norm(x).to(x.dtype, copy=True)
    out = x if may_overwrite(projection) else None
    return ops.norm_modulate(x, weight=norm.weight, eps=norm.eps, rms=True, out=out)


def _norm_rope(
    q: Tensor, k: Tensor, norms: tuple[Any, Any], rotation: Rotation, out: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    """For [B, S, H, D]. A norm that has a hook, or that the kernel does not cover, is called."""
    q_norm, k_norm = norms
    if _is_plain_rms(q_norm) and _is_plain_rms(k_norm) and q_norm.eps == k_norm.eps:
        return ops.qk_norm_rope(q, k, q_norm.weight, k_norm.weight, *rotation, eps=q_norm.eps, out=out)
    if q_norm is not None or k_norm is not None:
        out = None  # A hook may keep its norm's input.
    if q_norm is not None:
        q = q_norm(q.flatten(2)).reshape(q.shape).to(q.dtype)
    if k_norm is not None:
        k = k_norm(k.flatten(2)).reshape(k.shape).to(k.dtype)
    return ops.qk_norm_rope(q, k, None, None, *rotation, out=out)


def projected(attn: Any, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as [B, S, H, D], ready to attend. q is ours to overwrite."""
    q, k, v = (layer(x).unflatten(-1, (-1, attn.head_dim)) for layer in (attn.q, attn.k, attn.v))
    out = (q, k) if may_overwrite(attn.q, attn.k) else None
    return *_norm_rope(q, k, (attn.norm_q, attn.norm_k), rotation, out), v
