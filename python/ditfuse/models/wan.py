"""The Wan video transformer."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .embeddings import Rotation, grid_rotation, timestep_features
from .key_cache import KeyCache
from .layers import Linear, Mlp, Shapes, configured, silu_
from .shortcuts import NO_SHORTCUTS, Shortcuts
from .tokens import Grid, Split, Tokens


@dataclass(frozen=True)
class WanConfig:
    """Named as in diffusers' config.json, with the defaults that apply to a key it leaves out."""

    num_attention_heads: int = 40
    attention_head_dim: int = 128
    ffn_dim: int = 13824
    num_layers: int = 40
    in_channels: int = 16
    out_channels: int | None = 16
    text_dim: int = 4096
    freq_dim: int = 256
    image_dim: int | None = None
    patch_size: tuple[int, int, int] = (1, 2, 2)
    cross_attn_norm: bool = True
    eps: float = 1e-6

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @staticmethod
    def read(values: Mapping[str, Any]) -> "WanConfig":
        """From diffusers' keys or the authors'."""
        if "dim" in values:
            values = {
                "num_attention_heads": values["num_heads"],
                "attention_head_dim": values["dim"] // values["num_heads"],
                "in_channels": values["in_dim"],
                "out_channels": values["out_dim"],
                **values,
            }
        return configured(WanConfig, values, pos_embed_seq_len=None)


@dataclass
class WanText:
    """One prompt's encoding, and what the model derives from it on the first step."""

    states: Tensor  # [B, L, text_dim], in the model's dtype
    key_bias: Tensor | None = None  # [B, L]
    image: Tensor | None = None  # [B, N, image_dim], from CLIP
    embedded: list[Tensor] = field(default_factory=list)  # the text, then any image
    keys_values: dict[int, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)


class WanLayout(NamedTuple):
    """Where the tokens are."""

    tokens: Tokens
    rotation: Rotation
    timestep_index: Tensor | None = None  # [S]: which timestep each has, if there are several
    cache: KeyCache | None = None  # of earlier blocks of frames, for a causal model


class SelfAttention(nn.Module):
    compilable = ("_projected",)

    def __init__(self, config: WanConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.eps, width = layer, config.num_attention_heads, config.eps, config.width
        self.qkv, self.out = Linear(width, 3 * width), Linear(width, width)
        self.q_weight, self.k_weight = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def _normalise(self, q: Tensor, k: Tensor, rotation: Rotation | None, k_out: Tensor) -> None:
        cos, sin = rotation or (None, None)
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, cos, sin, eps=self.eps, out=(q, k_out))

    def _projected(self, x: Tensor, table: Tensor, index: Tensor | None, rotation: Rotation | None) -> Tensor:
        """q, k and v side by side. Without a rotation, q and k are not yet normalised."""
        y = ops.norm_modulate(x, table[:, :, 1], table[:, :, 0], eps=self.eps, index=index, out=self.qkv.fp8_input(x))
        qkv = self.qkv(y).unflatten(-1, (3, self.heads, -1))
        if rotation is not None:
            q, k, _ = qkv.unbind(2)
            self._normalise(q, k, rotation, k)
        return qkv

    def forward(self, x: Tensor, table: Tensor, layout: WanLayout) -> Tensor | None:
        """None where only the cache was wanted."""
        tokens, rotation, index, cache = layout
        q, k, v = self._projected(x, table, index, None if cache else rotation).unbind(2)
        if cache is None:
            return self.out(tokens.attention(q, k, v).flatten(2))
        y = cache.attend(self.layer, (q, k, v), self._normalise, rotation, tokens)
        return None if y is None else self.out(y.flatten(2))


class KeysValues(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.heads, self.eps = config.num_attention_heads, config.eps
        self.kv, self.k_weight = Linear(config.width, 2 * config.width), nn.Parameter(torch.ones(config.width))

    def forward(self, context: Tensor) -> tuple[Tensor, Tensor]:
        k, v = self.kv(context).chunk(2, -1)
        ops.norm_modulate(k, weight=self.k_weight, eps=self.eps, rms=True, out=k)
        return k.unflatten(-1, (self.heads, -1)), v.unflatten(-1, (self.heads, -1))


class CrossAttention(nn.Module):
    def __init__(self, config: WanConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.heads, self.eps, width = layer, config.num_attention_heads, config.eps, config.width
        self.q, self.out, self.q_weight = Linear(width, width), Linear(width, width), nn.Parameter(torch.ones(width))
        self.contexts = nn.ModuleList(KeysValues(config) for _ in range(2 if config.image_dim else 1))

    def keys_values(self, text: WanText) -> list[tuple[Tensor, Tensor]]:
        if self.layer not in text.keys_values:
            text.keys_values[self.layer] = [kv(rows) for kv, rows in zip(self.contexts, text.embedded, strict=True)]
        return text.keys_values[self.layer]

    def forward(self, x: Tensor | ops.Fp8, contexts: list[tuple[Tensor, Tensor]], key_bias: Tensor | None) -> Tensor:
        q, (words, *image) = self.q(x), contexts
        q = ops.norm_modulate(q, weight=self.q_weight, eps=self.eps, rms=True, out=q).unflatten(-1, (self.heads, -1))
        y = ops.attention(q, *words, key_bias=key_bias, out=None if image else q, spare=True)
        if image:
            y += ops.attention(q, *image[0], out=q, spare=True)
        return self.out(y.flatten(2))


class WanBlock(nn.Module):
    compilable = ("_finish",)

    def __init__(self, config: WanConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.eps = layer, config.eps
        self.modulation = nn.Parameter(torch.zeros(1, 6, config.width))
        self.self_attention = SelfAttention(config, layer)
        self.cross_norm = nn.LayerNorm(config.width) if config.cross_attn_norm else None
        self.cross_attention = CrossAttention(config, layer)
        self.ffn = Mlp(config.width, config.ffn_dim, config.width)

    def forward(
        self, x: Tensor, time: Tensor, text: WanText, layout: WanLayout, shortcuts: Shortcuts = NO_SHORTCUTS
    ) -> None:
        """x is [B, S, C] and is overwritten. time is [B, timesteps, 6, C]."""
        table = self.modulation + time
        # Nothing has seen the prompt before the first block's cross-attention.
        y = (NO_SHORTCUTS if self.layer else shortcuts).shared(lambda: self.self_attention(x, table, layout))
        if y is not None:
            self._finish(x, y, table, layout.timestep_index, self.cross_attention.keys_values(text), text.key_bias)

    def _finish(self, x: Tensor, y: Tensor, table: Tensor, index: Tensor | None, *context: Any) -> None:
        (_, _, gate, ffn_shift, ffn_scale, ffn_gate), eps = table.unbind(2), self.eps
        z: Tensor | ops.Fp8
        if self.cross_norm is None:
            z = y.copy_(ops.gated_residual(x, y, gate, index=index, out=x))
        else:
            weight, bias, z = self.cross_norm.weight, self.cross_norm.bias, self.cross_attention.q.fp8_input(y) or y
            ops.residual_norm_modulate(x, y, gate, weight=weight, bias=bias, eps=eps, index=index, out=(z, x))
        z, heard = self.ffn.up.fp8_input(y) or y, self.cross_attention(z, *context)
        ops.residual_norm_modulate(x, heard, None, ffn_scale, ffn_shift, eps=eps, index=index, out=(z, x))
        del heard
        ops.gated_residual(x, self.ffn(z), ffn_gate, index=index, out=x)


class WanDiT(nn.Module):
    checkpoint_names: ClassVar[dict[str, tuple[str, str]]] = {
        "self_attention.qkv": ("attn1.to_q attn1.to_k attn1.to_v", "self_attn.q self_attn.k self_attn.v"),
        "self_attention": ("attn1", "self_attn"),
        "cross_attention": ("attn2", "cross_attn"),
        "q": ("to_q", "q"),
        "out": ("to_out.0", "o"),
        "q_weight": ("norm_q.weight", "norm_q.weight"),
        "k_weight": ("norm_k.weight", "norm_k.weight"),
        "contexts.0.kv": ("to_k to_v", "k v"),
        "contexts.0.k_weight": ("norm_k.weight", "norm_k.weight"),
        "contexts.1.kv": ("add_k_proj add_v_proj", "k_img v_img"),
        "contexts.1.k_weight": ("norm_added_k.weight", "norm_k_img.weight"),
        "cross_norm": ("norm2", "norm3"),
        "ffn.up": ("ffn.net.0.proj", "ffn.0"),
        "ffn.down": ("ffn.net.2", "ffn.2"),
        "modulation": ("scale_shift_table", "modulation"),
        "head_modulation": ("scale_shift_table", "head.modulation"),
        "proj_out": ("proj_out", "head.head"),
        "time_embedding.up": ("condition_embedder.time_embedder.linear_1", "time_embedding.0"),
        "time_embedding.down": ("condition_embedder.time_embedder.linear_2", "time_embedding.2"),
        "time_projection": ("condition_embedder.time_proj", "time_projection.1"),
        "text_embedding.up": ("condition_embedder.text_embedder.linear_1", "text_embedding.0"),
        "text_embedding.down": ("condition_embedder.text_embedder.linear_2", "text_embedding.2"),
        "image_embedding.0": ("condition_embedder.image_embedder.norm1", "img_emb.proj.0"),
        "image_embedding.1.up": ("condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"),
        "image_embedding.1.down": ("condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"),
        "image_embedding.2": ("condition_embedder.image_embedder.norm2", "img_emb.proj.4"),
    }
    # diffusers' image-to-video conversion added this, and nothing ever read it.
    unused_names = r"\.norm_added_q\."
    # Small, and every token depends on them, so they stay in fp32 at any precision.
    fp32_names = "patch_embedding|time_|modulation|cross_norm|image_embedding"

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.heads, self.width = config.num_attention_heads, width
        self.patch_embedding = nn.Conv3d(config.in_channels, width, config.patch_size, config.patch_size)
        self.time_embedding = Mlp(config.freq_dim, width, width, silu_)
        self.time_projection = Linear(width, 6 * width)
        self.text_embedding = Mlp(config.text_dim, width, width)
        if clip := config.image_dim:
            mlp = Mlp(clip, clip, width, nn.functional.gelu)
            self.image_embedding = nn.Sequential(nn.LayerNorm(clip), mlp, nn.LayerNorm(width))
        self.blocks = nn.ModuleList(WanBlock(config, layer) for layer in range(config.num_layers))
        self.head_modulation = nn.Parameter(torch.zeros(1, 2, width))
        self.proj_out = Linear(width, (config.out_channels or config.in_channels) * math.prod(config.patch_size))

    def resized(self, stored: Shapes) -> "WanDiT":
        """A model of the sizes that these weights have."""
        (width, *patch), volume = stored.shape("patch_embedding.weight"), math.prod(self.config.patch_size)
        clip = "image_embedding.0.weight"
        sizes: dict[str, Any] = {
            "num_attention_heads": width // self.config.attention_head_dim,
            "ffn_dim": stored.shape("blocks.0.ffn.up.weight")[0],
            "num_layers": stored.depth("blocks"),
            "in_channels": math.prod(patch) // volume,
            "out_channels": stored.shape("proj_out.weight")[0] // volume,
            "text_dim": stored.shape("text_embedding.up.weight")[1],
            "freq_dim": stored.shape("time_embedding.up.weight")[1],
            "image_dim": stored.shape(clip)[0] if stored.has(clip) else None,
        }
        return WanDiT(dataclasses.replace(self.config, **sizes))

    def grid(self, shape: Sequence[int]) -> list[int]:
        return [size // patch for size, patch in zip(shape[2:], self.config.patch_size, strict=True)]

    def rotation(self, times: Sequence[float], shape: Sequence[int], device: torch.device) -> Rotation:
        """For frames at these positions in time."""
        (_, rows, columns), head = self.grid(shape), self.config.attention_head_dim
        spatial = head // 6 * 2
        return grid_rotation((times, range(rows), range(columns)), (head - 2 * spatial, spatial, spatial), device)

    def layout(
        self,
        shape: Sequence[int],
        device: torch.device,
        split: Split = Tokens,
        first_frame_apart: bool = False,
        times: Sequence[float] | None = None,
    ) -> WanLayout:
        """For latents of this shape. With `first_frame_apart`, there are two timesteps: that frame's and the rest's."""
        grid = self.grid(shape)
        tokens = split(math.prod(grid), grid=Grid(0, grid))
        cos, sin = self.rotation(times or range(grid[0]), shape, device)
        index = (torch.arange(len(cos), device=device) >= grid[1] * grid[2]).int() if first_frame_apart else None
        rotation = tokens.take(cos, 0), tokens.take(sin, 0)
        return WanLayout(tokens, rotation, None if index is None else tokens.take(index, 0))

    def _embed_time(self, timesteps: Tensor) -> Tensor:
        return self.time_embedding(timestep_features(timesteps, self.config.freq_dim))

    def _block_time(self, time: Tensor) -> Tensor:
        return self.time_projection(nn.functional.silu(time)).unflatten(-1, (6, -1))

    def embed(
        self, latents: Tensor, timesteps: Tensor, text: WanText, layout: WanLayout, shortcuts: Shortcuts
    ) -> tuple[Tensor, ...]:
        """The tokens, the blocks' time and the head's."""
        batch, dtype = len(latents), text.states.dtype
        (t, h, w), (pt, ph, pw) = self.grid(latents.shape), self.config.patch_size
        # Patches do not overlap, so the convolution is a matrix product that yields tokens in the layout we need.
        patches = latents.reshape(batch, -1, t, pt, h, ph, w, pw).permute(0, 2, 4, 6, 1, 3, 5, 7)
        patches = layout.tokens.take(patches.reshape(batch, t * h * w, -1))
        x = ops.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias).to(dtype)
        if not text.embedded:
            image = [] if text.image is None else [self.image_embedding(text.image.float()).to(dtype)]
            text.embedded = [self.text_embedding(text.states), *image]
        timesteps = timesteps.view(batch, -1)
        if layout.timestep_index is not None:
            timesteps = nn.functional.pad(timesteps, (2 - timesteps.shape[1], 0))
        time = shortcuts.time(timesteps, self._embed_time, self)
        return x, time.then(self._block_time).now(), time.now()

    def head(self, x: Tensor, time: Tensor, shape: Sequence[int], layout: WanLayout) -> Tensor:
        shift, scale = (self.head_modulation + time[:, :, None]).unbind(2)
        x = self.proj_out(ops.norm_modulate(x, scale, shift, eps=self.config.eps, index=layout.timestep_index, out=x))
        x = layout.tokens.gather(x, math.prod(grid := self.grid(shape)))
        x = x.reshape(len(x), *grid, *self.config.patch_size, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
        return x.reshape(len(x), -1, *shape[2:]).float()

    @torch.no_grad()
    def forward(
        self, latents: Tensor, timesteps: Tensor, text: WanText, layout: WanLayout, shortcuts: Shortcuts = NO_SHORTCUTS
    ) -> Tensor:
        """The velocity of fp32 latents [B, C, T, H, W] at timesteps [B], or [B, 2] if a first frame's is not 0."""
        x, block_time, time = self.embed(latents, timesteps, text, layout, shortcuts)
        shortcuts.blocks(lambda layer: self.blocks[layer](x, block_time, text, layout, shortcuts), len(self.blocks), x)
        if layout.cache is not None and layout.cache.stores_through is not None:
            return latents.new_zeros(1)  # A pass that only fills the cache has no use for a velocity.
        return self.head(x, time, latents.shape, layout)
