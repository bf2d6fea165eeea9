"""Tiny autoencoders: distilled from an image VAE, for the same latents. They give no variance."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..loading import LoadSpec, rewriting
from .base import VAE, History


class TinyVAE(VAE):
    """diffusers' AutoencoderTiny, such as TAEF1."""

    load_spec = LoadSpec()
    tile_pixels = 512
    has_variance = False

    def __init__(self, built: Any) -> None:
        super().__init__(built)
        self.channels = self.config.latent_channels
        self.stride = 2 ** (len(self.config.decoder_block_out_channels) - 1)
        self._scale = self.config.scaling_factor
        self._shift = self.config.shift_factor or 0

    def encode_tile(self, image: Tensor, frames: int, last: Tensor | None) -> Iterator[Tensor]:
        encoded = self.encoder(_channels_last(image[None], self.encoder_dtype)).float()
        yield ((encoded - self._shift) * self._scale).transpose(0, 1).repeat(2, 1, 1, 1)

    def decode_tile(self, latents: Tensor, history: History) -> Iterator[Tensor]:
        unscaled = latents.transpose(0, 1) / self._scale + self._shift
        yield self.decoder(_channels_last(unscaled, self.dtype)).transpose(0, 1)

    def decoding_values(self, pixels: int, frames: int) -> int:
        return 4 * pixels * self.config.decoder_block_out_channels[-1]

    def encoding_values(self, pixels: int, frames: int) -> int:
        return 4 * pixels * self.config.encoder_block_out_channels[0]


class Flux2TinyVAE(TinyVAE):
    """fal's, which halves the sides once more. Its latents are FLUX.2's tokens, whatever its config says of a scale."""

    load_spec = LoadSpec(
        [
            rewriting(
                (r"^encoder\.0\.", "tiny_vae.encoder."),
                (r"^encoder\.1\.", "extra_encoder."),
                (r"^encoder\.2\.", "residual_encoder."),
                (r"^decoder\.0\.", "extra_decoder."),
                (r"^decoder\.1\.", "residual_decoder."),
                (r"^decoder\.2\.", "tiny_vae.decoder."),
            )
        ]
    )

    def __init__(self, built: Any) -> None:
        super().__init__(built)
        inner = self.channels
        self.channels *= 4
        self.stride *= 2
        self._scale, self._shift = 1, 0
        halving = nn.Conv2d(inner, self.channels, 4, 2, 1)
        doubling = nn.ConvTranspose2d(self.channels, inner, 4, 2, 1)
        self.encoder = nn.Sequential(self.encoder, halving, _Residual(self.channels))
        self.decoder = nn.Sequential(doubling, _Residual(inner), self.decoder)


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(first, nn.GroupNorm(8, channels), nn.SiLU(), second)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).add_(input)


def _channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Every convolution keeps the layout, and is faster in it."""
    return x.to(dtype).contiguous(memory_format=torch.channels_last)
