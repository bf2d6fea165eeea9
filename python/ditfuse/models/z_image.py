"""The Z-Image transformer: image and caption are refined apart, and then share every block."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .embeddings import Rotation, grid_rotation, joined, timestep_features
from .layers import Linear, Mlp, Shapes, configured, silu_, swiglu_
from .shortcuts import NO_SHORTCUTS, Shortcuts, Time
from .tokens import Grid, Split, Tokens

# Each segment is filled up to a multiple of this with a learnt token, which is attended to.
SEGMENT_MULTIPLE = 32
TIME_WIDTH = 256


@dataclass(frozen=True)
class ZImageConfig:
    dim: int = 3840
    n_heads: int = 30
    n_layers: int = 30
    n_refiner_layers: int = 2
    in_channels: int = 16
    cap_feat_dim: int = 2560
    axes_dims: tuple[int, int, int] = (32, 48, 48)
    rope_theta: float = 256.0
    t_scale: float = 1000.0
    norm_eps: float = 1e-5

    @staticmethod
    def read(values: Mapping[str, Any]) -> "ZImageConfig":
        lists = {key: list(values[key]) for key in ("all_patch_size", "all_f_patch_size") if key in values}
        fixed = {"all_patch_size": [2], "all_f_patch_size": [1], "qk_norm": True, "siglip_feat_dim": None}
        return configured(ZImageConfig, {**values, **lists}, **fixed)


@dataclass
class Caption:
    """One prompt's encoding, and what the model derives from it on the first step."""

    states: Tensor  # [B, L, cap_feat_dim], in the model's dtype
    refined: Tensor | None = None


class Positions(NamedTuple):
    tokens: Tokens
    rotation: Rotation


class ZImageLayout(NamedTuple):
    image: Positions
    caption: Positions
    both: Positions


class ZImageBlock(nn.Module):
    compilable = ("_projected", "_finish")

    def __init__(self, config: ZImageConfig, modulated: bool = True) -> None:
        super().__init__()
        self.heads, self.eps, width = config.n_heads, config.norm_eps, config.dim
        self.modulation = Linear(min(width, TIME_WIDTH), 4 * width) if modulated else None
        self.qkv, self.out = Linear(width, 3 * width, False), Linear(width, width, False)
        self.q_weight, self.k_weight = (nn.Parameter(torch.ones(width // self.heads)) for _ in "qk")
        self.ffn = Mlp(width, int(width / 3 * 8), width, swiglu_, bias=False)
        self.attention_norm1, self.attention_norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.ffn_norm1, self.ffn_norm2 = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x: Tensor, time: Time | None, positions: Positions) -> None:
        """x is [B, S, C] and is overwritten."""
        scale, *rest = [None] * 4 if time is None else time.then(self._table).now().unbind(1)
        q, k, v = self._projected(x, scale, positions.rotation).unbind(2)
        y = positions.tokens.attention(q, k, v).flatten(2)
        del q, k, v
        self._finish(x, y, *rest)

    def _table(self, time: Tensor) -> Tensor:
        assert self.modulation is not None
        table = self.modulation(time).float().unflatten(-1, (4, -1))
        table[:, 1::2].tanh_()  # the gates
        return table

    def _projected(self, x: Tensor, scale: Tensor | None, rotation: Rotation) -> Tensor:
        weight = self.attention_norm1.weight
        y = ops.norm_modulate(x, scale, weight=weight, eps=self.eps, rms=True, out=self.qkv.fp8_input(x))
        qkv = self.qkv(y).unflatten(-1, (3, self.heads, -1))
        q, k, _ = qkv.unbind(2)
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, *rotation, eps=1e-5, out=(q, k))
        return qkv

    def _finish(self, x: Tensor, y: Tensor, gate: Tensor | None, scale: Tensor | None, ffn_gate: Tensor | None) -> None:
        rms: dict[str, Any] = {"eps": self.eps, "rms": True}
        ops.norm_modulate(self.out(y), weight=self.attention_norm2.weight, **rms, out=y)
        z = self.ffn.up.fp8_input(y) or y
        ops.residual_norm_modulate(x, y, gate, scale, weight=self.ffn_norm1.weight, **rms, out=(z, x))
        ops.norm_modulate(self.ffn(z), weight=self.ffn_norm2.weight, **rms, out=y)
        ops.gated_residual(x, y, ffn_gate, out=x)


class ZImageDiT(nn.Module):
    # Its authors publish in diffusers' names. The second are ComfyUI's.
    checkpoint_names: ClassVar[dict[str, tuple[str, str]]] = {
        "qkv": ("attention.to_q attention.to_k attention.to_v", "attention.qkv"),
        "out": ("attention.to_out.0", "attention.out"),
        "q_weight": ("attention.norm_q.weight", "attention.q_norm.weight"),
        "k_weight": ("attention.norm_k.weight", "attention.k_norm.weight"),
        "ffn.up": ("feed_forward.w1 feed_forward.w3",) * 2,
        "ffn.down": ("feed_forward.w2",) * 2,
        "modulation": ("adaLN_modulation.0",) * 2,
        "image_embedding": ("all_x_embedder.2-1", "x_embedder"),
        "caption_weight": ("cap_embedder.0.weight",) * 2,
        "caption_embedding": ("cap_embedder.1",) * 2,
        "time_embedding.up": ("t_embedder.mlp.0",) * 2,
        "time_embedding.down": ("t_embedder.mlp.2",) * 2,
        "head_modulation": ("all_final_layer.2-1.adaLN_modulation.1", "final_layer.adaLN_modulation.1"),
        "proj_out": ("all_final_layer.2-1.linear", "final_layer.linear"),
    }
    # Some ComfyUI files keep this from the Lumina model, which does not read it either.
    unused_names = r"norm_final\.weight"
    fp32_names = "time_embedding|image_embedding"

    def __init__(self, config: ZImageConfig) -> None:
        super().__init__()
        self.config, self.heads, self.width = config, config.n_heads, config.dim
        width, patch, time = config.dim, 4 * config.in_channels, min(config.dim, TIME_WIDTH)
        self.image_embedding, self.caption_embedding = Linear(patch, width), Linear(config.cap_feat_dim, width)
        self.caption_weight = nn.Parameter(torch.ones(config.cap_feat_dim))
        self.x_pad_token, self.cap_pad_token = nn.Parameter(torch.zeros(1, width)), nn.Parameter(torch.zeros(1, width))
        self.time_embedding = Mlp(256, 1024, time, silu_)
        self.context_refiner = nn.ModuleList(ZImageBlock(config, False) for _ in range(config.n_refiner_layers))
        self.noise_refiner = nn.ModuleList(ZImageBlock(config) for _ in range(config.n_refiner_layers))
        self.layers = nn.ModuleList(ZImageBlock(config) for _ in range(config.n_layers))
        self.head_modulation, self.proj_out = Linear(time, width), Linear(width, patch)

    def resized(self, stored: Shapes) -> "ZImageDiT":
        width, patch = stored.shape("image_embedding.weight")
        sizes: dict[str, Any] = {
            "dim": width,
            "n_heads": width // sum(self.config.axes_dims),
            "n_layers": stored.depth("layers"),
            "n_refiner_layers": stored.depth("noise_refiner"),
            "in_channels": patch // 4,
            "cap_feat_dim": stored.shape("caption_weight")[0],
        }
        return ZImageDiT(dataclasses.replace(self.config, **sizes))

    def layout(self, shape: Sequence[int], words: int, device: torch.device, split: Split = Tokens) -> ZImageLayout:
        def rotation(*axes: Sequence[int]) -> Rotation:
            return grid_rotation(axes, self.config.axes_dims, device, self.config.rope_theta)

        words, rows, columns = words + -words % SEGMENT_MULTIPLE, shape[2] // 2, shape[3] // 2
        filler = [0] * (-rows * columns % SEGMENT_MULTIPLE)
        image = joined((rotation([words + 1], range(rows), range(columns)), rotation(filler, [0], [0])))
        caption, grid = rotation(range(1, words + 1), [0], [0]), Grid(0, (1, rows, columns))
        both = split(len(image[0]), words, grid=grid)
        shares = [(both.take(cos, 0), both.take(sin, 0)) for cos, sin in (image, caption)]
        # The caption is short and refined once, so every rank does the whole of it.
        return ZImageLayout(
            Positions(split(len(image[0]), grid=grid), shares[0]),
            Positions(Tokens(words), caption),
            Positions(both, joined(shares)),
        )

    def _refined(self, states: Tensor, positions: Positions) -> Tensor:
        x = ops.norm_modulate(states, weight=self.caption_weight, eps=self.config.norm_eps, rms=True)
        x = _filled(self.caption_embedding(x), self.cap_pad_token)
        for block in self.context_refiner:
            block(x, None, positions)
        return x

    def _embed_time(self, timesteps: Tensor) -> Tensor:
        """The network counts time the other way, and so predicts the opposite of the velocity."""
        time = self.time_embedding(timestep_features((1000 - timesteps) / 1000 * self.config.t_scale, 256))
        return time.to(self.caption_weight.dtype)

    def _head_scale(self, time: Tensor) -> Tensor:
        return self.head_modulation(nn.functional.silu(time))

    def _refined_image(self, patches: Tensor, time: Time, positions: Positions) -> Tensor:
        x = self.image_embedding(patches).to(self.caption_weight.dtype)
        x = positions.tokens.take(_filled(x, self.x_pad_token))
        for block in self.noise_refiner:
            block(x, time, positions)
        return x

    @torch.no_grad()
    def forward(
        self,
        latents: Tensor,
        timestep: Tensor,
        caption: Caption,
        layout: ZImageLayout,
        shortcuts: Shortcuts = NO_SHORTCUTS,
    ) -> Tensor:
        """The velocity of fp32 latents [B, C, H, W] at timestep [B], which runs from 1,000 to 0."""
        (batch, channels, height, width), tokens = latents.shape, layout.both.tokens
        if caption.refined is None:
            caption.refined = tokens.take(self._refined(caption.states, layout.caption))
        time = shortcuts.time(timestep, self._embed_time, self)
        grid = latents.view(batch, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 3, 5, 1)
        # The caption's length moves the whole image along one axis, which only filler tokens can tell.
        offset = tokens.lengths[1] if tokens.lengths[0] > height * width // 4 else None
        image = shortcuts.shared(lambda: self._refined_image(grid.flatten(3).flatten(1, 2), time, layout.image), offset)
        x = torch.cat((image, caption.refined), 1)
        pixels = x[:, : image.shape[1]]
        shortcuts.blocks(lambda layer: self.layers[layer](x, time, layout.both), len(self.layers), pixels)
        x = ops.norm_modulate(pixels, time.then(self._head_scale).now(), out=image)
        x = tokens.gather(self.proj_out(x), tokens.lengths[0])[:, : height * width // 4]
        return -x.reshape(grid.shape).permute(0, 5, 1, 3, 2, 4).reshape(latents.shape).float()


def _filled(x: Tensor, token: Tensor) -> Tensor:
    return torch.cat((x, token.expand(len(x), -x.shape[1] % SEGMENT_MULTIPLE, -1)), 1)
