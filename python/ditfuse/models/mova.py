"""MOVA: a Wan video tower and a Wan audio tower, which read each other through a bridge before each block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .embeddings import Rotation, axis_rotation
from .layers import Linear, configured
from .shortcuts import NO_SHORTCUTS, Shortcuts
from .tokens import Tokens
from .wan import WanDiT, WanLayout, WanText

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
        return configured(BridgeConfig, values, interaction_strategy="full", apply_cross_rope=True, **off)


class MovaLayout(NamedTuple):
    """The video's tokens may be spread over ranks. The audio's are few, and every rank has them all."""

    video: WanLayout
    audio: WanLayout
    video_clock: Rotation
    audio_clock: Rotation


class Conditioner(nn.Module):
    """One direction of the bridge: what a stream reads from the other."""

    def __init__(self, width: int, other_width: int, head_size: int) -> None:
        super().__init__()
        self.heads, self.y_norm = width // head_size, nn.LayerNorm(other_width)
        self.q, self.kv, self.out = Linear(width, width), Linear(other_width, 2 * width), Linear(width, width)
        self.q_weight, self.k_weight = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, other: Tensor, clock: Rotation, other_clock: Rotation, others: Tokens) -> Tensor:
        other = ops.norm_modulate(other, weight=self.y_norm.weight, bias=self.y_norm.bias, eps=EPS)
        q, (k, v) = (
            self.q(x).unflatten(-1, (self.heads, -1)),
            self.kv(other).unflatten(-1, (2, self.heads, -1)).unbind(2),
        )
        for rows, weight, rotation in ((q, self.q_weight, clock), (k, self.k_weight, other_clock)):
            flat = rows.flatten(2)
            ops.norm_modulate(flat, weight=weight, eps=EPS, rms=True, out=flat)
            ops.rope(rows, *rotation, interleaved=False, out=rows)
        return self.out(others.attended_by(q, k, v).flatten(2))


class BridgeLayer(nn.Module):
    def __init__(self, config: BridgeConfig) -> None:
        super().__init__()
        self.to_video = Conditioner(config.visual_hidden_dim, config.audio_hidden_dim, config.head_dim)
        self.to_audio = Conditioner(config.audio_hidden_dim, config.visual_hidden_dim, config.head_dim)

    def forward(self, video: Tensor, audio: Tensor, layout: MovaLayout) -> None:
        heard = self.to_video(video, audio, layout.video_clock, layout.audio_clock, layout.audio.tokens)
        seen = self.to_audio(audio, video, layout.audio_clock, layout.video_clock, layout.video.tokens)
        video += heard
        audio += seen


class Bridge(nn.Module):
    fp32_names = "y_norm"
    _WORDS: ClassVar = {"q": "q", "kv": "k v", "out": "o", "q_weight": "norm_q", "k_weight": "norm_k"}

    def __init__(self, config: BridgeConfig) -> None:
        super().__init__()
        self.config, depth = config, min(config.visual_layers, config.audio_layers)
        self.layers = nn.ModuleList(BridgeLayer(config) for _ in range(depth))
        self.other_spellings = [self._stored_names]

    def _stored_names(self, name: str) -> list[str]:
        """The checkpoint has a list for each direction. One list of pairs can be streamed in the order it runs."""
        _, layer, direction, part, *ending = name.split(".")
        prefix = f"{'audio_to_video' if direction == 'to_video' else 'video_to_audio'}_conditioners.{layer}"
        words = ["inner." + word for word in self._WORDS[part].split()] if part in self._WORDS else [part]
        return [".".join((prefix, word, *(ending or ["weight"]))) for word in words]

    def layout(self, video: WanLayout, grid: Sequence[int], latent_fps: float, audio: WanDiT, steps: int) -> MovaLayout:
        """Both streams are put on one clock, which ticks once for each of the audio's `steps`."""
        config, device = self.config, video.rotation[0].device
        frames = axis_rotation((f * config.audio_fps / latent_fps for f in range(grid[0])), config.head_dim, device)
        cos, sin = (video.tokens.take(table.repeat_interleave(grid[1] * grid[2], 0), 0) for table in frames)
        own = WanLayout(Tokens(steps), axis_rotation(range(steps), audio.config.attention_head_dim, device))
        return MovaLayout(video, own, (cos, sin), axis_rotation(range(steps), config.head_dim, device))


@torch.no_grad()
def velocities(
    networks: Sequence[Any],
    latents: Sequence[Tensor],
    timesteps: Sequence[Tensor],
    texts: Sequence[WanText],
    layout: MovaLayout,
    shortcuts: Shortcuts = NO_SHORTCUTS,
) -> tuple[Tensor, Tensor]:
    """Networks are the video tower, the audio tower and the bridge. The rest are pairs, with audio as [B, C, L]."""
    (video, audio, bridge), sound = networks, latents[1][..., None, None]
    x, x_time, x_head_time = video.embed(latents[0], timesteps[0], texts[0], layout.video, shortcuts)
    y, y_time, y_head_time = audio.embed(sound, timesteps[1], texts[1], layout.audio, shortcuts)

    def run(layer: int) -> None:
        if layer < len(bridge.layers):
            bridge.layers[layer](x, y, layout)
            audio.blocks[layer](y, y_time, texts[1], layout.audio, shortcuts)
        video.blocks[layer](x, x_time, texts[0], layout.video, shortcuts)

    shortcuts.blocks(run, len(video.blocks), x, y)
    picture = video.head(x, x_head_time, latents[0].shape, layout.video)
    return picture, audio.head(y, y_head_time, sound.shape, layout.audio).flatten(2)
