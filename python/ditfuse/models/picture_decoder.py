"""Runs the decoder of diffusers' picture VAE (FLUX, Z-Image, Ming) from its weights and with less work."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from .convolutions import channels_last, pointwise, upsampled, wide_attention


def decode(vae: Any, latents: Tensor) -> Tensor:
    """The pixels [3, 1, H, W] of latents [1, C, H, W]."""
    decoder, z = vae.decoder, latents if vae.post_quant_conv is None else vae.post_quant_conv(latents)
    if vae.config.act_fn != "silu" or set(vae.config.up_block_types) != {"UpDecoderBlock2D"}:
        return decoder(z).transpose(0, 1)
    x = _residual(decoder.mid_block.resnets[0], _convolved(decoder.conv_in, z.movedim(1, -1).contiguous()))
    for attention, block in zip(decoder.mid_block.attentions, decoder.mid_block.resnets[1:], strict=True):
        x = _residual(block, x if attention is None else _attention(attention, x))
    for stage in decoder.up_blocks:
        for block in stage.resnets:
            x = _residual(block, x)
        for upsampler in stage.upsamplers or ():
            x = upsampled(upsampler.conv, x).contiguous()
    return _convolved(decoder.conv_out, _normed(decoder.conv_norm_out, x, x)).movedim(-1, 0)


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
    addend, rows = norm.bias - (mean * factor).flatten(), (1, -1, channels)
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
