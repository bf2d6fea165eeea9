"""The MMDiT of Qwen-Image and FLUX: text and image have their own weights, and attend as one sequence.

That sequence is one buffer from start to end, and so are its q, k and v: the text, the image, and any images that it
refers to. Nothing is ever concatenated.
"""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .context import Context, DiT, Grid, TokenSequence
from .layers import Activation, Linear, Mlp, Rope, gelu_, ones, rope_table, silu_, swiglu_, timestep_features
from .splits import Columns, Heads, Splits, inputs, outputs, whole_outputs

TEXT_LEN = 512
# Small, and every token depends on them.
FP32_NAMES = "(time|guidance|pooled|image)_embedding"


class BlockConfig(NamedTuple):
    heads: int
    head_dim: int
    mlp_ratio: float = 4
    activation: Activation = gelu_
    bias: bool = True
    own_modulation: bool = True  # Otherwise all blocks of a kind share one.
    eps: float = 1e-6

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def hidden(self) -> int:
        return int(self.width * self.mlp_ratio)

    @property
    def up_width(self) -> int:
        return 2 * self.hidden if self.activation is swiglu_ else self.hidden


class MMDiTCond(NamedTuple):
    text: Tensor  # [B, L, C], in the model's dtype
    pooled: Tensor | None = None  # [B, C]
    guidance: Tensor | None = None  # [B], for a model that was distilled with it
    references: Sequence[Tensor] = ()  # the latents of the images that an edit refers to, each of its own size


class MMDiTLayout(NamedTuple):
    sequence: TokenSequence
    rope: Rope
    text: slice  # of the tokens that this process holds
    image: slice
    references: slice
    clean_time: Tensor | None = None  # the embedding of timestep 0, where the references are modulated by that


class StreamWeights(nn.Module):
    """A double block's weights for the text, or for the image."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.modulation = _modulation(config, 6)
        self.qkv = Linear(config.width, 3 * config.width, config.bias)
        self.out = Linear(config.width, config.width, config.bias)
        self.q_weight = ones(config.head_dim)
        self.k_weight = ones(config.head_dim)
        self.mlp = Mlp(config.width, config.hidden, config.width, config.activation, config.bias)
        heads = Heads(config.heads, config.head_dim)
        self.splits = {"qkv": outputs(heads, heads, heads), "out": inputs(heads), **_modulation_splits(self.modulation)}


def _modulation(config: BlockConfig, rows: int) -> Linear | None:
    return Linear(config.width, rows * config.width, config.bias) if config.own_modulation else None


def _modulation_splits(layer: Linear | None) -> Splits:
    """It is a third of a double block's weights."""
    return {} if layer is None else {"modulation": whole_outputs(layer.out_features)}


def _modulate(layer: Linear | None, time: Tensor, ctx: Context) -> Tensor:
    """A block that has no layer of its own is given the shared layer's result."""
    return time if layer is None else ctx.per_step(layer, time)


class DoubleBlock(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.config = config
        self.text = StreamWeights(config)
        self.image = StreamWeights(config)

    def forward(self, x: Tensor, times: Sequence[Tensor], layout: MMDiTLayout, ctx: Context) -> None:
        """x is [B, S, C] and is overwritten. `times` are for the text, the image and the single blocks."""
        eps = self.config.eps
        cos, sin = layout.rope
        streams = self._streams(times, layout, ctx)

        qkv = ops.empty((*x.shape[:2], self.image.qkv.out_features), x.dtype, x.device)
        for weights, rows, modulation in streams:
            shift, scale, *_ = modulation.chunk(6, -1)
            y = ops.norm_modulate(x[:, rows], scale, shift, eps=eps, out=weights.qkv.input_buffer(x[:, rows]))
            q, k, _ = weights.qkv(y, out=qkv[:, rows]).unflatten(-1, (3, -1, self.config.head_dim)).unbind(2)
            ops.qk_norm_rope(q, k, weights.q_weight, weights.k_weight, cos[rows], sin[rows], eps=eps, out=(q, k))
        del y
        q, k, v = qkv.unflatten(-1, (3, -1, self.config.head_dim)).unbind(2)
        attn_out = layout.sequence.attention(q, k, v).flatten(2)
        del qkv, q, k, v, _

        for weights, rows, modulation in streams:
            gate, shift, scale, mlp_gate = modulation.chunk(6, -1)[2:]
            residual = x[:, rows]
            y = weights.out(attn_out[:, rows])
            z = weights.mlp.up.input_buffer(y, spare=y)
            ops.residual_norm_modulate(residual, y, gate, scale, shift, eps=eps, out=(z, residual))
            ops.gated_residual(residual, weights.mlp(z), mlp_gate, out=residual)

    def _streams(
        self, times: Sequence[Tensor], layout: MMDiTLayout, ctx: Context
    ) -> list[tuple[StreamWeights, slice, Tensor]]:
        """Each run of rows that shares its weights and its modulation."""
        text = self.text, layout.text, _modulate(self.text.modulation, times[0], ctx)
        noisy = _modulate(self.image.modulation, times[1], ctx)
        if layout.clean_time is None or self.image.modulation is None:
            return [text, (self.image, slice(layout.image.start, None), noisy)]
        clean = ctx.once(self.image, self.image.modulation, layout.clean_time)
        return [text, (self.image, layout.image, noisy), (self.image, layout.references, clean)]


class SingleBlock(nn.Module):
    """Attention and the MLP side by side, with one set of weights for text and image."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.config = config
        self.modulation = _modulation(config, 3)
        self.qkv_up = Linear(config.width, 3 * config.width + config.up_width, config.bias)
        self.q_weight = ones(config.head_dim)
        self.k_weight = ones(config.head_dim)
        self.out_down = Linear(config.width + config.hidden, config.width, config.bias)
        heads = Heads(config.heads, config.head_dim)
        columns = Columns(config.hidden)
        self.splits = {
            "qkv_up": outputs(heads, heads, heads, *[columns] * (config.up_width // config.hidden)),
            "out_down": inputs(heads, columns),
            **_modulation_splits(self.modulation),
        }

    def forward(self, x: Tensor, times: Sequence[Tensor], layout: MMDiTLayout, ctx: Context) -> None:
        config = self.config
        width, hidden = (part.width for part in self.splits["out_down"].parts)
        shift, scale, gate = _modulate(self.modulation, times[2], ctx).chunk(3, -1)
        qkv_up = self.qkv_up(ops.norm_modulate(x, scale, shift, eps=config.eps, out=self.qkv_up.input_buffer(x)))
        q, k, v = qkv_up[..., : 3 * width].unflatten(-1, (3, -1, config.head_dim)).unbind(2)
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, *layout.rope, eps=config.eps, out=(q, k))
        # In v's place, the result lies next to the MLP's half, as the last product wants it.
        v.copy_(layout.sequence.attention(q, k, v, spare=q))
        config.activation(qkv_up[..., 3 * width :])
        y = self.out_down(qkv_up[..., 2 * width : 3 * width + hidden])
        ops.gated_residual(x, y, gate, out=x)


class MMDiT(DiT):
    patch = 2  # A token is this many latents along each side.
    axes_dim: Sequence[int]
    theta: float = 10000
    zero_cond_t = False  # The references are modulated as at timestep 0.

    def __init__(
        self, block: BlockConfig, depths: tuple[int, int], channels: int, text_dim: int, time_features: int = 256
    ) -> None:
        """A token has `channels` values. `depths` count the double blocks and the single ones."""
        super().__init__()
        self.block_config = block
        self.heads = block.heads
        self.width = width = block.width
        self.image_embedding = Linear(channels, width, block.bias)
        self.text_embedding = Linear(text_dim, width, block.bias)
        self.time_embedding = Mlp(time_features, width, width, silu_, block.bias)
        self.double_blocks = nn.ModuleList(DoubleBlock(block) for _ in range(depths[0]))
        self.single_blocks = nn.ModuleList(SingleBlock(block) for _ in range(depths[1]))
        self.head_modulation = Linear(width, 2 * width, block.bias)
        self.proj_out = Linear(width, channels, block.bias)

    @torch.no_grad()
    def forward(self, latents: Tensor, timestep: Tensor, cond: MMDiTCond, ctx: Context) -> Tensor:
        """Latents are [B, C, H, W]."""
        layout = ctx.once("layout", self.layout, latents, cond, ctx)
        sequence = layout.sequence
        text = ctx.once("text", self.embed_text, sequence.shard(cond.text))
        x = text.new_empty(len(text), len(layout.rope[0]), self.width)
        x[:, layout.text] = text
        x[:, layout.image] = self.embed_images([latents], sequence)
        if cond.references:
            x[:, layout.references] = ctx.once("references", lambda: self.embed_images(cond.references, sequence).to(x))

        time = self.embed_time(ctx.timesteps(timestep), cond, ctx)
        times = self.block_times(time, ctx)
        for block in ctx.run_blocks([*self.double_blocks, *self.single_blocks], x[:, layout.image]):
            block(x, times, layout, ctx)

        x = x[:, layout.image]
        scale, shift = ctx.per_step(self.head_modulation, time).chunk(2, -1)
        x = self.proj_out(ops.norm_modulate(x, scale, shift, eps=self.block_config.eps, out=x))
        patches = sequence.gather(x, sequence.lengths[1]).mT.unflatten(2, self._grid(latents))
        return nn.functional.pixel_shuffle(patches.contiguous(), self.patch).float()

    def _grid(self, latents: Tensor) -> tuple[int, int]:
        return latents.shape[2] // self.patch, latents.shape[3] // self.patch

    def layout(self, latents: Tensor, cond: MMDiTCond, ctx: Context) -> MMDiTLayout:
        grids = [self._grid(image) for image in (latents, *cond.references)]
        text, images = self.positions(cond.text.shape[1], grids)
        segments = text, *images.tensor_split([math.prod(grids[0])])
        sequence = ctx.sequence(*map(len, segments), grid=Grid(1, (1, *grids[0])))
        ours = [sequence.shard(segment, 0) for segment in segments]
        rope = rope_table(torch.cat(ours), self.axes_dim, latents.device, self.theta)
        text_end = len(ours[0])
        image_end = text_end + len(ours[1])
        layout = MMDiTLayout(sequence, rope, slice(0, text_end), slice(text_end, image_end), slice(image_end, None))
        if self.zero_cond_t and cond.references:
            return layout._replace(clean_time=self.embed_time(latents.new_zeros(1), cond, ctx))
        return layout

    def embed_images(self, images: Sequence[Tensor], sequence: TokenSequence) -> Tensor:
        tokens = [nn.functional.pixel_unshuffle(image, self.patch).flatten(2).mT for image in images]
        return self.image_embedding(sequence.shard(torch.cat(tokens, 1)))

    def embed_time(self, timesteps: Tensor, cond: MMDiTCond, ctx: Context) -> Tensor:
        features = timestep_features(timesteps, self.time_embedding.up.in_features)
        return silu_(self.time_embedding(features) + ctx.once("vector", self.embed_vector, cond)).to(cond.text.dtype)

    @abc.abstractmethod
    def positions(self, text_len: int, grids: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The text's positions and the images', from each image's rows and columns of tokens."""

    def embed_text(self, text: Tensor) -> Tensor:
        return self.text_embedding(text)

    def embed_vector(self, cond: MMDiTCond) -> Tensor | float:
        """What is added to the timestep's embedding."""
        return 0.0

    def block_times(self, time: Tensor, ctx: Context) -> tuple[Tensor, ...]:
        return time, time, time

    def activation_values(self, tokens: int, branches: int, steps: int) -> int:
        modulation = 12 * len(self.double_blocks) + 3 * len(self.single_blocks)
        cached = (TEXT_LEN + steps * (modulation if self.block_config.own_modulation else 15)) * self.width
        return (tokens + TEXT_LEN) * (7 * self.width + self.block_config.up_width) + branches * cached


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
