"""Runs the decoder of diffusers' Wan VAE, which is Qwen-Image's too, from its weights and with less work.

No padded copy is made, zeros before the first frame are never multiplied, and upsampling is folded into its
convolution.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .convolutions import channels_last, pointwise, upsampled, wide_attention

# Each causal convolution's last two input frames, or its only one so far.
History = dict[nn.Module, Tensor]


def decode_frame(vae: Any, latent: Tensor, history: History) -> Tensor:
    """The pixels [3, T, H, W] of the next latent frame, [C, H, W]. An empty history starts a video."""
    decoder, first = vae.decoder, not history
    x = pointwise(vae.post_quant_conv, latent.permute(1, 2, 0)[None])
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
    x, patch = _causal(decoder.conv_out, x, history, decoder.norm_out), vae.config.patch_size or 1
    return x.unflatten(3, (-1, patch, patch)).permute(3, 0, 1, 5, 2, 4).flatten(4).flatten(2, 3)


def _normed(norm: Any, x: Tensor, out: Tensor, silu: bool = True) -> Tensor:
    rows, weight = (1, -1, x.shape[3]), norm.gamma.view(-1)
    # The original divides by the vector's length, kept above 1e-12.
    ops.norm_modulate(x.reshape(rows), weight=weight, eps=1e-24 / rows[2], rms=True, silu=silu, out=out.view(rows))
    return out


def _causal(conv: Any, x: Tensor, history: History, norm: nn.Module | None = None) -> Tensor:
    """With a norm, that and SiLU come first, and write straight behind the remembered frames."""
    past, margin = history.pop(conv, None), conv.kernel_size[1] // 2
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
