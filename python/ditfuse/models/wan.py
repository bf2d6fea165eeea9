"""The Wan video transformer."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .context import Context, DiT, Grid, TokenSequence
from .kv_cache import CausalBlock
from .layers import (
    Linear,
    Mlp,
    NormAcrossHeads,
    Operand,
    Rope,
    grid_positions,
    ones,
    rope_table,
    silu_,
    timestep_features,
)
from .loading import LoadSpec, Shapes, key_maps, read_config
from .splits import Heads, inputs, outputs

TEXT_LEN = 512
CLIP_LEN = 257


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
    pos_embed_seq_len: int | None = None  # FLF2V's, for CLIP's views of the first frame and the last
    patch_size: tuple[int, int, int] = (1, 2, 2)
    cross_attn_norm: bool = True
    eps: float = 1e-6

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.attention_head_dim)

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
        return read_config(WanConfig, values)


class WanCond(NamedTuple):
    text: Tensor  # [B, L, text_dim], in the model's dtype
    key_bias: Tensor | None = None  # [B, L]
    image: Tensor | None = None  # [B, N, image_dim], from CLIP
    has_first_frame: bool = False  # Then that frame is at timestep 0.
    causal: CausalBlock | None = None


class WanLayout(NamedTuple):
    sequence: TokenSequence
    rope: Rope
    timestep_index: Tensor | None = None  # [S]: 0 for the tokens of a first frame that is given, else 1
    relative_rope: tuple[Rope, Rope] | None = None  # for every slot of a KV cache, and for the whole block


class SelfAttention(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        heads = config.heads
        self.qkv = Linear(config.width, 3 * config.width)
        self.out = Linear(config.width, config.width)
        self.q_weight = ones(config.width)
        self.k_weight = ones(config.width)
        self.norm = NormAcrossHeads(config.width, config.eps)
        self.splits = {
            "qkv": outputs(heads, heads, heads),
            "q_weight": outputs(heads),
            "k_weight": outputs(heads),
            "out": inputs(heads),
        }

    def norm_rope(self, q: Tensor, k: Tensor, rope: Rope | None, k_out: Tensor) -> None:
        self.norm.with_rope(q, k, (self.q_weight, self.k_weight), rope, k_out)


class KeysValues(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.config = config
        self.kv = Linear(config.width, 2 * config.width)
        self.k_weight = ones(config.width)
        self.norm = NormAcrossHeads(config.width, config.eps)
        self.splits = {"kv": outputs(config.heads, config.heads), "k_weight": outputs(config.heads)}

    def forward(self, context: Tensor) -> tuple[Tensor, ...]:
        kv = self.kv(context)
        self.norm(kv[..., : kv.shape[2] // 2], self.k_weight)
        return kv.unflatten(-1, (2, -1, self.config.attention_head_dim)).unbind(2)


class CrossAttention(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.config = config
        self.q = Linear(config.width, config.width)
        self.out = Linear(config.width, config.width)
        self.q_weight = ones(config.width)
        self.contexts = nn.ModuleList(KeysValues(config) for _ in range(2 if config.image_dim else 1))
        self.norm = NormAcrossHeads(config.width, config.eps)
        self.splits = {"q": outputs(config.heads), "q_weight": outputs(config.heads), "out": inputs(config.heads)}

    def forward(self, x: Operand, cond: WanCond, ctx: Context) -> Tensor:
        q = self.q(x)
        self.norm(q, self.q_weight)
        q = q.unflatten(-1, (-1, self.config.attention_head_dim))
        k, v = ctx.once(self.contexts[0], self.contexts[0], cond.text)
        y = ops.attention(q, k, v, key_bias=cond.key_bias, out=q if cond.image is None else None, spare=True)
        if cond.image is not None:
            k, v = ctx.once(self.contexts[1], self.contexts[1], cond.image)
            y += ops.attention(q, k, v, out=q, spare=True)
        return self.out(y.flatten(2))


class WanBlock(nn.Module):
    def __init__(self, config: WanConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.modulation = nn.Parameter(torch.zeros(1, 6, config.width))
        self.self_attention = SelfAttention(config)
        self.cross_norm = nn.LayerNorm(config.width) if config.cross_attn_norm else None
        self.cross_attention = CrossAttention(config)
        self.ffn = Mlp(config.width, config.ffn_dim, config.width)

    def forward(self, x: Tensor, time: Tensor, cond: WanCond, layout: WanLayout, ctx: Context) -> None:
        """x is [B, S, C] and is overwritten. time is [B, timesteps, 6, C]. The text and image of cond are embedded."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.modulation + time).unbind(2)
        attention = self.self_attention
        index = layout.timestep_index
        eps = self.config.eps

        y = ops.norm_modulate(x, scale, shift, eps=eps, index=index, out=attention.qkv.input_buffer(x))
        q, k, v = attention.qkv(y).unflatten(-1, (3, -1, self.config.attention_head_dim)).unbind(2)
        del y
        if cond.causal is None:
            attention.norm_rope(q, k, layout.rope, k)
            y = layout.sequence.attention(q, k, v)
        else:
            y = self._causal_attention((q, k, v), cond.causal, layout)
            if y is None:
                return
        del q, k, v
        y = attention.out(y.flatten(2))

        if self.cross_norm is None:
            z = y.copy_(ops.gated_residual(x, y, gate, index=index, out=x))
        else:
            z = self.cross_attention.q.input_buffer(y, spare=y)
            norm = self.cross_norm
            ops.residual_norm_modulate(x, y, gate, weight=norm.weight, bias=norm.bias, eps=eps, index=index, out=(z, x))
        cross_attn_out = self.cross_attention(z, cond, ctx)

        z = self.ffn.up.input_buffer(y, spare=y)
        ops.residual_norm_modulate(x, cross_attn_out, None, ffn_scale, ffn_shift, eps=eps, index=index, out=(z, x))
        del cross_attn_out
        ops.gated_residual(x, self.ffn(z), ffn_gate, index=index, out=x)

    @torch.compiler.disable  # It would be compiled again for every layer, and for every state of the cache.
    def _causal_attention(self, qkv: tuple[Tensor, ...], causal: CausalBlock, layout: WanLayout) -> Tensor | None:
        is_last = self.layer == self.config.num_layers - 1
        return causal.attention(self.layer, is_last, qkv, self.self_attention.norm_rope, layout)


# diffusers' names, and the authors'.
_NAMES = {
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
    "image_positions": ("condition_embedder.image_embedder.pos_embed", "img_emb.emb_pos"),
    "image_embedding.0": ("condition_embedder.image_embedder.norm1", "img_emb.proj.0"),
    "image_embedding.1.up": ("condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"),
    "image_embedding.1.down": ("condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"),
    "image_embedding.2": ("condition_embedder.image_embedder.norm2", "img_emb.proj.4"),
}


class WanDiT(DiT):
    load_spec = LoadSpec(
        key_maps(_NAMES),
        unused=r"\.norm_added_q\.",  # diffusers' image-to-video conversion added this, and nothing ever read it.
        fp32="patch_embedding|time_|modulation|cross_norm|image_",  # Small, and every token depends on them.
        refused={
            "to_gate_compress": "it was trained with FastVideo's sparse-attention gates, which ditfuse does not run; "
            "use a release with full attention, such as FastWan2.2-TI2V-5B-FullAttn"
        },
    )

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.config = config
        self.heads = config.num_attention_heads
        self.width = width = config.width
        self.patch_embedding = nn.Conv3d(config.in_channels, width, config.patch_size, config.patch_size)
        self.time_embedding = Mlp(config.freq_dim, width, width, silu_)
        self.time_projection = Linear(width, 6 * width)
        self.text_embedding = Mlp(config.text_dim, width, width)
        if clip := config.image_dim:
            mlp = Mlp(clip, clip, width, nn.functional.gelu)
            self.image_embedding = nn.Sequential(nn.LayerNorm(clip), mlp, nn.LayerNorm(width))
            if config.pos_embed_seq_len:
                self.image_positions = nn.Parameter(torch.zeros(1, config.pos_embed_seq_len, clip))
        self.blocks = nn.ModuleList(WanBlock(config, layer) for layer in range(config.num_layers))
        self.head_modulation = nn.Parameter(torch.zeros(1, 2, width))
        self.proj_out = Linear(width, (config.out_channels or config.in_channels) * math.prod(config.patch_size))

    @torch.no_grad()
    def forward(self, latents: Tensor, timestep: Tensor, cond: WanCond, ctx: Context) -> Tensor:
        layout = ctx.once((self, "layout"), self.layout, latents, cond, ctx)
        cond = ctx.once((self, "cond"), self.embed_cond, cond)
        x = self.embed_patches(latents, layout).to(cond.text.dtype)
        time, block_time = self.embed_time(timestep, layout)
        for block in ctx.run_blocks(self.blocks, x):
            block(x, block_time, cond, layout, ctx)
        if cond.causal and cond.causal.is_clean:
            return latents.new_empty(0)  # That pass only fills the cache.
        return self.head(x, time, latents.shape, layout)

    def grid(self, shape: Sequence[int]) -> list[int]:
        """The frames, rows and columns of tokens, for latents [B, C, T, H, W]."""
        return [size // patch for size, patch in zip(shape[2:], self.config.patch_size, strict=True)]

    def layout(self, latents: Tensor, cond: WanCond, ctx: Context) -> WanLayout:
        frames, rows, columns = grid = self.grid(latents.shape)
        sequence = ctx.sequence(math.prod(grid), grid=Grid(0, grid))
        spatial = self.config.attention_head_dim // 6 * 2
        axes_dim = self.config.attention_head_dim - 2 * spatial, spatial, spatial

        def positions(times: Sequence[float]) -> Tensor:
            return grid_positions(times, range(rows), range(columns))

        ours = sequence.shard(positions(cond.causal.times if cond.causal else range(frames)), 0)
        layout = WanLayout(sequence, rope_table(ours, axes_dim, latents.device))
        if cond.has_first_frame:
            index = torch.arange(math.prod(grid), device=latents.device) >= rows * columns
            layout = layout._replace(timestep_index=sequence.shard(index.int(), 0))
        if cond.causal and cond.causal.slot_times:
            slots = rope_table(positions(cond.causal.slot_times), axes_dim, latents.device)
            block = rope_table(positions(cond.causal.times), axes_dim, latents.device)
            layout = layout._replace(relative_rope=(slots, block))
        return layout

    def embed_cond(self, cond: WanCond) -> WanCond:
        image = cond.image
        if image is not None:
            image = image.float() + self.image_positions if self.config.pos_embed_seq_len else image.float()
            image = self.image_embedding(image).to(cond.text.dtype)
        return cond._replace(text=self.text_embedding(cond.text), image=image)

    def embed_patches(self, latents: Tensor, layout: WanLayout) -> Tensor:
        """Patches do not overlap, so the convolution is a matrix product that yields tokens in the layout we need."""
        t, h, w = self.grid(latents.shape)
        pt, ph, pw = self.config.patch_size
        patches = latents.reshape(len(latents), -1, t, pt, h, ph, w, pw).permute(0, 2, 4, 6, 1, 3, 5, 7)
        patches = layout.sequence.shard(patches.reshape(len(latents), t * h * w, -1))
        return ops.linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)

    def embed_time(self, timestep: Tensor, layout: WanLayout) -> tuple[Tensor, Tensor]:
        """For the head, [B, timesteps, C], and for the blocks, [B, timesteps, 6, C]."""
        timesteps = timestep[:, None] if layout.timestep_index is None else nn.functional.pad(timestep[:, None], (1, 0))
        time = self.time_embedding(timestep_features(timesteps, self.config.freq_dim))
        return time, self.time_projection(nn.functional.silu(time)).unflatten(-1, (6, -1))

    def head(self, x: Tensor, time: Tensor, shape: Sequence[int], layout: WanLayout) -> Tensor:
        grid = self.grid(shape)
        shift, scale = (self.head_modulation + time[:, :, None]).unbind(2)
        x = self.proj_out(ops.norm_modulate(x, scale, shift, eps=self.config.eps, index=layout.timestep_index, out=x))
        x = layout.sequence.gather(x, math.prod(grid))
        x = x.reshape(len(x), *grid, *self.config.patch_size, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
        return x.reshape(len(x), -1, *shape[2:]).float()

    def resized(self, stored: Shapes) -> "WanDiT":
        width, *patch = stored.shape("patch_embedding.weight")
        volume = math.prod(self.config.patch_size)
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
            "pos_embed_seq_len": stored.shape("image_positions")[-2] if stored.has("image_positions") else None,
        }
        return WanDiT(dataclasses.replace(self.config, **sizes))

    def activation_values(self, tokens: int, branches: int, steps: int) -> int:
        config = self.config
        image_len = config.pos_embed_seq_len or CLIP_LEN * bool(config.image_dim)
        keys_values = 2 * (config.num_layers + 1) * (TEXT_LEN + image_len) * self.width
        return tokens * max(6 * self.width, 4 * self.width + config.ffn_dim) + branches * keys_values
