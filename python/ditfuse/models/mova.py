"""MOVA: a Wan video tower and a Wan audio tower, which read each other through a bridge before each block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .context import Context, TokenSequence
from .layers import Linear, NormAcrossHeads, Rope, grid_positions, ones, rope_table
from .loading import LoadSpec, read_config, same_names
from .splits import Heads, inputs, outputs
from .wan import WanCond, WanDiT, WanLayout

EPS = 1e-6


@dataclass(frozen=True)
class BridgeConfig:
    visual_layers: int = 40
    audio_layers: int = 30
    visual_hidden_dim: int = 5120
    audio_hidden_dim: int = 1536
    head_dim: int = 128
    audio_fps: float = 50.0

    @staticmethod
    def read(values: Mapping[str, Any]) -> "BridgeConfig":
        off = dict.fromkeys(("apply_first_frame_bias_in_rope", "pooled_adaln", "trainable_condition_scale"), False)
        return read_config(BridgeConfig, values, interaction_strategy="full", apply_cross_rope=True, **off)


class MovaLayout(NamedTuple):
    """The video's tokens may be spread over ranks. The audio's are few, and every rank has them all."""

    video: WanLayout
    audio: WanLayout
    video_clock: Rope
    audio_clock: Rope


class Conditioner(nn.Module):
    """One direction of the bridge: what a stream reads from the other."""

    def __init__(self, width: int, other_width: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.y_norm = nn.LayerNorm(other_width)
        self.q = Linear(width, width)
        self.kv = Linear(other_width, 2 * width)
        self.out = Linear(width, width)
        self.q_weight = ones(width)
        self.k_weight = ones(width)
        self.norm = NormAcrossHeads(width, EPS)
        heads = Heads(width // head_dim, head_dim)
        self.splits = {
            "q": outputs(heads),
            "kv": outputs(heads, heads),
            "q_weight": outputs(heads),
            "k_weight": outputs(heads),
            "out": inputs(heads),
        }

    def forward(self, x: Tensor, other: Tensor, clock: Rope, other_clock: Rope, others: TokenSequence) -> Tensor:
        other = ops.norm_modulate(other, weight=self.y_norm.weight, bias=self.y_norm.bias, eps=EPS)
        q = self.q(x).unflatten(-1, (-1, self.head_dim))
        k, v = self.kv(other).unflatten(-1, (2, -1, self.head_dim)).unbind(2)
        for heads, weight, rope in ((q, self.q_weight, clock), (k, self.k_weight, other_clock)):
            self.norm(heads.flatten(2), weight)
            ops.rope(heads, *rope, interleaved=False, out=heads)
        return self.out(others.cross_attention(q, k, v).flatten(2))


class BridgeLayer(nn.Module):
    def __init__(self, config: BridgeConfig) -> None:
        super().__init__()
        self.to_video = Conditioner(config.visual_hidden_dim, config.audio_hidden_dim, config.head_dim)
        self.to_audio = Conditioner(config.audio_hidden_dim, config.visual_hidden_dim, config.head_dim)

    def forward(self, video: Tensor, audio: Tensor, layout: MovaLayout) -> None:
        from_audio = self.to_video(video, audio, layout.video_clock, layout.audio_clock, layout.audio.sequence)
        from_video = self.to_audio(audio, video, layout.audio_clock, layout.video_clock, layout.video.sequence)
        video += from_audio
        audio += from_video


def _authors_keys(name: str) -> list[str]:
    """The checkpoint has a list for each direction. One list of pairs can be streamed in the order it runs."""
    _, layer, direction, part, *ending = name.split(".")
    prefix = f"{'audio_to_video' if direction == 'to_video' else 'video_to_audio'}_conditioners.{layer}"
    inner = {"q": "q", "kv": "k v", "out": "o", "q_weight": "norm_q", "k_weight": "norm_k"}
    words = ["inner." + word for word in inner[part].split()] if part in inner else [part]
    return [".".join((prefix, word, *(ending or ["weight"]))) for word in words]


class Bridge(nn.Module):
    load_spec = LoadSpec((same_names, _authors_keys), fp32="y_norm")

    def __init__(self, config: BridgeConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(BridgeLayer(config) for _ in range(min(config.visual_layers, config.audio_layers)))


class MovaCond(NamedTuple):
    text: WanCond
    latent_fps: float  # the video's latent frames in a second


class MovaDiT(NamedTuple):
    """The three networks as one model. They are placed apart, since the video tower is one of two experts."""

    video: WanDiT
    audio: WanDiT
    bridge: Bridge

    @torch.no_grad()
    def velocities(
        self, latents: Sequence[Tensor], timesteps: Sequence[Tensor], cond: MovaCond, ctx: Context
    ) -> tuple[Tensor, Tensor]:
        """Latents and timesteps are the video's and the audio's, whose latents are [B, C, L]."""
        video, audio, bridge = self
        frames = latents[0]
        sound = latents[1][..., None, None]  # Sound is a video whose frames are single points.
        layout = ctx.once("layout", self.layout, frames, sound, cond, ctx)
        video_cond = ctx.once(video, video.embed_cond, cond.text)
        audio_cond = ctx.once(audio, audio.embed_cond, cond.text)
        x = video.embed_patches(frames, layout.video).to(video_cond.text.dtype)
        y = audio.embed_patches(sound, layout.audio).to(audio_cond.text.dtype)
        video_time, video_block_time = video.embed_time(timesteps[0], layout.video)
        audio_time, audio_block_time = audio.embed_time(timesteps[1], layout.audio)
        for layer in ctx.run_blocks(range(len(video.blocks)), x, y):
            if layer < len(bridge.layers):
                bridge.layers[layer](x, y, layout)
                audio.blocks[layer](y, audio_block_time, audio_cond, layout.audio, ctx)
            video.blocks[layer](x, video_block_time, video_cond, layout.video, ctx)
        x = video.head(x, video_time, frames.shape, layout.video)
        return x, audio.head(y, audio_time, sound.shape, layout.audio).flatten(2)

    def layout(self, frames: Tensor, sound: Tensor, cond: MovaCond, ctx: Context) -> MovaLayout:
        """Both streams are put on one clock, which ticks once for each of the audio's latents."""
        config = self.bridge.config
        video = self.video.layout(frames, cond.text, ctx)
        count, rows, columns = self.video.grid(frames.shape)
        ticks = grid_positions(range(sound.shape[2]))
        frame_ticks = grid_positions(frame * config.audio_fps / cond.latent_fps for frame in range(count))
        token_ticks = video.sequence.shard(frame_ticks.repeat_interleave(rows * columns, 0), 0)
        audio_rope = rope_table(ticks, [self.audio.config.attention_head_dim], sound.device)
        video_clock = rope_table(token_ticks, [config.head_dim], sound.device)
        audio_clock = rope_table(ticks, [config.head_dim], sound.device)
        return MovaLayout(video, WanLayout(TokenSequence(len(ticks)), audio_rope), video_clock, audio_clock)
