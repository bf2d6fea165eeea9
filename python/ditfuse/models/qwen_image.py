"""The Qwen-Image transformer: double blocks only."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .layers import grid_positions, ones
from .loading import LoadSpec, Shapes, key_maps, read_config
from .mmdit import DIFFUSERS_NAMES, FP32_NAMES, BlockConfig, MMDiT

# ComfyUI's files have no config, so an empty tensor of this name says that zero_cond_t is on.
ZERO_COND_T_MARK = "__index_timestep_zero__"


@dataclass(frozen=True)
class QwenImageConfig:
    num_attention_heads: int = 24
    attention_head_dim: int = 128
    num_layers: int = 60
    in_channels: int = 64
    joint_attention_dim: int = 3584
    axes_dims_rope: tuple[int, int, int] = (16, 56, 56)
    zero_cond_t: bool = False

    @staticmethod
    def read(values: Mapping[str, Any]) -> "QwenImageConfig":
        off = dict.fromkeys(("guidance_embeds", "use_additional_t_cond", "use_layer3d_rope"), False)
        return read_config(QwenImageConfig, values, patch_size=2, **off)


_NAMES = DIFFUSERS_NAMES | {
    "image_embedding": "img_in",
    "text_embedding": "txt_in",
    "text_weight": "txt_norm.weight",
    "image.modulation": "img_mod.1",
    "text.modulation": "txt_mod.1",
    "image.mlp": "img_mlp",
    "text.mlp": "txt_mlp",
}


class QwenImageDiT(MMDiT):
    # Its authors publish in diffusers' names.
    load_spec = LoadSpec(key_maps({ours: [word] for ours, word in _NAMES.items()}), ZERO_COND_T_MARK, fp32=FP32_NAMES)

    def __init__(self, config: QwenImageConfig) -> None:
        block = BlockConfig(config.num_attention_heads, config.attention_head_dim)
        super().__init__(block, (config.num_layers, 0), config.in_channels, config.joint_attention_dim)
        self.config = config
        self.axes_dim = config.axes_dims_rope
        self.zero_cond_t = config.zero_cond_t
        self.text_weight = ones(config.joint_attention_dim)

    def resized(self, stored: Shapes) -> "QwenImageDiT":
        width, channels = stored.shape("image_embedding.weight")
        sizes: dict[str, Any] = {
            "num_attention_heads": width // self.config.attention_head_dim,
            "num_layers": stored.depth("double_blocks"),
            "in_channels": channels,
            "joint_attention_dim": stored.shape("text_weight")[0],
            "zero_cond_t": self.config.zero_cond_t or stored.has(ZERO_COND_T_MARK),
        }
        return QwenImageDiT(dataclasses.replace(self.config, **sizes))

    def embed_text(self, text: Tensor) -> Tensor:
        return self.text_embedding(ops.norm_modulate(text, weight=self.text_weight, rms=True))

    def positions(self, text_len: int, grids: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Each image is centred on the origin, and the text runs along the diagonal from the widest one's edge."""
        centred = [[range(size // 2 - size, size // 2) for size in grid] for grid in grids]
        images = [grid_positions([n], rows, columns) for n, (rows, columns) in enumerate(centred)]
        edge = max(map(max, grids)) // 2
        return grid_positions(range(edge, edge + text_len)).expand(-1, 3), torch.cat(images)
