"""QK-norm, RoPE and attention, in terms of the other codebase's layers and tables."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import DitfuseWarning
from ..nn.functional import _key_bias
from ._forward import precision_of
from ._hooks import is_hooked, may_overwrite

FUSES = "QK-norm + RoPE, attention"
Rotation = tuple[Tensor, Tensor] | tuple[None, None]
NO_ROTATION = (None, None)


def from_pairs(cos: Tensor, sin: Tensor, device: torch.device) -> Rotation:
    """From tables that hold each value twice."""
    return _dense(cos[..., 0::2], device), _dense(sin[..., 1::2], device)


def from_complex(turns: Tensor, device: torch.device) -> Rotation:
    cos, sin = torch.view_as_real(turns.resolve_conj()).unbind(-1)
    return _dense(cos, device), _dense(sin, device)


def _dense(table: Tensor, device: torch.device) -> Tensor:
    return table.to(device, torch.float32).contiguous()


def is_table(table: Any, *shapes: tuple[int, ...], complex: bool = False) -> bool:
    return isinstance(table, Tensor) and table.is_complex() == complex and any(table.shape == s for s in shapes)


def is_pair(tables: Any, *shapes: tuple[int, ...]) -> bool:
    return isinstance(tables, (tuple, list)) and len(tables) == 2 and all(is_table(t, *shapes) for t in tables)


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


def norm_rope(
    q: Tensor,
    k: Tensor,
    norms: tuple[Any, Any],
    rotation: Rotation,
    out: tuple[Tensor, Tensor] | None,
    across_heads: bool = False,
) -> tuple[Tensor, Tensor]:
    """For [B, S, H, D]. A norm that has a hook, or that the kernel does not cover, is called."""
    q_norm, k_norm = norms
    if _is_plain_rms(q_norm) and _is_plain_rms(k_norm) and q_norm.eps == k_norm.eps:
        return ops.qk_norm_rope(q, k, q_norm.weight, k_norm.weight, *rotation, eps=q_norm.eps, out=out)
    if out is not None and out[0] is q and (q_norm is not None or k_norm is not None):
        out = None  # A hook may keep its norm's input.
    if q_norm is not None:
        q = q_norm(q.flatten(2) if across_heads else q).reshape(q.shape).to(q.dtype)
    if k_norm is not None:
        k = k_norm(k.flatten(2) if across_heads else k).reshape(k.shape).to(k.dtype)
    return ops.qk_norm_rope(q, k, None, None, *rotation, out=out)


def project(layers: tuple[Any, ...], x: Tensor, head: int) -> list[Tensor]:
    """q, k and v as [B, S, H, D], from three layers or from one that makes them side by side."""
    parts = layers[0](x).chunk(3, -1) if len(layers) == 1 else [layer(x) for layer in layers]
    return [part.unflatten(-1, (-1, head)) for part in parts]


def single_stream(
    attn: Any, layers: tuple[Any, ...], x: Tensor, head: int, rotation: Rotation, across_heads: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, ready to attend. q is ours to overwrite."""
    q, k, v = project(layers, x, head)
    out = (q, k) if may_overwrite(*layers) else None
    return *norm_rope(q, k, (attn.norm_q, attn.norm_k), rotation, out, across_heads), v


def two_streams(
    attn: Any, layers: tuple[tuple, tuple], text: Tensor, image: Tensor, head: int, rotations: tuple[Rotation, Rotation]
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v of the text's tokens and then the image's. Each part is normed and rotated into its place."""
    split = text.shape[1]
    length = text.shape[1] + image.shape[1]
    norms = (attn.norm_added_q, attn.norm_added_k), (attn.norm_q, attn.norm_k)
    image_q, image_k, image_v = project(layers[1], image, head)
    text_q, text_k, text_v = project(layers[0], text, head)
    v = torch.cat((text_v, image_v), 1)
    del text_v, image_v
    q, k = (part.new_empty(part.shape[0], length, *part.shape[2:]) for part in (image_q, image_k))
    norm_rope(text_q, text_k, norms[0], rotations[0], (q[:, :split], k[:, :split]))
    norm_rope(image_q, image_k, norms[1], rotations[1], (q[:, split:], k[:, split:]))
    return q, k, v


def attend(attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, keep_q: bool = False) -> Tensor:
    """[B, S, H * D]. Through diffusers if the user has chosen a kernel there, or the mask differs between queries."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry, dispatch_attention_fn

    chosen = attn.processor._attention_backend
    native = (_AttentionBackendRegistry._active_backend if chosen is None else chosen) == "native"
    # SageAttention is often installed by replacing this function, and skip-layer guidance intercepts it with a mode.
    replaced = nn.functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention
    if native and not replaced and not torch.overrides.has_torch_function((q,)) and k.shape[0] == q.shape[0]:
        bias = None if mask is None or mask.ndim != 4 else _key_bias(mask, k.shape[0], k.shape[1], q.dtype)
        if mask is None or bias is not None:
            out = q if may_overwrite() and not keep_q else None
            return ops.attention(q, k, v, key_bias=bias, precision=precision_of(attn), out=out, spare=True).flatten(2)
    if precision_of(attn) and not torch.compiler.is_compiling():
        cause = "another attention kernel was chosen, or the mask differs between queries"
        warnings.warn(f"attention_precision has no effect here: {cause}.", DitfuseWarning, stacklevel=1)
    return dispatch_attention_fn(q, k, v, attn_mask=mask, backend=chosen).flatten(2).to(q.dtype)


def project_out(attn: Any, x: Tensor) -> Tensor:
    for layer in attn.to_out:
        x = layer(x)
    return x


def split_out(attn: Any, x: Tensor, split: int) -> tuple[Tensor, Tensor]:
    """The image's stream and the text's, from joint attention's result."""
    return project_out(attn, x[:, split:].contiguous()), attn.to_add_out(x[:, :split].contiguous())
