"""The Z-Image transformer: image and caption are refined apart, and then share every block."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .context import Context, DiT, Grid, TokenSequence
from .layers import Linear, Mlp, Rope, grid_positions, ones, rope_table, silu_, swiglu_, timestep_features
from .loading import LoadSpec, Shapes, key_maps, read_config
from .splits import Heads, inputs, outputs

TEXT_LEN = 512
QK_NORM_EPS = 1e-5  # The reference fixes it, whatever norm_eps is.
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
        return read_config(ZImageConfig, {**values, **lists}, **fixed)


class Layout(NamedTuple):
    sequence: TokenSequence
    rope: Rope


class ZImageBlock(nn.Module):
    def __init__(self, config: ZImageConfig, modulated: bool = True) -> None:
        super().__init__()
        self.config = config
        width = config.dim
        self.head_dim = width // config.n_heads
        self.modulation = Linear(min(width, TIME_WIDTH), 4 * width) if modulated else None
        self.qkv = Linear(width, 3 * width, False)
        self.out = Linear(width, width, False)
        self.q_weight = ones(self.head_dim)
        self.k_weight = ones(self.head_dim)
        self.ffn = Mlp(width, int(width / 3 * 8), width, swiglu_, bias=False)
        self.attention_norm1 = nn.RMSNorm(width)
        self.attention_norm2 = nn.RMSNorm(width)
        self.ffn_norm1 = nn.RMSNorm(width)
        self.ffn_norm2 = nn.RMSNorm(width)
        heads = Heads(config.n_heads, self.head_dim)
        self.splits = {"qkv": outputs(heads, heads, heads), "out": inputs(heads)}

    def forward(self, x: Tensor, time: Tensor | None, layout: Layout, ctx: Context) -> None:
        """x is [B, S, C] and is overwritten."""
        rms: dict[str, Any] = {"eps": self.config.norm_eps, "rms": True}
        scale = gate = ffn_scale = ffn_gate = None
        if time is not None:
            scale, gate, ffn_scale, ffn_gate = ctx.per_step(self.modulate, time).unbind(1)

        y = ops.norm_modulate(x, scale, weight=self.attention_norm1.weight, **rms, out=self.qkv.input_buffer(x))
        q, k, v = self.qkv(y).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        del y
        ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, *layout.rope, eps=QK_NORM_EPS, out=(q, k))
        y = layout.sequence.attention(q, k, v).flatten(2)
        del q, k, v
        y = self.out(y)
        ops.norm_modulate(y, weight=self.attention_norm2.weight, **rms, out=y)

        z = self.ffn.up.input_buffer(y, spare=y)
        ops.residual_norm_modulate(x, y, gate, ffn_scale, weight=self.ffn_norm1.weight, **rms, out=(z, x))
        ops.norm_modulate(self.ffn(z), weight=self.ffn_norm2.weight, **rms, out=y)
        ops.gated_residual(x, y, ffn_gate, out=x)

    def modulate(self, time: Tensor) -> Tensor:
        assert self.modulation is not None
        table = self.modulation(time).float().unflatten(-1, (4, -1))
        table[:, 1::2].tanh_()  # the gates
        return table


# Its authors publish in diffusers' names. The second are ComfyUI's.
_NAMES = {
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


class ZImageDiT(DiT):
    # Some ComfyUI files keep a final norm from the Lumina model, which does not read it either.
    load_spec = LoadSpec(key_maps(_NAMES), unused=r"norm_final\.weight", fp32="time_embedding|image_embedding")

    def __init__(self, config: ZImageConfig) -> None:
        super().__init__()
        self.config = config
        self.heads = config.n_heads
        self.width = width = config.dim
        self.image_embedding = Linear(4 * config.in_channels, width)
        self.caption_embedding = Linear(config.cap_feat_dim, width)
        self.caption_weight = ones(config.cap_feat_dim)
        self.x_pad_token = nn.Parameter(torch.zeros(1, width))
        self.cap_pad_token = nn.Parameter(torch.zeros(1, width))
        self.time_embedding = Mlp(256, 1024, min(width, TIME_WIDTH), silu_)
        self.context_refiner = nn.ModuleList(ZImageBlock(config, False) for _ in range(config.n_refiner_layers))
        self.noise_refiner = nn.ModuleList(ZImageBlock(config) for _ in range(config.n_refiner_layers))
        self.layers = nn.ModuleList(ZImageBlock(config) for _ in range(config.n_layers))
        self.head_modulation = Linear(min(width, TIME_WIDTH), width)
        self.proj_out = Linear(width, 4 * config.in_channels)

    @torch.no_grad()
    def forward(self, latents: Tensor, timestep: Tensor, cond: Tensor, ctx: Context) -> Tensor:
        """`cond` is the caption, [B, L, cap_feat_dim], in the model's dtype."""
        batch, channels, height, width = latents.shape
        image_layout, caption_layout, layout = ctx.once("layouts", self.layouts, latents, cond.shape[1], ctx)
        sequence = layout.sequence
        caption = sequence.shard(ctx.once("caption", self.refine_caption, cond, caption_layout, ctx))
        # The network counts time the other way, and so predicts the opposite of the velocity.
        features = timestep_features((1000 - ctx.timesteps(timestep)) / 1000 * self.config.t_scale, 256)
        time = self.time_embedding(features).to(cond.dtype)

        patches = latents.view(batch, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 3, 5, 1)
        image = self.image_embedding(patches.flatten(3).flatten(1, 2)).to(cond.dtype)
        image = sequence.shard(_filled(image, self.x_pad_token))
        for block in self.noise_refiner:
            block(image, time, image_layout, ctx)

        x = torch.cat((image, caption), 1)
        image = x[:, : image.shape[1]]
        for block in ctx.run_blocks(self.layers, image):
            block(x, time, layout, ctx)

        x = self.proj_out(ops.norm_modulate(image, ctx.per_step(self.head_modulation, nn.functional.silu(time))))
        x = sequence.gather(x, sequence.lengths[0])[:, : height * width // 4]
        return -x.reshape(patches.shape).permute(0, 5, 1, 3, 2, 4).reshape(latents.shape).float()

    def layouts(self, latents: Tensor, text_len: int, ctx: Context) -> tuple[Layout, Layout, Layout]:
        """For the image alone, the caption alone, and both."""
        text_len += -text_len % SEGMENT_MULTIPLE
        rows, columns = (size // 2 for size in latents.shape[2:])
        filler = grid_positions([0] * (-rows * columns % SEGMENT_MULTIPLE), [0], [0])
        image = torch.cat((grid_positions([text_len + 1], range(rows), range(columns)), filler))
        caption = grid_positions(range(1, text_len + 1), [0], [0])
        grid = Grid(0, (1, rows, columns))
        both = ctx.sequence(len(image), text_len, grid=grid)

        def rope(*positions: Tensor) -> Rope:
            return rope_table(torch.cat(positions), self.config.axes_dims, latents.device, self.config.rope_theta)

        return (
            Layout(ctx.sequence(len(image), grid=grid), rope(both.shard(image, 0))),
            Layout(TokenSequence(text_len), rope(caption)),  # It is short, so every rank refines all of it.
            Layout(both, rope(both.shard(image, 0), both.shard(caption, 0))),
        )

    def refine_caption(self, caption: Tensor, layout: Layout, ctx: Context) -> Tensor:
        x = ops.norm_modulate(caption, weight=self.caption_weight, eps=self.config.norm_eps, rms=True)
        x = _filled(self.caption_embedding(x), self.cap_pad_token)
        for block in self.context_refiner:
            block(x, None, layout, ctx)
        return x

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

    def activation_values(self, tokens: int, branches: int, steps: int) -> int:
        cached = TEXT_LEN + 8 * steps * (len(self.noise_refiner) + len(self.layers))
        return (12 * (tokens + TEXT_LEN) + branches * cached) * self.width


def _filled(x: Tensor, token: Tensor) -> Tensor:
    return torch.cat((x, token.expand(len(x), -x.shape[1] % SEGMENT_MULTIPLE, -1)), 1)
