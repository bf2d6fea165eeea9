"""From latents to pixels with diffusers' VAEs: a latent frame at a time, and in tiles if need be."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import RunError
from ..models import picture_decoder, wan_decoder

# In pixels. A picture VAE normalises over its whole input, so it needs larger tiles to keep the colours even.
_VIDEO_TILE, _PICTURE_TILE = 256, 512


def is_causal(vae: nn.Module) -> bool:
    return hasattr(vae, "temperal_upsample")


def stride(vae: Any) -> int:
    """Pixels along a latent's side."""
    return vae.config.scale_factor_spatial if is_causal(vae) else 2 ** (len(vae.config.block_out_channels) - 1)


def decoding_bytes(vae: Any, pixels: int, frames: int, itemsize: int) -> int:
    """An estimate of the activations, in copies of the widest full-size layer. It does not grow with length."""
    if not is_causal(vae):
        return 8 * pixels * vae.config.block_out_channels[0] * itemsize
    channels = (vae.config.decoder_base_dim or vae.config.base_dim) // (vae.config.patch_size or 1) ** 2
    return (50 if frames > 1 else 14) * pixels * channels * itemsize


class Decoder:
    """One video's, or one picture's. A video's latents may come in several parts, in order."""

    def __init__(self, tiled: bool) -> None:
        self.tiled, self.started = tiled, False
        self._histories: dict[tuple[int, int], wan_decoder.History] = {}

    def frames(self, vae: Any, latents: Tensor, final: bool = True) -> Iterator[np.ndarray]:
        """uint8 [T, H, W, 3], from latents [1, C, T, H, W] or [1, C, H, W] on the VAE's own scale."""
        scale, (rows, columns) = stride(vae), latents.shape[-2:]
        tile = max((_VIDEO_TILE if is_causal(vae) else _PICTURE_TILE) // scale, 4)
        if not self.tiled or max(rows, columns) <= tile:
            yield from map(_levels, self._pixels(vae, latents, (0, 0), final))
        else:
            yield from map(_levels, self._blended(vae, latents, tile, final))
        self.started = True

    def _pixels(self, vae: Any, latents: Tensor, corner: tuple[int, int], final: bool) -> Iterator[Tensor]:
        """[3, T, H, W] for each latent frame."""
        if not is_causal(vae):
            yield picture_decoder.decode(vae, latents)
            return
        history = self._histories.pop(corner, {})
        for latent in latents[0].unbind(1) if latents.ndim == 5 else latents:
            yield wan_decoder.decode_frame(vae, latent, history)
        if not final:
            self._histories[corner] = history

    def _blended(self, vae: Any, latents: Tensor, tile: int, final: bool) -> Iterator[Tensor]:
        """Each tile goes through all the frames before the next starts, so only one tile's cache is alive."""
        scale, (rows, columns), overlap = stride(vae), latents.shape[-2:], tile // 4
        sums: list[Tensor] = []
        total = torch.zeros(rows * scale, columns * scale, device="cpu")
        starts = (range(0, max(size - overlap, 1), tile - overlap) for size in (rows, columns))
        for top, left in itertools.product(*starts):
            part = latents[..., top : top + tile, left : left + tile]
            weight = torch.outer(*(_fade(size * scale, overlap * scale) for size in part.shape[-2:]))
            area = ..., slice(top * scale, (top + tile) * scale), slice(left * scale, (left + tile) * scale)
            total[area] += weight
            for number, pixels in enumerate(self._pixels(vae, part, (top, left), final)):
                if number == len(sums):
                    sums.append(total.new_zeros(*pixels.shape[:2], *total.shape))
                sums[number][area] += pixels.cpu() * weight
        while sums:
            yield sums.pop(0).div_(total)


def _fade(size: int, margin: int) -> Tensor:
    rising = (torch.arange(size, device="cpu") + 0.5) / margin
    return torch.minimum(rising, rising.flip(0)).clamp_(max=1)


def _levels(pixels: Tensor) -> np.ndarray:
    if pixels.isnan().any():
        raise RunError("the VAE turned finite latents into NaN: a weight is damaged, or its precision is too narrow")
    levels = pixels.float().mul(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
    return levels.permute(1, 2, 3, 0).contiguous().cpu().numpy()
