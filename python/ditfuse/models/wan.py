"""The Wan video transformer, for inference: it overwrites its own activations wherever it can."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from .. import ops
from .embeddings import grid_rotation, timestep_features

Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class WanConfig:
    """Named as in the checkpoint's config.json, with the defaults that apply to a key it leaves out."""

    num_attention_heads: int = 40
    attention_head_dim: int = 128
    ffn_dim: int = 13824
    num_layers: int = 40
    in_channels: int = 16
    out_channels: int | None = 16
    text_dim: int = 4096
    freq_dim: int = 256
    patch_size: tuple[int, int, int] = (1, 2, 2)
    cross_attn_norm: bool = True
    eps: float = 1e-6

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


@dataclass
class WanText:
    """One prompt's encoding, and what the model derives from it on the first step."""

    states: Tensor  # [B, L, text_dim]
    key_bias: Tensor | None = None  # [B, L]
    embedded: Tensor | None = None
    keys_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(torch.ops.aten.gelu_(self.up(x), approximate="tanh"))


class SelfAttention(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.heads, self.eps, width = config.num_attention_heads, config.eps, config.width
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_weight, self.k_weight = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, *rotation, eps=self.eps, out=(q, k))
        return self.out(ops.attention(q, k, v, out=x.view(q.shape)).flatten(2))


class CrossAttention(nn.Module):
    def __init__(self, config: WanConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.eps, width = layer, config.num_attention_heads, config.eps, config.width
        self.q, self.kv, self.out = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.q_weight, self.k_weight = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, text: WanText) -> Tensor:
        if self.layer not in text.keys_values:
            k, v = self.kv(text.embedded).chunk(2, -1)
            ops.norm_modulate(k, weight=self.k_weight, eps=self.eps, rms=True, out=k)
            text.keys_values[self.layer] = k.unflatten(-1, (self.heads, -1)), v.unflatten(-1, (self.heads, -1))
        q = self.q(x)
        q = ops.norm_modulate(q, weight=self.q_weight, eps=self.eps, rms=True, out=q).unflatten(-1, (self.heads, -1))
        return self.out(ops.attention(q, *text.keys_values[self.layer], key_bias=text.key_bias, out=q).flatten(2))


class WanBlock(nn.Module):
    def __init__(self, config: WanConfig, layer: int) -> None:
        super().__init__()
        self.eps = config.eps
        self.modulation = nn.Parameter(torch.zeros(1, 6, config.width))
        self.self_attention = SelfAttention(config)
        self.cross_norm = nn.LayerNorm(config.width) if config.cross_attn_norm else None
        self.cross_attention = CrossAttention(config, layer)
        self.ffn = Mlp(config.width, config.ffn_dim, config.width)

    def forward(self, x: Tensor, time: Tensor, text: WanText, rotation: Rotation) -> Tensor:
        """x is [B, S, C] and is overwritten. time is [B, G, 6, C], for G equal runs of tokens."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.modulation + time).unbind(2)
        y = self.self_attention(ops.norm_modulate(x, scale, shift, eps=self.eps), rotation)
        if self.cross_norm is None:
            y = ops.gated_residual(x, y, gate, out=x)
        else:
            weight, bias = self.cross_norm.weight, self.cross_norm.bias
            ops.residual_norm_modulate(x, y, gate, weight=weight, bias=bias, eps=self.eps, out=(y, x))
        y = self.cross_attention(y, text)
        ops.residual_norm_modulate(x, y, None, ffn_scale, ffn_shift, eps=self.eps, out=(y, x))
        return ops.gated_residual(x, self.ffn(y), ffn_gate, out=x)


class WanDiT(nn.Module):
    # A part of one of our parameter names, and the checkpoint's word for it. Several are joined along the first axis.
    checkpoint_names: ClassVar[dict[str, tuple[str, ...]]] = {
        "self_attention.qkv.": ("attn1.to_q.", "attn1.to_k.", "attn1.to_v."),
        "self_attention.out.": ("attn1.to_out.0.",),
        "self_attention.q_weight": ("attn1.norm_q.weight",),
        "self_attention.k_weight": ("attn1.norm_k.weight",),
        "cross_attention.q.": ("attn2.to_q.",),
        "cross_attention.kv.": ("attn2.to_k.", "attn2.to_v."),
        "cross_attention.out.": ("attn2.to_out.0.",),
        "cross_attention.q_weight": ("attn2.norm_q.weight",),
        "cross_attention.k_weight": ("attn2.norm_k.weight",),
        "cross_norm.": ("norm2.",),
        "ffn.up.": ("ffn.net.0.proj.",),
        "ffn.down.": ("ffn.net.2.",),
        "modulation": ("scale_shift_table",),
        "time_embedding.0.": ("condition_embedder.time_embedder.linear_1.",),
        "time_embedding.2.": ("condition_embedder.time_embedder.linear_2.",),
        "time_projection.": ("condition_embedder.time_proj.",),
        "text_embedding.up.": ("condition_embedder.text_embedder.linear_1.",),
        "text_embedding.down.": ("condition_embedder.text_embedder.linear_2.",),
    }
    # Small, and every token depends on them, so they stay in fp32 at any precision.
    fp32_names: ClassVar[tuple[str, ...]] = ("patch_embedding", "time_", "modulation", "cross_norm")

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.patch_embedding = nn.Conv3d(config.in_channels, width, config.patch_size, config.patch_size)
        self.time_embedding = nn.Sequential(nn.Linear(config.freq_dim, width), nn.SiLU(), nn.Linear(width, width))
        self.time_projection = nn.Linear(width, 6 * width)
        self.text_embedding = Mlp(config.text_dim, width, width)
        self.blocks = nn.ModuleList(WanBlock(config, layer) for layer in range(config.num_layers))
        self.modulation = nn.Parameter(torch.zeros(1, 2, width))
        self.proj_out = nn.Linear(width, (config.out_channels or config.in_channels) * math.prod(config.patch_size))

    def _grid(self, shape: Sequence[int]) -> list[int]:
        return [size // patch for size, patch in zip(shape[2:], self.config.patch_size, strict=True)]

    def rotation(self, shape: Sequence[int], device: torch.device) -> Rotation:
        """The RoPE tables for latents of this shape."""
        head = self.config.attention_head_dim
        spatial = head // 6 * 2
        return grid_rotation(self._grid(shape), (head - 2 * spatial, spatial, spatial), device)

    @torch.no_grad()
    def forward(self, latents: Tensor, timestep: Tensor, text: WanText, rotation: Rotation) -> Tensor:
        """The velocity of fp32 latents [B, C, T, H, W] at timestep [B]."""
        dtype, batch = self.proj_out.weight.dtype, len(latents)
        (t, h, w), (pt, ph, pw) = self._grid(latents.shape), self.config.patch_size
        # Patches do not overlap, so the convolution is a matrix product that yields tokens in the layout we need.
        patches = latents.reshape(batch, -1, t, pt, h, ph, w, pw).permute(0, 2, 4, 6, 1, 3, 5, 7)
        patches = patches.reshape(batch, t * h * w, -1)
        x = ops.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias).to(dtype)

        time = self.time_embedding(timestep_features(timestep.view(batch, -1), self.config.freq_dim))
        block_time = self.time_projection(nn.functional.silu(time)).unflatten(-1, (6, -1))
        if text.embedded is None:
            text.embedded = self.text_embedding(text.states.to(dtype))
        for block in self.blocks:
            x = block(x, block_time, text, rotation)

        shift, scale = (self.modulation + time[:, :, None]).unbind(2)
        x = self.proj_out(ops.norm_modulate(x, scale, shift, eps=self.config.eps, out=x))
        x = x.view(batch, t, h, w, pt, ph, pw, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
        return x.reshape(batch, -1, *latents.shape[2:]).float()
