"""The FLUX.1 and FLUX.2 transformers: double blocks, then single ones."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .embeddings import Rotation, grid_rotation, timestep_features
from .joint import DIFFUSERS_NAMES, JointDiT, JointText, Style
from .layers import Linear, Mlp, Shapes, configured, silu_, swiglu_
from .shortcuts import Time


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
        return configured(FluxConfig, values, patch_size=1)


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
        return configured(Flux2Config, values, patch_size=1)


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


def _names(embedders: str, own: dict[str, str]) -> dict[str, tuple[str, str]]:
    words = DIFFUSERS_NAMES | {"image_embedding": "x_embedder", "text_embedding": "context_embedder"}
    words |= {"image.mlp": "ff", "text.mlp": "ff_context", **own}
    for ours, theirs in (("time", "timestep"), ("guidance", "guidance"), ("pooled", "text")):
        words[f"{ours}_embedding.up"] = f"{embedders}.{theirs}_embedder.linear_1"
        words[f"{ours}_embedding.down"] = f"{embedders}.{theirs}_embedder.linear_2"
    return {ours: (word, _AUTHORS_NAMES[ours]) for ours, word in words.items()}


def _stored_sizes(stored: Shapes) -> dict[str, Any]:
    (width, channels), (head,) = stored.shape("image_embedding.weight"), stored.shape("double_blocks.0.text.q_weight")
    return {
        "num_attention_heads": width // head,
        "num_layers": stored.depth("double_blocks"),
        "num_single_layers": stored.depth("single_blocks"),
        "in_channels": channels,
        "joint_attention_dim": stored.shape("text_embedding.weight")[1],
        "guidance_embeds": stored.has("guidance_embedding.up.weight"),
    }


class FluxDiT(JointDiT):
    checkpoint_names: ClassVar = _names(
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
        style, depths = (
            Style(config.num_attention_heads, config.attention_head_dim),
            (config.num_layers, config.num_single_layers),
        )
        super().__init__(style, depths, config.in_channels, config.joint_attention_dim, patch=2)
        self.config, width = config, style.width
        self.pooled_embedding = Mlp(config.pooled_projection_dim, width, width, silu_)
        self.guidance_embedding = Mlp(self.features, width, width, silu_) if config.guidance_embeds else None

    def resized(self, stored: Shapes) -> "FluxDiT":
        pooled = stored.shape("pooled_embedding.up.weight")[1]
        return FluxDiT(dataclasses.replace(self.config, pooled_projection_dim=pooled, **_stored_sizes(stored)))

    def time_offset(self, text: JointText) -> Tensor:
        assert text.pooled is not None
        return self.pooled_embedding(text.pooled.float()) + _guidance(self.guidance_embedding, text)

    def rotations(self, words: int, rows: int, columns: int, device: torch.device) -> tuple[Rotation, Rotation]:
        axes: list[Any] = [[[0] * words, [0], [0]], [[0], range(rows), range(columns)]]
        text, image = (grid_rotation(positions, self.config.axes_dims_rope, device) for positions in axes)
        return text, image


class Flux2DiT(JointDiT):
    checkpoint_names: ClassVar = _names(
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

    def __init__(self, config: Flux2Config) -> None:
        heads, features = (config.num_attention_heads, config.attention_head_dim), config.timestep_guidance_channels
        style = Style(*heads, config.mlp_ratio, swiglu_, bias=False, own_modulation=False, eps=config.eps)
        depths = config.num_layers, config.num_single_layers
        super().__init__(style, depths, config.in_channels, config.joint_attention_dim, 1, features)
        self.config, width = config, style.width
        self.guidance_embedding = Mlp(features, width, width, silu_, bias=False) if config.guidance_embeds else None
        self.text_modulation, self.image_modulation = Linear(width, 6 * width, False), Linear(width, 6 * width, False)
        self.single_modulation = Linear(width, 3 * width, False)

    def resized(self, stored: Shapes) -> "Flux2DiT":
        width, hidden = stored.shape("double_blocks.0.text.mlp.down.weight")
        # A little over, so that rounding down finds the size again.
        return Flux2DiT(dataclasses.replace(self.config, mlp_ratio=(hidden + 0.5) / width, **_stored_sizes(stored)))

    def time_offset(self, text: JointText) -> Tensor | float:
        return _guidance(self.guidance_embedding, text)

    def block_times(self, time: Time) -> tuple[Time, ...]:
        return time.then(self.text_modulation), time.then(self.image_modulation), time.then(self.single_modulation)

    def rotations(self, words: int, rows: int, columns: int, device: torch.device) -> tuple[Rotation, Rotation]:
        axes: list[Any] = [[[0], [0], [0], range(words)], [[0], range(rows), range(columns), [0]]]
        widths, base = self.config.axes_dims_rope, self.config.rope_theta
        text, image = (grid_rotation(positions, widths, device, base) for positions in axes)
        return text, image


def _guidance(embedding: Mlp | None, text: JointText) -> Tensor | float:
    if embedding is None or text.guidance is None:
        return 0.0
    return embedding(timestep_features(text.guidance * 1000, embedding.up.in_features))
