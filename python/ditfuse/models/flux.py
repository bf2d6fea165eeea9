"""The FLUX.1 and FLUX.2 transformers: double blocks, then single ones."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .context import Context
from .layers import Linear, Mlp, grid_positions, silu_, swiglu_, timestep_features
from .loading import LoadSpec, Shapes, key_maps, read_config
from .mmdit import DIFFUSERS_NAMES, FP32_NAMES, BlockConfig, MMDiT, MMDiTCond


@dataclass(frozen=True)
class FluxConfig:
    num_attention_heads: int = 24
    attention_head_dim: int = 128
    num_layers: int = 19
    num_single_layers: int = 38
    in_channels: int = 64
    joint_attention_dim: int = 4096
    pooled_projection_dim: int = 768
    guidance_embeds: bool = False
    axes_dims_rope: tuple[int, ...] = (16, 56, 56)

    @staticmethod
    def read(values: Mapping[str, Any]) -> "FluxConfig":
        return read_config(FluxConfig, values, patch_size=1)


@dataclass(frozen=True)
class Flux2Config:
    num_attention_heads: int = 48
    attention_head_dim: int = 128
    num_layers: int = 8
    num_single_layers: int = 48
    in_channels: int = 128
    joint_attention_dim: int = 15360
    guidance_embeds: bool = True
    axes_dims_rope: tuple[int, ...] = (32, 32, 32, 32)
    timestep_guidance_channels: int = 256
    mlp_ratio: float = 3.0
    rope_theta: float = 2000
    eps: float = 1e-6

    @staticmethod
    def read(values: Mapping[str, Any]) -> "Flux2Config":
        return read_config(Flux2Config, values, patch_size=1)


_AUTHORS_NAMES = {
    "double_blocks": "double_blocks",
    "single_blocks": "single_blocks",
    **{
        f"{ours}.{part}": word.format(theirs)
        for ours, theirs in (("image", "img"), ("text", "txt"))
        for part, word in (
            ("modulation", "{}_mod.lin"),
            ("qkv", "{}_attn.qkv"),
            ("out", "{}_attn.proj"),
            ("q_weight", "{}_attn.norm.query_norm.weight"),
            ("k_weight", "{}_attn.norm.key_norm.weight"),
            ("mlp", "{}_mlp"),
        )
    },
    "up": "0",
    "down": "2",
    "modulation": "modulation.lin",
    "qkv_up": "linear1",
    "out_down": "linear2",
    "q_weight": "norm.query_norm.weight",
    "k_weight": "norm.key_norm.weight",
    "image_embedding": "img_in",
    "text_embedding": "txt_in",
    **{
        f"{ours}_embedding.{part}": f"{theirs}_in.{word}"
        for ours, theirs in (("time", "time"), ("guidance", "guidance"), ("pooled", "vector"))
        for part, word in (("up", "in_layer"), ("down", "out_layer"))
    },
    "image_modulation": "double_stream_modulation_img.lin",
    "text_modulation": "double_stream_modulation_txt.lin",
    "single_modulation": "single_stream_modulation.lin",
    # They put the shift before the scale.
    "head_modulation": "final_layer.adaLN_modulation.1#1 final_layer.adaLN_modulation.1#0",
    "proj_out": "final_layer.linear",
}


def _load_spec(embedders: str, own: dict[str, str]) -> LoadSpec:
    words = DIFFUSERS_NAMES | {"image_embedding": "x_embedder", "text_embedding": "context_embedder"}
    words |= {"image.mlp": "ff", "text.mlp": "ff_context", **own}
    for ours, theirs in (("time", "timestep"), ("guidance", "guidance"), ("pooled", "text")):
        words[f"{ours}_embedding.up"] = f"{embedders}.{theirs}_embedder.linear_1"
        words[f"{ours}_embedding.down"] = f"{embedders}.{theirs}_embedder.linear_2"
    return LoadSpec(key_maps({ours: (word, _AUTHORS_NAMES[ours]) for ours, word in words.items()}), fp32=FP32_NAMES)


def _stored_sizes(stored: Shapes) -> dict[str, Any]:
    width, channels = stored.shape("image_embedding.weight")
    return {
        "num_attention_heads": width // stored.shape("double_blocks.0.text.q_weight")[0],
        "num_layers": stored.depth("double_blocks"),
        "num_single_layers": stored.depth("single_blocks"),
        "in_channels": channels,
        "joint_attention_dim": stored.shape("text_embedding.weight")[1],
        "guidance_embeds": stored.has("guidance_embedding.up.weight"),
    }


class FluxDiT(MMDiT):
    load_spec = _load_spec(
        "time_text_embed",
        {
            "image.modulation": "norm1.linear",
            "text.modulation": "norm1_context.linear",
            "modulation": "norm.linear",
            "qkv_up": "attn.to_q attn.to_k attn.to_v" + 4 * " proj_mlp",
            "out_down": "proj_out",
        },
    )

    def __init__(self, config: FluxConfig) -> None:
        block = BlockConfig(config.num_attention_heads, config.attention_head_dim)
        depths = config.num_layers, config.num_single_layers
        super().__init__(block, depths, config.in_channels, config.joint_attention_dim)
        self.config = config
        self.axes_dim = config.axes_dims_rope
        self.pooled_embedding = Mlp(config.pooled_projection_dim, self.width, self.width, silu_)
        self.guidance_embedding = Mlp(256, self.width, self.width, silu_) if config.guidance_embeds else None

    def resized(self, stored: Shapes) -> "FluxDiT":
        pooled = stored.shape("pooled_embedding.up.weight")[1]
        return FluxDiT(dataclasses.replace(self.config, pooled_projection_dim=pooled, **_stored_sizes(stored)))

    def embed_vector(self, cond: MMDiTCond) -> Tensor:
        assert cond.pooled is not None
        return self.pooled_embedding(cond.pooled.float()) + _embed_guidance(self.guidance_embedding, cond)

    def positions(self, text_len: int, grids: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        images = [grid_positions([n], range(rows), range(columns)) for n, (rows, columns) in enumerate(grids)]
        return grid_positions([0] * text_len, [0], [0]), torch.cat(images)


class Flux2DiT(MMDiT):
    load_spec = _load_spec(
        "time_guidance_embed",
        {
            "up": "linear_in",
            "down": "linear_out",
            "qkv_up": "attn.to_qkv_mlp_proj",
            "out_down": "attn.to_out",
            "image_modulation": "double_stream_modulation_img.linear",
            "text_modulation": "double_stream_modulation_txt.linear",
            "single_modulation": "single_stream_modulation.linear",
        },
    )

    patch = 1  # Its VAE's latents are patches already.

    def __init__(self, config: Flux2Config) -> None:
        sizes = config.num_attention_heads, config.attention_head_dim, config.mlp_ratio
        block = BlockConfig(*sizes, swiglu_, bias=False, own_modulation=False, eps=config.eps)
        depths = config.num_layers, config.num_single_layers
        features = config.timestep_guidance_channels
        super().__init__(block, depths, config.in_channels, config.joint_attention_dim, features)
        self.config = config
        self.axes_dim = config.axes_dims_rope
        self.theta = config.rope_theta
        width = self.width
        self.guidance_embedding = Mlp(features, width, width, silu_, bias=False) if config.guidance_embeds else None
        self.text_modulation = Linear(width, 6 * width, False)
        self.image_modulation = Linear(width, 6 * width, False)
        self.single_modulation = Linear(width, 3 * width, False)

    def resized(self, stored: Shapes) -> "Flux2DiT":
        width, hidden = stored.shape("double_blocks.0.text.mlp.down.weight")
        # A little over, so that rounding down finds the size again.
        return Flux2DiT(dataclasses.replace(self.config, mlp_ratio=(hidden + 0.5) / width, **_stored_sizes(stored)))

    def embed_vector(self, cond: MMDiTCond) -> Tensor | float:
        return _embed_guidance(self.guidance_embedding, cond)

    def block_times(self, time: Tensor, ctx: Context) -> tuple[Tensor, ...]:
        layers = self.text_modulation, self.image_modulation, self.single_modulation
        return tuple(ctx.per_step(layer, time) for layer in layers)

    def positions(self, text_len: int, grids: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        images = [grid_positions([10 * n], range(rows), range(columns), [0]) for n, (rows, columns) in enumerate(grids)]
        return grid_positions([0], [0], [0], range(text_len)), torch.cat(images)


def _embed_guidance(embedding: Mlp | None, cond: MMDiTCond) -> Tensor | float:
    if embedding is None or cond.guidance is None:
        return 0.0
    return embedding(timestep_features(cond.guidance * 1000, embedding.up.in_features))
