"""The decoder of MOVA's audio VAE, a Descript Audio Codec with continuous latents."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..loading import LoadSpec, key_maps, read_config


@dataclass(frozen=True)
class DacConfig:
    latent_dim: int = 128
    decoder_dim: int = 2048
    decoder_rates: tuple[int, ...] = (8, 5, 4, 3, 2)
    sample_rate: int = 48000

    @staticmethod
    def read(values: Mapping[str, Any]) -> "DacConfig":
        return read_config(DacConfig, values, continuous=True, use_weight_norm=False)

    @property
    def hop(self) -> int:
        """Samples for each latent."""
        return math.prod(self.decoder_rates)


class Snake(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (self.alpha * x).sin_().square_().div_(self.alpha + 1e-9).add_(x)


class Residual(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        wide = nn.Conv1d(channels, channels, 7, padding=3 * dilation, dilation=dilation)
        self.block = nn.Sequential(Snake(channels), wide, Snake(channels), nn.Conv1d(channels, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x).add_(x)


class UpBlock(nn.Module):
    def __init__(self, channels: int, rate: int) -> None:
        super().__init__()
        upsample = nn.ConvTranspose1d(channels, channels // 2, 2 * rate, rate, (rate + 1) // 2, rate % 2)
        self.block = nn.Sequential(Snake(channels), upsample, *(Residual(channels // 2, d) for d in (1, 3, 9)))

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)


class DacDecoder(nn.Module):
    # All of it stays in fp32, since rounding is audible.
    load_spec = LoadSpec(key_maps({"layers": ["decoder.model"]}), unused=r"^(encoder|quant_conv)\.", fp32=".")

    def __init__(self, config: DacConfig) -> None:
        super().__init__()
        self.config = config
        width = config.decoder_dim
        rates = config.decoder_rates
        self.post_quant_conv = nn.Conv1d(config.latent_dim, config.latent_dim, 1)
        self.layers = nn.Sequential(
            nn.Conv1d(config.latent_dim, width, 7, padding=3),
            *(UpBlock(width >> number, rate) for number, rate in enumerate(rates)),
            Snake(width >> len(rates)),
            nn.Conv1d(width >> len(rates), 1, 7, padding=3),
        )

    @torch.no_grad()
    def forward(self, latents: Tensor) -> Tensor:
        """[B, 1, hop * L] from [B, C, L]."""
        return self.layers(self.post_quant_conv(latents)).tanh_()
