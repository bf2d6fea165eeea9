"""diffusers' FLUX.2: double-stream blocks, and single-stream blocks whose attention holds the feed-forward layer."""

from typing import Any

import torch
from torch import Tensor

from . import _attention, _feed_forward, _flux, _stream
from ._attention import attend, norm_rope
from ._feed_forward import swiglu_, takes_strided_rows
from ._hooks import may_overwrite
from ._recipe import BATCH, TEXT_TOKENS, TOKENS, Draw, Recipe
from ._stream import Branch, Stream, clipped, double_body


def _fits_tables(table: Any, x: Tensor, tokens: int, count: int) -> bool:
    """One row a sample, or with reference images in the KV cache one a token."""
    if not isinstance(table, Tensor) or table.shape[0] not in (1, x.shape[0]):
        return False
    return table.shape[-1] == count * x.shape[2] and table.shape[1:-1] in ((), (1,), (tokens,))


def _double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> Any:
    x = hidden_states
    y = encoder_hidden_states
    if not _fits_tables(temb_mod_img, x, x.shape[1], 6) or not _fits_tables(temb_mod_txt, y, y.shape[1], 6):
        return None
    image = Branch(Stream(x), temb_mod_img.chunk(6, -1), block.norm1, block.norm2, block.ff)
    text = Branch(Stream(y), temb_mod_txt.chunk(6, -1), block.norm1_context, block.norm2_context, block.ff_context)
    y, x = double_body(block.attn, image, text, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {})
    return clipped(y), x


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Any:
    x = hidden_states
    if encoder_hidden_states is not None:
        x = torch.cat((encoder_hidden_states, x), 1)
        text_seq_len = encoder_hidden_states.shape[1]
    if not _fits_tables(temb_mod, x, x.shape[1], 3):
        return None
    stream = Stream(x)
    shift, scale, gate = temb_mod.chunk(3, -1)
    x = stream.modulate(block.norm, scale, shift)
    x = block.attn(hidden_states=x, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {})
    x = clipped(stream.add(x, gate))
    return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x


def _parallel_attention(
    attn: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, image_rotary_emb: Any = None, **kwargs: Any
) -> Tensor | None:
    rotation = _flux.rotation_of(attn, image_rotary_emb, hidden_states.shape[1], hidden_states.device)
    if kwargs or rotation is None:
        return None
    x = attn.to_qkv_mlp_proj(hidden_states)
    in_place = may_overwrite(attn.to_qkv_mlp_proj)
    # In proportion, since tensor parallelism leaves each rank a share of every part.
    width = x.shape[2] * attn.inner_dim // (3 * attn.inner_dim + 2 * attn.mlp_hidden_dim)
    q, k, v = x[..., : 3 * width].unflatten(-1, (3, -1, attn.head_dim)).unbind(2)
    q, k = norm_rope(q, k, (attn.norm_q, attn.norm_k), rotation, (q, k) if in_place else None)
    attended = attend(attn, q, k, v, attention_mask)
    if not in_place or not takes_strided_rows(attn.to_out):
        return attn.to_out(torch.cat((attended, attn.mlp_act_fn(x[..., 3 * width :])), -1))
    # With attention's result in v's place, the last layer's input already lies side by side.
    x[..., 2 * width : 3 * width] = attended
    hidden = swiglu_(*x[..., 3 * width :].chunk(2, -1))
    return attn.to_out(x[..., 2 * width : 3 * width + hidden.shape[2]])


def _double_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    width = block.norm1.normalized_shape[0]
    sample = {**_flux.stream_samples(draw, width), "temb_mod_txt": draw(BATCH, 6 * width)}
    return [{**sample, "temb_mod_img": draw(*rows, 6 * width)} for rows in ((BATCH,), (BATCH, TOKENS))]


def _single_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    width = block.norm.normalized_shape[0]
    sample = _flux.stream_samples(draw, width)
    return [
        {**sample, "temb_mod": draw(BATCH, 3 * width), "encoder_hidden_states": None},
        {**sample, "temb_mod": draw(BATCH, TOKENS + TEXT_TOKENS, 3 * width), "split_hidden_states": True},
    ]


_JOINT = Recipe(
    _attention.FUSES,
    _flux.attention,
    _flux.attention_samples,
    reads=_flux.NORMS,
    joint=True,
    processor="Flux2AttnProcessor",
)
_PARALLEL = Recipe(
    f"{_attention.FUSES}, activation in place",
    _parallel_attention,
    _flux.attention_samples,
    inlines=("mlp_act_fn", "mlp_act_fn.gate_fn"),
    reads=_flux.NORMS,
    processor="Flux2ParallelSelfAttnProcessor",
)
BLOCKS = {
    "Flux2TransformerBlock": Recipe(
        _stream.FUSES,
        _double_block,
        _double_samples,
        inlines=("norm1", "norm2", "norm1_context", "norm2_context"),
        parts={"attn": (_JOINT,), "ff": _feed_forward.FLUX2, "ff_context": _feed_forward.FLUX2},
    ),
    "Flux2SingleTransformerBlock": Recipe(
        _stream.FUSES, _single_block, _single_samples, inlines=("norm",), parts={"attn": (_PARALLEL,)}
    ),
}
