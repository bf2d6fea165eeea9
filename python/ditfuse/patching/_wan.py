"""diffusers' Wan: text and image to video, TI2V's per-token timesteps, VACE and Animate."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _attention, _feed_forward, _stream
from ._attention import attend, from_pairs, is_pair, normed, project_out, single_stream
from ._recipe import BATCH, TEXT_TOKENS, TOKENS, Draw, Recipe
from ._stream import Stream

# Image-to-video models put the image's tokens before this many of text.
TEXT_LENGTH = 512
Step = Callable[[Tensor], Tensor]


def block_body(
    stream: Stream, table: Tensor, time: Tensor, norms: tuple[Any, Any, Any], own: Step, cross: Step, ffn: Step
) -> Tensor:
    """Every codebase's Wan block. `time` is [B, 6, C], or [B, S, 6, C] for a timestep a token."""

    def row(i: int) -> Tensor:  # One at a time, since each may be as large as the stream.
        return table[:, i] + time[..., i, :]

    x = stream.modulate(norms[0], row(1), row(0))
    x = own(x)
    x = stream.add_modulate(x, row(2), norms[1])
    x = cross(x)
    x = stream.add_modulate(x, None, norms[2], row(4), row(3))
    x = ffn(x)
    return stream.add(x, row(5))


def fits_time(time: Any, x: Tensor, axes: tuple[int, ...] = (3, 4)) -> bool:
    if not isinstance(time, Tensor) or time.ndim not in axes or time.shape[-2:] != (6, x.shape[2]):
        return False
    return time.shape[0] in (1, x.shape[0]) and (time.ndim == 3 or time.shape[1] in (1, x.shape[1]))


def _body(block: Any, x: Tensor, text: Tensor, temb: Tensor, rotary_emb: Any) -> Tensor:
    return block_body(
        Stream(x, promotes=False),
        block.scale_shift_table.to(temb.device, torch.float32),
        temb,
        (block.norm1, block.norm2, block.norm3),
        lambda y: block.attn1(y, None, None, rotary_emb),
        lambda y: block.attn2(y, text, None, None),
        block.ffn,
    )


def _block(block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any) -> Any:
    if not fits_time(temb, hidden_states):
        return None
    return _body(block, hidden_states, encoder_hidden_states, temb, rotary_emb)


def _vace_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
) -> Any:
    x = control_hidden_states
    if not fits_time(temb, x, (3,)):
        return None
    x = x if block.proj_in is None else block.proj_in(x) + hidden_states
    x = _body(block, x, encoder_hidden_states, temb, rotary_emb)
    return None if block.proj_out is None else block.proj_out(x), x


def _animate_2_block(
    block: Any,
    hidden_states: Tensor,
    temb: Tensor,
    encoder_hidden_states: Tensor,
    kv_cache: Any,
    kv_cache_mode: str,
    rotary_emb: Any,
    grid_sizes: Any,
    encoder_hidden_states_image: Any = None,
    reference_rotary_emb: Any = None,
    reference_grid_sizes: Any = None,
    attention_mask: Any = None,
    origin_latent_frames: Any = None,
    origin_latent_hw: Any = None,
) -> Any:
    if not fits_time(temb, hidden_states, (3,)):
        return None
    own = {
        "rotary_emb": rotary_emb,
        "grid_sizes": grid_sizes,
        "kv_cache": kv_cache,
        "kv_cache_mode": kv_cache_mode,
        "rope_stride": block.refer_stride if kv_cache_mode == "extract" else 1,
        "reference_rotary_emb": reference_rotary_emb,
        "reference_grid_sizes": reference_grid_sizes,
        "reference_rope_stride": block.refer_stride,
        "attention_mask": attention_mask,
        "origin_latent_frames": origin_latent_frames,
        "origin_latent_hw": origin_latent_hw,
    }
    cross = {"encoder_hidden_states": encoder_hidden_states, "encoder_hidden_states_image": encoder_hidden_states_image}
    norms = block.norm1, block.norm3, block.norm2
    steps = (lambda y: block.self_attn(y, **own)), (lambda y: block.cross_attn(y, **cross)), block.ffn
    return block_body(Stream(hidden_states, promotes=False), block.modulation, temb, norms, *steps)


def _self_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Any = None,
    **kwargs: Any,
) -> Tensor | None:
    x = hidden_states
    head = attn.inner_dim // attn.heads
    if kwargs or encoder_hidden_states is not None or not is_pair(rotary_emb, (1, x.shape[1], 1, head)):
        return None
    rotation = from_pairs(rotary_emb[0][:, :, 0], rotary_emb[1][:, :, 0], x.device)
    layers = (attn.to_qkv,) if attn.fused_projections else (attn.to_q, attn.to_k, attn.to_v)
    x = attend(attn, *single_stream(attn, layers, x, head, rotation, across_heads=True), attention_mask)
    return project_out(attn, x)


def _keys_values(attn: Any, x: Tensor, norm: Any, key: str, value: str, both: str) -> tuple[Tensor, Tensor]:
    layer = getattr(attn, both if attn.fused_projections else key)
    k, v = layer(x).chunk(2, -1) if attn.fused_projections else (layer(x), getattr(attn, value)(x))
    return normed(norm, layer, k).unflatten(-1, (attn.heads, -1)), v.unflatten(-1, (attn.heads, -1))


def _cross_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Any = None,
    **kwargs: Any,
) -> Tensor | None:
    text = encoder_hidden_states
    has_image = attn.add_k_proj is not None
    if kwargs or text is None or rotary_emb is not None or (has_image and text.shape[1] <= TEXT_LENGTH):
        return None
    image, text = (text[:, :-TEXT_LENGTH], text[:, -TEXT_LENGTH:]) if has_image else (None, text)
    q = normed(attn.norm_q, attn.to_q, attn.to_q(hidden_states)).unflatten(-1, (attn.heads, -1))
    k, v = _keys_values(attn, text, attn.norm_k, "to_k", "to_v", "to_kv")
    x = attend(attn, q, k, v, attention_mask, keep_q=has_image)
    if image is not None:
        k, v = _keys_values(attn, image, attn.norm_added_k, "add_k_proj", "add_v_proj", "to_added_kv")
        x = x + attend(attn, q, k, v, None)
    return project_out(attn, x)


def _self_samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
    rotary_emb = draw.cos_sin(1, TOKENS, 1, attn.inner_dim // attn.heads)
    sample = {"hidden_states": draw(BATCH, TOKENS, attn.to_q.in_features), "rotary_emb": rotary_emb}
    return [sample, {**sample, "attention_mask": draw.mask(TOKENS)[:, None, None]}]


def _cross_samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
    width = attn.to_q.in_features
    has_image = attn.add_k_proj is not None
    text = draw(1, TEXT_TOKENS + TEXT_LENGTH * has_image, width)
    sample = {"hidden_states": draw(1, TOKENS, width), "encoder_hidden_states": text}
    return [sample, {**sample, "attention_mask": draw.mask(TEXT_LENGTH if has_image else TEXT_TOKENS)[:1, None, None]}]


def _block_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    width = block.scale_shift_table.shape[-1]
    sample = {"hidden_states": draw(BATCH, TOKENS, width), "encoder_hidden_states": draw(1), "rotary_emb": draw(1)}
    return [{**sample, "temb": draw(BATCH, 6, width)}, {**sample, "temb": draw(BATCH, TOKENS, 6, width)}]


def _vace_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    sample = _block_samples(block, draw)[0]
    return [{**sample, "control_hidden_states": draw(*sample["hidden_states"].shape)}]


def _animate_2_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    width = block.modulation.shape[-1]
    sample = {name: draw(1) for name in list(inspect.signature(_animate_2_block).parameters)[1:]}
    sample |= {"hidden_states": draw(BATCH, TOKENS, width), "temb": draw(BATCH, 6, width)}
    return [{**sample, "kv_cache_mode": mode} for mode in ("extract", "cached")]


_NORMS = ("norm_q", "norm_k", "norm_added_k")
_PROCESSOR = "WanAttnProcessor"
_PARTS = {
    "attn1": (Recipe(_attention.FUSES, _self_attention, _self_samples, reads=_NORMS, processor=_PROCESSOR),),
    "attn2": (Recipe("QK-norm, attention", _cross_attention, _cross_samples, reads=_NORMS, processor=_PROCESSOR),),
    "ffn": _feed_forward.DIFFUSERS,
}
BLOCKS = {
    "WanTransformerBlock": Recipe(_stream.FUSES, _block, _block_samples, ("norm1", "norm3"), ("norm2",), _PARTS),
    "WanVACETransformerBlock": Recipe(
        _stream.FUSES, _vace_block, _vace_samples, ("norm1", "norm3"), ("norm2",), _PARTS
    ),
    # Its attention packs a KV cache for FlexAttention, and stays as it is.
    "WanAnimate2TransformerBlock": Recipe(
        _stream.FUSES,
        _animate_2_block,
        _animate_2_samples,
        inlines=("norm1", "norm2"),
        reads=("norm3",),
        parts={"self_attn": (), "cross_attn": (), "ffn": _feed_forward.SEQUENTIAL},
    ),
}
