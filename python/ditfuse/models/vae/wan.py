"""Wan's causal video VAE, which is Qwen-Image's too.

The decoder runs from diffusers' weights with less work: no padded copy is made, zeros before the first frame are never
multiplied, and upsampling is folded into its convolution.
"""

import collections
import re
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ... import ops
from ..loading import KeyMap, LoadSpec, rewriting, same_names
from .base import VAE, History, mean_and_upper
from .convolutions import channels_last, pointwise, upsampled, wide_attention


class WanVAE(VAE):
    tile_pixels = 256

    def __init__(self, built: Any) -> None:
        super().__init__(built)
        self.load_spec = LoadSpec((same_names, _authors_keys(self.config)))
        self.channels = self.config.z_dim
        self.stride = self.config.scale_factor_spatial
        self.time_stride = self.config.scale_factor_temporal
        self.patch = self.config.patch_size or 1

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation, for latents [C, T, H, W]."""
        values = like.new_tensor([self.config.latents_mean, self.config.latents_std])[..., None, None, None]
        return values[0], values[1]

    def _patches(self, image: Tensor) -> Tensor:
        patches = image.unflatten(2, (-1, self.patch)).unflatten(1, (-1, self.patch)).permute(0, 4, 2, 1, 3)
        return patches.flatten(0, 2).to(self.encoder_dtype)

    def encode_tile(self, image: Tensor, frames: int, last: Tensor | None) -> Iterator[Tensor]:
        # diffusers' encoder keeps each convolution's last frames in what it is given, by number.
        history: dict[int, Any] = collections.defaultdict(lambda: None)
        clip = self._patches(image)[None, :, None]
        for remaining in reversed(range(1 + (frames - 1) // self.time_stride)):
            if last is not None and not remaining:
                clip[0, :, -1] = self._patches(last)
            moments = self.quant_conv(self.encoder(clip, feat_cache=history, feat_idx=[0]))
            latents = mean_and_upper(moments)
            mean, std = self._statistics(latents)
            yield ((latents - mean) / std).flatten(0, 1)
            clip = clip.new_zeros(1, clip.shape[1], self.time_stride, *clip.shape[3:])

    def decode_tile(self, latents: Tensor, history: History) -> Iterator[Tensor]:
        mean, std = self._statistics(latents)
        for latent in (latents * std + mean).to(self.dtype).unbind(1):
            yield decode_frame(self, latent, history)

    # The factors are a tenth above what is counted on the meta device. Wan2.2's shortcuts hold more.

    def encoding_values(self, pixels: int, frames: int) -> int:
        clip, image = (50, 14) if self.config.is_residual else (41, 11)
        return (clip if frames > 1 else image) * pixels * self.config.base_dim // self.patch**2

    def decoding_values(self, pixels: int, frames: int) -> int:
        clip, image = (61, 17) if self.config.is_residual else (47, 16)
        return (clip if frames > 1 else image) * self._widest_layer(pixels)

    def history_values(self, pixels: int) -> int:
        return (30 if self.config.is_residual else 27) * self._widest_layer(pixels)

    def _widest_layer(self, pixels: int) -> int:
        return pixels * (self.config.decoder_base_dim or self.config.base_dim) // self.patch**2


def decode_frame(vae: WanVAE, latent: Tensor, history: History) -> Tensor:
    """The pixels [3, T, H, W] of the next latent frame, [C, H, W]. An empty history starts a video."""
    x = run_decoder(vae.decoder, pointwise(vae.post_quant_conv, latent.permute(1, 2, 0)[None]), history)
    return x.unflatten(3, (-1, vae.patch, vae.patch)).permute(3, 0, 1, 5, 2, 4).flatten(4).flatten(2, 3)


def run_decoder(decoder: Any, x: Tensor, history: History) -> Tensor:
    """What diffusers' decoder gives for the next frames of one video. Both are [T, H, W, C]."""
    first = not history
    x = _causal(decoder.conv_in, x, history)
    x = _residual(decoder.mid_block.resnets[0], x, history)
    for attention, block in zip(decoder.mid_block.attentions, decoder.mid_block.resnets[1:], strict=True):
        x = _residual(block, _attention(attention, x), history)
    for stage in decoder.up_blocks:
        entering = x if getattr(stage, "avg_shortcut", None) is not None else None
        for block in stage.resnets:
            x = _residual(block, x, history)
        if upsampler := getattr(stage, "upsampler", None) or (getattr(stage, "upsamplers", None) or [None])[0]:
            x = _upsampled(upsampler, x, history, first)
        if entering is not None:
            x += stage.avg_shortcut(entering.permute(3, 0, 1, 2)[None], first_chunk=first)[0].permute(1, 2, 3, 0)
    return _causal(decoder.conv_out, x, history, decoder.norm_out)


def _normed(norm: Any, x: Tensor, out: Tensor, silu: bool = True) -> Tensor:
    rows = (1, -1, x.shape[3])
    weight = norm.gamma.view(-1)
    # The original divides by the vector's length, kept above 1e-12.
    ops.norm_modulate(x.reshape(rows), weight=weight, eps=1e-24 / rows[2], rms=True, silu=silu, out=out.view(rows))
    return out


def _causal(conv: Any, x: Tensor, history: History, norm: nn.Module | None = None) -> Tensor:
    """With a norm, that and SiLU come first, and write straight behind the remembered frames."""
    past = history.pop(conv, None)
    margin = conv.kernel_size[1] // 2
    frames = x.new_empty(len(x) + (0 if past is None and len(x) == 1 else 2), *x.shape[1:])
    earlier, new = frames.split((len(frames) - len(x), len(x)))
    if norm is None:
        new.copy_(x)
    else:
        _normed(norm, x, new)
    if not len(earlier):
        history[conv] = new
        return channels_last(F.conv2d, new, conv.weight[:, :, 2], conv.bias, 1, margin)
    known = 0 if past is None else len(past)
    earlier[: 2 - known] = 0
    if past is not None:
        earlier[2 - known :] = past
    del past
    history[conv] = frames[-2:].clone()
    return channels_last(F.conv3d, frames[None], conv.weight, conv.bias, 1, (0, margin, margin))[0]


def _residual(block: Any, x: Tensor, history: History) -> Tensor:
    y = _causal(block.conv2, _causal(block.conv1, x, history, block.norm1), history, block.norm2)
    return y.add_(x if isinstance(block.conv_shortcut, nn.Identity) else pointwise(block.conv_shortcut, x))


def _attention(block: Any, x: Tensor) -> Tensor:
    qkv = pointwise(block.to_qkv, _normed(block.norm, x, x.new_empty(x.shape), silu=False))
    return pointwise(block.proj, wide_attention(*qkv.chunk(3, -1))).add_(x)


def _upsampled(block: Any, x: Tensor, history: History, first: bool) -> Tensor:
    if block.mode == "upsample3d" and not first:
        x = _causal(block.time_conv, x, history).unflatten(3, (2, -1)).movedim(3, 1).flatten(0, 1)
    return upsampled(block.resample[1], x)


def _authors_keys(config: Any) -> KeyMap:
    """Wan2.1's and Qwen-Image's number all the layers of a coder in one list. Wan2.2's has a list for each stage."""
    depth = config.num_res_blocks
    positions = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}

    def stage(found: re.Match[str]) -> str:
        way = found[1]
        number = int(found[2])
        layer = int(found[3]) if found[3] else depth + (way == "up")
        if config.is_residual:
            return f"{way}samples.{number}.{way}samples.{layer}"
        return f"upsamples.{number * (depth + 2) + layer}"

    return rewriting(
        (r"\.(norm|conv)([12])\.", lambda m: f".residual.{positions[m[1] + m[2]]}."),
        (r"(up|down)_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0|upsampler|downsampler)", stage),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        ("down_blocks", "downsamples"),
        ("conv_shortcut", "shortcut"),
        ("conv_in|^quant_conv", "conv1"),
        ("^post_quant_conv", "conv2"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
    )
