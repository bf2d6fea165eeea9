"""diffusers' Z-Image: one stream, with RMSNorm both before and after each branch."""

from typing import Any

import torch
from torch import Tensor

from . import _attention, _feed_forward, _stream
from ._attention import attend, from_complex, is_table, project_out, single_stream
from ._recipe import BATCH, TOKENS, Draw, Recipe
from ._stream import Stream, modulate


def _block(
    block: Any,
    x: Tensor,
    attn_mask: Tensor | None,
    freqs_cis: Tensor,
    adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: Tensor | None = None,
    adaln_clean: Tensor | None = None,
) -> Tensor | None:
    # Their RMSNorm returns its weight's dtype.
    if block.attention_norm1.weight.dtype != x.dtype:
        return None
    scale = gate = ffn_scale = ffn_gate = index = None
    if block.modulation:
        times = (adaln_input,) if noise_mask is None else (adaln_noisy, adaln_clean)
        if not all(time is not None and time.ndim == 2 and time.shape[0] in (1, x.shape[0]) for time in times):
            return None
        index = None if noise_mask is None else (noise_mask != 1).to(torch.int32)
        scale, gate, ffn_scale, ffn_gate = torch.stack([block.adaLN_modulation(time) for time in times], 1).chunk(4, 2)
        gate = gate.tanh()
        ffn_gate = ffn_gate.tanh()
    stream = Stream(x, index)
    x = stream.modulate(block.attention_norm1, scale)
    x = block.attention(x, attention_mask=attn_mask, freqs_cis=freqs_cis)
    x = modulate(block.attention_norm2, x)
    x = stream.add_modulate(x, gate, block.ffn_norm1, ffn_scale)
    x = block.feed_forward(x)
    x = modulate(block.ffn_norm2, x)
    return stream.add(x, ffn_gate)


def _block_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    sample = {"x": draw(BATCH, TOKENS, block.dim), "attn_mask": draw(1), "freqs_cis": draw(1)}
    if not block.modulation:
        return [sample]
    noisy, clean = draw(2, BATCH, block.adaLN_modulation[0].in_features)
    per_token = {"noise_mask": draw.mask(TOKENS).long(), "adaln_noisy": noisy, "adaln_clean": clean}
    return [{**sample, "adaln_input": noisy}, {**sample, **per_token}]


def _self_attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    x = hidden_states
    mask = attention_mask
    head = attn.inner_dim // attn.heads
    turns = kwargs.pop("freqs_cis", None)
    batch, tokens, _ = x.shape
    if kwargs or not is_table(turns, (batch, tokens, head // 2), (1, tokens, head // 2), complex=True):
        return None
    mask = mask[:, None, None] if mask is not None and mask.ndim == 2 else mask
    layers = (attn.to_q, attn.to_k, attn.to_v)
    rotation = from_complex(turns, x.device)
    return project_out(attn, attend(attn, *single_stream(attn, layers, x, head, rotation), mask))


def _attention_samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
    turns = draw.turns(BATCH, TOKENS, attn.inner_dim // attn.heads // 2)
    sample = {"hidden_states": draw(BATCH, TOKENS, attn.query_dim), "freqs_cis": turns}
    return [sample, {**sample, "attention_mask": draw.mask(TOKENS)}]


_ATTENTION = Recipe(
    _attention.FUSES,
    _self_attention,
    _attention_samples,
    reads=("norm_q", "norm_k"),
    processor="ZSingleStreamAttnProcessor",
)
BLOCKS = {
    "ZImageTransformerBlock": Recipe(
        _stream.FUSES,
        _block,
        _block_samples,
        inlines=("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"),
        parts={"attention": (_ATTENTION,), "feed_forward": _feed_forward.Z_IMAGE},
    )
}
