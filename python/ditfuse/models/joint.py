"""The transformer of Qwen-Image and FLUX: text and image have their own weights, and attend as one sequence.

That sequence is one buffer from start to end, text first, and so are its q, k and v. Nothing is ever concatenated.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .embeddings import Rotation, joined, timestep_features
from .layers import Activation, Linear, Mlp, Split, Tokens, gelu_, silu_, swiglu_


class Style(NamedTuple):
    heads: int
    head_size: int
    mlp_ratio: float = 4
    activation: Activation = gelu_
    bias: bool = True
    own_modulation: bool = True  # Otherwise all blocks of a kind share one.
    eps: float = 1e-6

    @property
    def width(self) -> int:
        return self.heads * self.head_size


class JointLayout(NamedTuple):
    tokens: Tokens
    rotation: Rotation
    segments: tuple[slice, slice]  # our text and our image tokens


@dataclass
class JointText:
    """One prompt's encoding, and what the model derives from it on the first step."""

    states: Tensor  # [B, L, C], in the model's dtype
    pooled: Tensor | None = None  # [B, C]
    guidance: Tensor | None = None  # [B], for a model that was distilled with it
    embedded: Tensor | None = None
    time_offset: Tensor | float = 0.0


class Stream(nn.Module):
    """A double block's weights for one segment."""

    def __init__(self, style: Style) -> None:
        super().__init__()
        width, bias = style.width, style.bias
        self.modulation = Linear(width, 6 * width, bias) if style.own_modulation else nn.Identity()
        self.qkv, self.out = Linear(width, 3 * width, bias), Linear(width, width, bias)
        self.q_weight, self.k_weight = (nn.Parameter(torch.ones(style.head_size)) for _ in "qk")
        self.mlp = Mlp(width, int(width * style.mlp_ratio), width, style.activation, bias)


class DoubleBlock(nn.Module):
    def __init__(self, style: Style) -> None:
        super().__init__()
        self.style, self.text, self.image = style, Stream(style), Stream(style)

    def forward(self, x: Tensor, times: Sequence[Tensor], layout: JointLayout) -> Tensor:
        """x is [B, S, C] and is overwritten."""
        eps, streams = self.style.eps, list(zip((self.text, self.image), layout.segments, strict=True))
        tables = [stream.modulation(time).chunk(6, -1) for (stream, _), time in zip(streams, times, strict=True)]
        y, qkv = torch.empty_like(x), x.new_empty(*x.shape[:2], 3 * x.shape[2])
        q, k, v = qkv.unflatten(-1, (3, self.style.heads, -1)).unbind(2)
        for (stream, rows), (shift, scale, *_) in zip(streams, tables, strict=True):
            stream.qkv(ops.norm_modulate(x[:, rows], scale, shift, eps=eps, out=y[:, rows]), out=qkv[:, rows])
            own, (cos, sin) = (q[:, rows], k[:, rows]), layout.rotation
            ops.qk_norm_rope(*own, stream.q_weight, stream.k_weight, cos[rows], sin[rows], eps=eps, out=own)
        layout.tokens.attention(q, k, v, out=y.view(q.shape))
        del qkv, q, k, v, own
        for (stream, rows), (_, _, gate, shift, scale, mlp_gate) in zip(streams, tables, strict=True):
            part, z = x[:, rows], stream.out(y[:, rows])
            ops.residual_norm_modulate(part, z, gate, scale, shift, eps=eps, out=(z, part))
            ops.gated_residual(part, stream.mlp(z), mlp_gate, out=part)
        return x


class SingleBlock(nn.Module):
    """Attention and the MLP side by side, with one set of weights for both segments."""

    def __init__(self, style: Style) -> None:
        super().__init__()
        self.style, width, bias = style, style.width, style.bias
        hidden = int(width * style.mlp_ratio)
        self.modulation = Linear(width, 3 * width, bias) if style.own_modulation else nn.Identity()
        self.qkv_up = Linear(width, 3 * width + hidden * (1 + (style.activation is swiglu_)), bias)
        self.q_weight, self.k_weight = (nn.Parameter(torch.ones(style.head_size)) for _ in "qk")
        self.out_down = Linear(width + hidden, width, bias)

    def forward(self, x: Tensor, time: Tensor, layout: JointLayout) -> Tensor:
        (shift, scale, gate), width = self.modulation(time).chunk(3, -1), self.style.width
        y = ops.norm_modulate(x, scale, shift, eps=self.style.eps)
        wide = self.qkv_up(y)
        q, k, v = wide[..., : 3 * width].unflatten(-1, (3, self.style.heads, -1)).unbind(2)
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, *layout.rotation, eps=self.style.eps, out=(q, k))
        # In v's place, the result lies next to the MLP's half, as the last product wants it.
        v.copy_(layout.tokens.attention(q, k, v, out=q))
        hidden = self.style.activation(wide[..., 3 * width :]).shape[2]
        return ops.gated_residual(x, self.out_down(wide[..., 2 * width : 3 * width + hidden], out=y), gate, out=x)


class JointDiT(nn.Module, abc.ABC):
    # Small, and every token depends on them, so they stay in fp32 at any precision.
    fp32_names = "(time|guidance|pooled|image)_embedding"

    def __init__(
        self, style: Style, depths: tuple[int, int], channels: int, text_width: int, patch: int, features: int = 256
    ) -> None:
        """A token has `channels` values, from `patch` x `patch` latents. `features` describe a timestep."""
        super().__init__()
        self.style, self.patch, self.features = style, patch, features
        self.heads, self.width, self.channels, self.text_width = style.heads, style.width, channels, text_width
        width, bias = style.width, style.bias
        self.image_embedding, self.text_embedding = Linear(channels, width, bias), Linear(text_width, width, bias)
        self.time_embedding = Mlp(features, width, width, silu_, bias)
        self.double_blocks = nn.ModuleList(DoubleBlock(style) for _ in range(depths[0]))
        self.single_blocks = nn.ModuleList(SingleBlock(style) for _ in range(depths[1]))
        self.head_modulation, self.proj_out = Linear(width, 2 * width, bias), Linear(width, channels, bias)

    @abc.abstractmethod
    def rotations(self, words: int, rows: int, columns: int, device: torch.device) -> tuple[Rotation, Rotation]:
        """The text's and the image's."""

    def embed_text(self, states: Tensor) -> Tensor:
        return self.text_embedding(states)

    def time_offset(self, text: JointText) -> Tensor | float:
        return 0.0

    def block_times(self, time: Tensor) -> tuple[Tensor, ...]:
        """For the double blocks' text and image, and for the single blocks."""
        return time, time, time

    def layout(self, shape: Sequence[int], words: int, device: torch.device, split: Split = Tokens) -> JointLayout:
        rows, columns = (size // self.patch for size in shape[2:])
        tokens, wholes = split(words, rows * columns), self.rotations(words, rows, columns, device)
        shares = [(tokens.take(cos, 0), tokens.take(sin, 0)) for cos, sin in wholes]
        ours = len(shares[0][0])
        return JointLayout(tokens, joined(shares), (slice(0, ours), slice(ours, None)))

    @torch.no_grad()
    def forward(self, latents: Tensor, timestep: Tensor, text: JointText, layout: JointLayout) -> Tensor:
        """The velocity of fp32 latents [B, C, H, W] at timestep [B], which runs from 1,000 to 0."""
        tokens, (words, pixels) = layout.tokens, layout.segments
        if text.embedded is None:
            text.embedded, text.time_offset = self.embed_text(tokens.take(text.states)), self.time_offset(text)
        patches = nn.functional.pixel_unshuffle(latents, self.patch)
        x = text.embedded.new_empty(len(latents), len(layout.rotation[0]), self.width)
        x[:, words], x[:, pixels] = text.embedded, self.image_embedding(tokens.take(patches.flatten(2).mT))
        time = silu_(self.time_embedding(timestep_features(timestep, self.features)) + text.time_offset).to(x.dtype)
        *double_times, single_time = self.block_times(time)
        for block in self.double_blocks:
            x = block(x, double_times, layout)
        for block in self.single_blocks:
            x = block(x, single_time, layout)
        x, (scale, shift) = x[:, pixels], self.head_modulation(time).chunk(2, -1)
        x = self.proj_out(ops.norm_modulate(x, scale, shift, eps=self.style.eps, out=x))
        x = tokens.gather(x, tokens.lengths[1])
        return nn.functional.pixel_shuffle(x.mT.reshape(patches.shape), self.patch).float()


# diffusers' words for what its Qwen-Image and FLUX classes have in common.
DIFFUSERS_NAMES = {
    "double_blocks": "transformer_blocks",
    "single_blocks": "single_transformer_blocks",
    "image.qkv": "attn.to_q attn.to_k attn.to_v",
    "text.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "image.out": "attn.to_out.0",
    "text.out": "attn.to_add_out",
    "image.q_weight": "attn.norm_q.weight",
    "image.k_weight": "attn.norm_k.weight",
    "text.q_weight": "attn.norm_added_q.weight",
    "text.k_weight": "attn.norm_added_k.weight",
    "q_weight": "attn.norm_q.weight",
    "k_weight": "attn.norm_k.weight",
    "up": "net.0.proj",
    "down": "net.2",
    "time_embedding.up": "time_text_embed.timestep_embedder.linear_1",
    "time_embedding.down": "time_text_embed.timestep_embedder.linear_2",
    "head_modulation": "norm_out.linear",
    "proj_out": "proj_out",
}
