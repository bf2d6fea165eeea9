"""The image VAE of FLUX, Z-Image and Ming. Its decoder runs from diffusers' weights, with less work."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ..loading import KeyMap, LoadSpec, rewriting, same_names
from .base import VAE, History, mean_and_upper
from .convolutions import channels_last, pointwise, upsampled, wide_attention


class ImageVAE(VAE):
    tile_pixels = 512  # It normalises over its whole input, so smaller tiles would have uneven colours.

    def __init__(self, built: Any) -> None:
        super().__init__(built)
        self.load_spec = LoadSpec((same_names, _authors_keys(self.config)), fp32=r"^bn\.")
        self.channels = self.config.latent_channels
        self.stride = 2 ** (len(self.config.block_out_channels) - 1)

    def scale(self, latents: Tensor) -> Tensor:
        """From the VAE's own latents, [1, C, H, W], to the DiT's."""
        return (latents - (self.config.shift_factor or 0)) * self.config.scaling_factor

    def unscale(self, latents: Tensor) -> Tensor:
        return latents / self.config.scaling_factor + (self.config.shift_factor or 0)

    def encode_tile(self, image: Tensor, frames: int, last: Tensor | None) -> Iterator[Tensor]:
        moments = self.encoder(image[None].to(self.encoder_dtype))
        moments = moments if self.quant_conv is None else self.quant_conv(moments)
        yield self.scale(mean_and_upper(moments)).flatten(0, 1)[:, None]

    def decode_tile(self, latents: Tensor, history: History) -> Iterator[Tensor]:
        yield decode(self, self.unscale(latents.transpose(0, 1)).to(self.dtype))

    def decoding_values(self, pixels: int, frames: int) -> int:
        return 7 * pixels * self.config.block_out_channels[0]

    encoding_values = decoding_values


class Flux2VAE(ImageVAE):
    """Its latents are patches of 2 x 2, scaled by a batch norm's statistics."""

    def __init__(self, built: Any) -> None:
        super().__init__(built)
        self.bn = built.bn
        self.channels *= 4
        self.stride *= 2

    def _std(self) -> Tensor:
        return (self.bn.running_var[:, None, None] + self.bn.eps).sqrt()

    def scale(self, latents: Tensor) -> Tensor:
        return (torch.pixel_unshuffle(latents, 2) - self.bn.running_mean[:, None, None]) / self._std()

    def unscale(self, latents: Tensor) -> Tensor:
        return torch.pixel_shuffle(latents * self._std() + self.bn.running_mean[:, None, None], 2)


def decode(vae: ImageVAE, latents: Tensor) -> Tensor:
    """The pixels [3, 1, H, W] of latents [1, C, H, W]."""
    z = latents if vae.post_quant_conv is None else vae.post_quant_conv(latents)
    if vae.config.act_fn != "silu" or set(vae.config.up_block_types) != {"UpDecoderBlock2D"}:
        return vae.decoder(z).transpose(0, 1)
    return run_decoder(vae.decoder, z.movedim(1, -1)).movedim(-1, 0)


def run_decoder(decoder: Any, x: Tensor) -> Tensor:
    """What diffusers' decoder gives for one picture. Both are [1, H, W, C]."""
    x = _residual(decoder.mid_block.resnets[0], _convolved(decoder.conv_in, x.contiguous()))
    for attention, block in zip(decoder.mid_block.attentions, decoder.mid_block.resnets[1:], strict=True):
        x = _residual(block, x if attention is None else _attention(attention, x))
    for stage in decoder.up_blocks:
        for block in stage.resnets:
            x = _residual(block, x)
        for upsampler in stage.upsamplers or ():
            x = upsampled(upsampler.conv, x).contiguous()
    return _convolved(decoder.conv_out, _normed(decoder.conv_norm_out, x, x))


def _convolved(conv: Any, x: Tensor) -> Tensor:
    return channels_last(F.conv2d, x, conv.weight, conv.bias, 1, 1).contiguous()


def _normed(norm: Any, x: Tensor, out: Tensor | None = None, silu: bool = True) -> Tensor:
    """A group norm is a factor and an addend for each channel, once its statistics are known."""
    _, height, width, channels = x.shape
    # Over each column first: short sums keep fp32's precision.
    running = x.new_zeros(2, width * channels, dtype=torch.float32)
    columns = torch.batch_norm_update_stats(x.view(height, -1), running[0], running[1], 0.0)
    means, variances = (t.float().view(width, norm.num_groups, -1) for t in columns)
    mean = means.mean((0, 2), keepdim=True)
    variance = (variances + (means - mean).square()).mean((0, 2), keepdim=True)
    factor = (variance + norm.eps).rsqrt() * norm.weight.view(1, norm.num_groups, -1)
    addend = norm.bias - (mean * factor).flatten()
    rows = (1, -1, channels)
    options: dict[str, Any] = {"normalize": False, "silu": silu, "out": None if out is None else out.view(rows)}
    return ops.norm_modulate(x.view(rows), weight=factor.flatten(), bias=addend, **options).view(x.shape)


def _residual(block: Any, x: Tensor) -> Tensor:
    y = _convolved(block.conv1, _normed(block.norm1, x))
    y = _convolved(block.conv2, _normed(block.norm2, y, y))
    return y.add_(x if block.conv_shortcut is None else pointwise(block.conv_shortcut, x))


def _attention(block: Any, x: Tensor) -> Tensor:
    y = _normed(block.group_norm, x, silu=False)
    y = wide_attention(*(pointwise(layer, y) for layer in (block.to_q, block.to_k, block.to_v)))
    return pointwise(block.to_out[0], y).add_(x)


def _authors_keys(config: Any) -> KeyMap:
    """FLUX's, which Z-Image shares. Its decoder numbers the stages from the picture's end."""
    last = len(config.block_out_channels) - 1
    return rewriting(
        (r"up_blocks\.(\d+)", lambda m: f"up.{last - int(m[1])}"),
        ("down_blocks", "down"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("resnets", "block"),
        (r"samplers\.0", "sample"),
        (r"to_out\.0", "proj_out"),
        (r"to_([qkv])\.", r"\1."),
        ("group_norm", "norm"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("^quant_conv", "encoder.quant_conv"),
        ("^post_quant_conv", "decoder.post_quant_conv"),
    )
