"""The transformer of Qwen-Image and FLUX: text and image have their own weights, and attend as one sequence.

That sequence is one buffer from start to end, text first, and so are its q, k and v. Nothing is ever concatenated.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .embeddings import Rotation, joined, timestep_features
from .layers import Activation, Linear, Mlp, gelu_, silu_, swiglu_
from .shortcuts import NO_SHORTCUTS, Shortcuts, Time
from .tokens import Grid, Split, Tokens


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

    compilable = ("project", "finish")

    def __init__(self, style: Style) -> None:
        super().__init__()
        self.style, width, bias = style, style.width, style.bias
        self.modulation = Linear(width, 6 * width, bias) if style.own_modulation else nn.Identity()
        self.qkv, self.out = Linear(width, 3 * width, bias), Linear(width, width, bias)
        self.q_weight, self.k_weight = (nn.Parameter(torch.ones(style.head_size)) for _ in "qk")
        self.mlp = Mlp(width, int(width * style.mlp_ratio), width, style.activation, bias)

    def project(self, x: Tensor, rows: slice, table: Tensor, rotation: Rotation, qkv: Tensor) -> None:
        x, qkv, cos, sin = x[:, rows], qkv[:, rows], rotation[0][rows], rotation[1][rows]
        (shift, scale, *_), eps = table.chunk(6, -1), self.style.eps
        self.qkv(ops.norm_modulate(x, scale, shift, eps=eps, out=self.qkv.fp8_input(x)), out=qkv)
        q, k, _ = qkv.unflatten(-1, (3, self.style.heads, -1)).unbind(2)
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, cos, sin, eps=eps, out=(q, k))

    def finish(self, x: Tensor, rows: slice, table: Tensor, attended: Tensor) -> None:
        (_, _, gate, shift, scale, mlp_gate), x, y = table.chunk(6, -1), x[:, rows], self.out(attended[:, rows])
        z = self.mlp.up.fp8_input(y) or y
        ops.residual_norm_modulate(x, y, gate, scale, shift, eps=self.style.eps, out=(z, x))
        ops.gated_residual(x, self.mlp(z), mlp_gate, out=x)


class DoubleBlock(nn.Module):
    def __init__(self, style: Style) -> None:
        super().__init__()
        self.style, self.text, self.image = style, Stream(style), Stream(style)

    def forward(self, x: Tensor, times: Sequence[Time], layout: JointLayout) -> None:
        """x is [B, S, C] and is overwritten."""
        streams = self.text, self.image
        tables = [time.then(stream.modulation).now() for stream, time in zip(streams, times, strict=True)]
        parts = list(zip(streams, layout.segments, tables, strict=True))
        qkv = ops.empty((*x.shape[:2], 3 * x.shape[2]), x.dtype, x.device)
        for stream, rows, table in parts:
            stream.project(x, rows, table, layout.rotation, qkv)
        q, k, v = qkv.unflatten(-1, (3, self.style.heads, -1)).unbind(2)
        y = layout.tokens.attention(q, k, v).flatten(2)
        del qkv, q, k, v
        for stream, rows, table in parts:
            stream.finish(x, rows, table, y)


class SingleBlock(nn.Module):
    """Attention and the MLP side by side, with one set of weights for both segments."""

    compilable = ("_projected", "_finish")

    def __init__(self, style: Style) -> None:
        super().__init__()
        self.style, width, bias = style, style.width, style.bias
        hidden = int(width * style.mlp_ratio)
        self.modulation = Linear(width, 3 * width, bias) if style.own_modulation else nn.Identity()
        self.qkv_up = Linear(width, 3 * width + hidden * (1 + (style.activation is swiglu_)), bias)
        self.q_weight, self.k_weight = (nn.Parameter(torch.ones(style.head_size)) for _ in "qk")
        self.out_down = Linear(width + hidden, width, bias)

    def forward(self, x: Tensor, time: Time, layout: JointLayout) -> None:
        shift, scale, gate = time.then(self.modulation).now().chunk(3, -1)
        wide = self._projected(x, scale, shift, layout.rotation)
        q, k, v = self._heads(wide)
        # In v's place, the result lies next to the MLP's half, as the last product wants it.
        v.copy_(layout.tokens.attention(q, k, v, spare=q))
        self._finish(x, wide, gate)

    def _heads(self, wide: Tensor) -> tuple[Tensor, ...]:
        return wide[..., : 3 * self.style.width].unflatten(-1, (3, self.style.heads, -1)).unbind(2)

    def _projected(self, x: Tensor, scale: Tensor, shift: Tensor, rotation: Rotation) -> Tensor:
        wide = self.qkv_up(ops.norm_modulate(x, scale, shift, eps=self.style.eps, out=self.qkv_up.fp8_input(x)))
        q, k, _ = self._heads(wide)
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, *rotation, eps=self.style.eps, out=(q, k))
        return wide

    def _finish(self, x: Tensor, wide: Tensor, gate: Tensor) -> None:
        width = self.style.width
        hidden = self.style.activation(wide[..., 3 * width :]).shape[2]
        ops.gated_residual(x, self.out_down(wide[..., 2 * width : 3 * width + hidden]), gate, out=x)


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

    def block_times(self, time: Time) -> tuple[Time, ...]:
        """For the double blocks' text and image, and for the single blocks."""
        return time, time, time

    def layout(self, shape: Sequence[int], words: int, device: torch.device, split: Split = Tokens) -> JointLayout:
        rows, columns = (size // self.patch for size in shape[2:])
        tokens = split(words, rows * columns, grid=Grid(1, (1, rows, columns)))
        wholes = self.rotations(words, rows, columns, device)
        shares = [(tokens.take(cos, 0), tokens.take(sin, 0)) for cos, sin in wholes]
        ours = len(shares[0][0])
        return JointLayout(tokens, joined(shares), (slice(0, ours), slice(ours, None)))

    @torch.no_grad()
    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        text: JointText,
        layout: JointLayout,
        shortcuts: Shortcuts = NO_SHORTCUTS,
    ) -> Tensor:
        """The velocity of fp32 latents [B, C, H, W] at timestep [B], which runs from 1,000 to 0."""
        tokens, (words, pixels) = layout.tokens, layout.segments
        if text.embedded is None:
            text.embedded, text.time_offset = self.embed_text(tokens.take(text.states)), self.time_offset(text)
        patches = nn.functional.pixel_unshuffle(latents, self.patch)
        x = text.embedded.new_empty(len(latents), len(layout.rotation[0]), self.width)
        x[:, words], x[:, pixels] = text.embedded, self.image_embedding(tokens.take(patches.flatten(2).mT))

        def embed_time(timesteps: Tensor) -> Tensor:
            time = self.time_embedding(timestep_features(timesteps, self.features)) + text.time_offset
            return silu_(time).to(text.states.dtype)

        # FLUX.1's prompt enters its time too.
        time = shortcuts.time(timestep, embed_time, (self, text.pooled is not None and id(text)))
        *double_times, single_time = self.block_times(time)
        blocks: list[Any] = [(block, double_times) for block in self.double_blocks]
        blocks += [(block, single_time) for block in self.single_blocks]
        shortcuts.blocks(lambda layer: blocks[layer][0](x, blocks[layer][1], layout), len(blocks), x[:, pixels])
        x, (scale, shift) = x[:, pixels], time.then(self.head_modulation).now().chunk(2, -1)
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
