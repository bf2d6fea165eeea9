"""What the VAE decoders share. Activations are [T, H, W, C], the layout that convolutions are fastest in and that our
norm kernel takes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops


def pointwise(layer: Any, x: Tensor) -> Tensor:
    """A 1 x 1 convolution, or a linear layer."""
    return ops.linear(x, layer.weight.flatten(1), layer.bias)


def channels_last(convolve: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    return convolve(x.movedim(-1, 1), *arguments).movedim(1, -1)


def upsampled(conv: Any, x: Tensor) -> Tensor:
    """Doubling each pixel and then a 3 x 3 kernel is one transposed 4 x 4 kernel, at 4/9 of the products."""
    kernel = conv.weight.float().flip(2, 3).transpose(0, 1)
    kernel = F.pad(kernel, (1, 0)) + F.pad(kernel, (0, 1))
    kernel = F.pad(kernel, (0, 0, 1, 0)) + F.pad(kernel, (0, 0, 0, 1))
    return channels_last(F.conv_transpose2d, x, kernel.to(x.dtype, memory_format=torch.channels_last), conv.bias, 2, 1)


def wide_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Within each frame, with one head as wide as the channels, whichever backend the DiT was given."""
    shape = q.shape
    q, k, v = (t.flatten(1, 2)[:, :, None] for t in (q, k, v))
    if q.is_cpu:
        return ops.attention(q, k, v, backend="auto").view(shape)
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).reshape(shape)
