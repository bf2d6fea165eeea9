"""The Qwen-Image transformer: double blocks only."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import ops
from .embeddings import Rotation, axis_rotation, grid_rotation, joined
from .joint import DIFFUSERS_NAMES, JointDiT, Style
from .layers import Shapes, configured


@dataclass(frozen=True)
class QwenImageConfig:
    num_attention_heads: int = 24
    attention_head_dim: int = 128
    num_layers: int = 60
    in_channels: int = 64
    joint_attention_dim: int = 3584
    axes_dims_rope: tuple[int, int, int] = (16, 56, 56)

    @staticmethod
    def read(values: Mapping[str, Any]) -> "QwenImageConfig":
        off = dict.fromkeys(("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope"), False)
        return configured(QwenImageConfig, values, patch_size=2, **off)


_NAMES = DIFFUSERS_NAMES | {
    "image_embedding": "img_in",
    "text_embedding": "txt_in",
    "text_weight": "txt_norm.weight",
    "image.modulation": "img_mod.1",
    "text.modulation": "txt_mod.1",
    "image.mlp": "img_mlp",
    "text.mlp": "txt_mlp",
}


class QwenImageDiT(JointDiT):
    # Its authors publish in diffusers' names.
    checkpoint_names: ClassVar = {ours: (word,) for ours, word in _NAMES.items()}

    def __init__(self, config: QwenImageConfig) -> None:
        style = Style(config.num_attention_heads, config.attention_head_dim)
        super().__init__(style, (config.num_layers, 0), config.in_channels, config.joint_attention_dim, patch=2)
        self.config, self.text_weight = config, nn.Parameter(torch.ones(config.joint_attention_dim))

    def resized(self, stored: Shapes) -> "QwenImageDiT":
        width, channels = stored.shape("image_embedding.weight")
        sizes: dict[str, Any] = {
            "num_attention_heads": width // self.style.head_size,
            "num_layers": stored.depth("double_blocks"),
            "in_channels": channels,
            "joint_attention_dim": stored.shape("text_weight")[0],
        }
        return QwenImageDiT(dataclasses.replace(self.config, **sizes))

    def embed_text(self, states: Tensor) -> Tensor:
        return self.text_embedding(ops.norm_modulate(states, weight=self.text_weight, rms=True))

    def rotations(self, words: int, rows: int, columns: int, device: torch.device) -> tuple[Rotation, Rotation]:
        """The image is centred on the origin, and the text runs along the diagonal from its edge."""
        widths, edge = self.config.axes_dims_rope, max(rows, columns) // 2
        text = joined((axis_rotation(range(edge, edge + words), width, device) for width in widths), 1)
        centred = [range(size // 2 - size, size // 2) for size in (rows, columns)]
        return text, grid_rotation([[0], *centred], widths, device)
