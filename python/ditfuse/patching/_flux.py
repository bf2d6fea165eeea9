"""diffusers' FLUX.1: double-stream and single-stream blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from . import _attention, _feed_forward, _stream
from ._attention import NO_ROTATION, Rotation, attend, from_pairs, is_pair, single_stream, split_out, two_streams
from ._hooks import may_overwrite
from ._recipe import BATCH, TEXT_TOKENS, TOKENS, Draw, Recipe
from ._stream import Branch, Stream, clipped, double_body, modulate

NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")


def rotation_of(attn: Any, image_rotary_emb: Any, tokens: int, device: torch.device) -> Rotation | None:
    """None if the tables are not as we know them."""
    if image_rotary_emb is None:
        return NO_ROTATION
    if not is_pair(image_rotary_emb, (tokens, attn.head_dim)):
        return None
    return from_pairs(image_rotary_emb[0], image_rotary_emb[1], device)


def attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Any = None,
    **kwargs: Any,
) -> Any:
    x = hidden_states
    text = encoder_hidden_states
    fused = attn.fused_projections
    split = 0 if text is None else text.shape[1]
    rotation: Any = rotation_of(attn, image_rotary_emb, split + x.shape[1], x.device)
    if kwargs or rotation is None or (text is None) != (attn.added_kv_proj_dim is None):
        return None
    layers = (attn.to_qkv,) if fused else (attn.to_q, attn.to_k, attn.to_v)
    if text is None:
        return attend(attn, *single_stream(attn, layers, x, attn.head_dim, rotation), attention_mask)
    text_layers = (attn.to_added_qkv,) if fused else (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)
    rotations = NO_ROTATION, NO_ROTATION
    if image_rotary_emb is not None:
        cos, sin = rotation
        rotations = (cos[:split], sin[:split]), (cos[split:], sin[split:])
    x = attend(attn, *two_streams(attn, (text_layers, layers), text, x, attn.head_dim, rotations), attention_mask)
    return split_out(attn, x, split)


def attention_samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
    sample = {"hidden_states": draw(BATCH, TOKENS, attn.query_dim)}
    tokens = TOKENS
    if getattr(attn, "added_kv_proj_dim", None) is not None:
        sample["encoder_hidden_states"] = draw(BATCH, TEXT_TOKENS, attn.added_kv_proj_dim)
        tokens = TOKENS + TEXT_TOKENS
    turned = {**sample, "image_rotary_emb": draw.cos_sin(tokens, attn.head_dim)}
    return [sample, turned, {**turned, "attention_mask": draw.mask(tokens)[:, None, None]}]


def fits_streams(image: Tensor, text: Any, *tables: Tensor) -> bool:
    if not isinstance(text, Tensor) or text.shape[::2] != image.shape[::2] or text.dtype != image.dtype:
        return False
    return all(table.shape[0] in (1, image.shape[0]) for table in tables)


def _tables(ada_norm: Any, temb: Tensor, count: int) -> tuple[Tensor, ...]:
    return ada_norm.linear(ada_norm.silu(temb)).chunk(count, 1)


def _double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Any:
    if temb.ndim != 2 or not fits_streams(hidden_states, encoder_hidden_states, temb):
        return None
    image = Branch(Stream(hidden_states), _tables(block.norm1, temb, 6), block.norm1.norm, block.norm2, block.ff)
    text = Branch(
        Stream(encoder_hidden_states),
        _tables(block.norm1_context, temb, 6),
        block.norm1_context.norm,
        block.norm2_context,
        block.ff_context,
    )
    text_out, image_out = double_body(
        block.attn, image, text, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {}
    )
    return clipped(text_out), image_out


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Any:
    image = hidden_states
    text = encoder_hidden_states
    if temb.ndim != 2 or not fits_streams(image, text, temb):
        return None
    shift, scale, gate = _tables(block.norm, temb, 3)
    # The two streams are never joined by a copy: each op writes its part of the joint sequence.
    batch, split, width = text.shape
    tokens = text.shape[1] + image.shape[1]
    x = image.new_empty(batch, tokens, width)
    modulate(block.norm.norm, text, scale, shift, out=x[:, :split])
    modulate(block.norm.norm, image, scale, shift, out=x[:, split:])
    y = block.attn(hidden_states=x, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {})
    x = block.proj_mlp(x)
    if may_overwrite() and x.dtype == y.dtype:
        both = x.new_empty(batch, tokens, y.shape[2] + x.shape[2])
        both[..., : y.shape[2]] = y
        torch.ops.aten.gelu.out(x, approximate=block.act_mlp.approximate, out=both[..., y.shape[2] :])
    else:
        both = torch.cat((y, nn.functional.gelu(x, approximate=block.act_mlp.approximate)), 2)
    del x, y
    y = block.proj_out(both)
    del both
    dtype = torch.promote_types(image.dtype, y.dtype)
    x = torch.empty_like(y, dtype=dtype)
    ops.gated_residual(text.to(dtype), y[:, :split], gate, out=x[:, :split])
    ops.gated_residual(image.to(dtype), y[:, split:], gate, out=x[:, split:])
    x = clipped(x)
    return x[:, :split], x[:, split:]


def stream_samples(draw: Draw, width: int) -> dict[str, Any]:
    streams = {"hidden_states": draw(BATCH, TOKENS, width), "encoder_hidden_states": draw(BATCH, TEXT_TOKENS, width)}
    return {**streams, "image_rotary_emb": draw(1), "joint_attention_kwargs": {"attention_mask": draw(1)}}


def _block_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    width = next(block.children()).linear.in_features
    return [{**stream_samples(draw, width), "temb": draw(BATCH, width)}]


def _attention_recipe(joint: bool) -> tuple[Recipe]:
    return (
        Recipe(_attention.FUSES, attention, attention_samples, reads=NORMS, joint=joint, processor="FluxAttnProcessor"),
    )


BLOCKS = {
    "FluxTransformerBlock": Recipe(
        _stream.FUSES,
        _double_block,
        _block_samples,
        inlines=("norm1", "norm1.norm", "norm2", "norm1_context", "norm1_context.norm", "norm2_context"),
        parts={"attn": _attention_recipe(True), "ff": _feed_forward.DIFFUSERS, "ff_context": _feed_forward.DIFFUSERS},
    ),
    "FluxSingleTransformerBlock": Recipe(
        _stream.FUSES,
        _single_block,
        _block_samples,
        inlines=("norm", "norm.norm", "act_mlp"),
        parts={"attn": _attention_recipe(False)},
    ),
}
