"""diffusers' Qwen-Image, with the editing models' second timestep for reference images."""

from typing import Any

import torch
from torch import Tensor, nn

from . import _attention, _feed_forward, _flux, _stream
from ._attention import attend, from_complex, is_table, split_out, two_streams
from ._recipe import BATCH, TEXT_TOKENS, TOKENS, Draw, Recipe
from ._stream import Branch, Stream, clipped, double_body


def _block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> Any:
    x = hidden_states
    y = encoder_hidden_states
    index = modulate_index
    batch, tokens, _ = x.shape
    timesteps = 2 if block.zero_cond_t else 1
    if temb.ndim != 2 or temb.shape[0] not in (timesteps, timesteps * batch) or (index is None) != (timesteps == 1):
        return None
    if index is not None and not is_table(index, (batch, tokens), (1, tokens)):
        return None
    tables = block.img_mod(temb)
    if index is not None:
        tables = tables.unflatten(0, (2, -1)).transpose(0, 1)
        temb = temb.chunk(2)[0]
        index = (index != 0).to(torch.int32)
    image = Branch(Stream(x, index), tables.chunk(6, -1), block.img_norm1, block.img_norm2, block.img_mlp)
    text = Branch(Stream(y), block.txt_mod(temb).chunk(6, -1), block.txt_norm1, block.txt_norm2, block.txt_mlp)
    passed_on = {"encoder_hidden_states_mask": encoder_hidden_states_mask, "image_rotary_emb": image_rotary_emb}
    y, x = double_body(block.attn, image, text, **passed_on, **joint_attention_kwargs or {})
    return clipped(y), clipped(x)


def _block_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    sample = {**_flux.stream_samples(draw, block.dim), "encoder_hidden_states_mask": draw(1)}
    if block.zero_cond_t:
        return [{**sample, "temb": draw(2 * BATCH, block.dim), "modulate_index": draw.mask(TOKENS).int()}]
    return [{**sample, "temb": draw(BATCH, block.dim)}]


def _attention_recipe(builds_mask: bool) -> Recipe:
    """Newer processors build the joint mask from the text's. Older ones are handed it, and ignore the text's."""

    def forward(
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        x = hidden_states
        text = encoder_hidden_states
        head = attn.inner_dim // attn.heads
        text_mask = kwargs.pop("encoder_hidden_states_mask", None)
        turns = kwargs.pop("image_rotary_emb", None)
        if kwargs or text is None or not isinstance(turns, (tuple, list)) or len(turns) != 2:
            return None
        if not all(is_table(t, (y.shape[1], head // 2), complex=True) for t, y in zip(turns, (x, text), strict=True)):
            return None
        if builds_mask and (attention_mask is not None or (text_mask is not None and text_mask.dtype != torch.bool)):
            return None
        if builds_mask and text_mask is not None:
            attention_mask = nn.functional.pad(text_mask, (0, x.shape[1]), value=True)[:, None, None]
        layers = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj), (attn.to_q, attn.to_k, attn.to_v)
        rotations = from_complex(turns[1], x.device), from_complex(turns[0], x.device)
        x = attend(attn, *two_streams(attn, layers, text, x, head, rotations), attention_mask)
        return split_out(attn, x, text.shape[1])

    def samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
        pairs = attn.inner_dim // attn.heads // 2
        width = attn.query_dim
        sample = {
            "hidden_states": draw(BATCH, TOKENS, width),
            "encoder_hidden_states": draw(BATCH, TEXT_TOKENS, width),
            "image_rotary_emb": (draw.turns(TOKENS, pairs), draw.turns(TEXT_TOKENS, pairs)),
        }
        joint = [] if builds_mask else [{**sample, "attention_mask": draw.mask(TOKENS + TEXT_TOKENS)[:, None, None]}]
        return [sample, {**sample, "encoder_hidden_states_mask": draw.mask(TEXT_TOKENS)}, *joint]

    processor = "QwenDoubleStreamAttnProcessor2_0"
    return Recipe(_attention.FUSES, forward, samples, reads=_flux.NORMS, joint=True, processor=processor)


BLOCKS = {
    "QwenImageTransformerBlock": Recipe(
        _stream.FUSES,
        _block,
        _block_samples,
        inlines=("img_norm1", "img_norm2", "txt_norm1", "txt_norm2"),
        parts={
            "attn": (_attention_recipe(builds_mask=True), _attention_recipe(builds_mask=False)),
            "img_mlp": _feed_forward.DIFFUSERS,
            "txt_mlp": _feed_forward.DIFFUSERS,
        },
    )
}
