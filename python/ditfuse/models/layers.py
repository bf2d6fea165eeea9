"""What the DiTs share. They are for inference, and overwrite their own activations wherever they can."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..nn import RotaryEmbedding
from .splits import Columns, inputs, outputs

Rope = tuple[Tensor, Tensor]  # cos and sin, each [tokens, channels / 2]
Activation = Callable[[Tensor], Tensor]
Operand = Tensor | ops.Fp8 | ops.Int8


class Linear(nn.Linear):
    multiplies_fp8 = False
    int8_group = 0  # If it multiplies int8, how many columns are rotated together.

    def forward(self, input: Operand, out: Tensor | None = None, gelu: bool = False, swiglu: bool = False) -> Tensor:
        return ops.linear(input, self.operand(), self.bias, gelu=gelu, swiglu=swiglu, out=out)

    def operand(self) -> Operand:
        """The weight as it is multiplied."""
        return self.weight

    def input_buffer(self, like: Tensor, spare: Tensor | None = None) -> Any:
        """The `out` for the kernel before this layer: `spare`, unless the product wants its input quantised."""
        if self.int8_group:
            return ops.Int8.empty_like(like, self.int8_group)
        return ops.Fp8.empty_like(like) if self.multiplies_fp8 else spare


def gelu_(x: Tensor) -> Tensor:
    return ops.bias_gelu(x, out=x)


def silu_(x: Tensor) -> Tensor:
    return nn.functional.silu(x, inplace=True)


def swiglu_(x: Tensor) -> Tensor:
    """The result takes the place of the first half."""
    return ops.swiglu(x, out=x[..., : x.shape[2] // 2])


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, out_width: int, activation: Activation = gelu_, bias: bool = True):
        super().__init__()
        self.activation = activation
        halves = 2 if activation is swiglu_ else 1
        self.up = Linear(width, halves * hidden, bias)
        self.down = Linear(hidden, out_width, bias)
        self.splits = {"up": outputs(*[Columns(hidden)] * halves), "down": inputs(Columns(hidden))}

    def forward(self, x: Operand) -> Tensor:
        if self.activation not in (gelu_, swiglu_):
            return self.down(self.activation(self.up(x)))
        if self.down.multiplies_fp8:  # Those products have no epilogue of ours.
            activate = ops.bias_gelu if self.activation is gelu_ else ops.swiglu
            hidden = self.up(x)
            return self.down(activate(hidden, out=self.down.input_buffer(hidden[..., : self.down.in_features])))
        return self.down(self.up(x, gelu=self.activation is gelu_, swiglu=self.activation is swiglu_))


class NormAcrossHeads(nn.Module):
    """RMSNorm of all of a token's heads together, in place. Its weights are the caller's."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.width = width
        self.eps = eps

    def forward(self, x: Tensor, weight: Tensor) -> None:
        """x is [B, S, C]."""
        ops.norm_modulate(x, weight=weight, eps=self.eps, rms=True, out=x)

    def with_rope(self, q: Tensor, k: Tensor, weights: tuple[Tensor, Tensor], rope: Rope | None, k_out: Tensor) -> None:
        """q and k are [B, S, H, D]."""
        cos, sin = rope or (None, None)
        ops.qk_norm_rope(q, k, *weights, cos, sin, eps=self.eps, out=(q, k_out))


def ones(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.ones(shape))


def timestep_features(timesteps: Tensor, width: int) -> Tensor:
    """[..., width]: cosines, then sines."""
    half = width // 2
    frequencies = (-math.log(10000) * torch.arange(half, dtype=torch.float32, device=timesteps.device) / half).exp()
    angles = timesteps.float()[..., None] * frequencies
    return torch.cat((angles.cos(), angles.sin()), -1)


def grid_positions(*axes: Iterable[float]) -> Tensor:
    """[tokens, axes] on the CPU: every combination of the axes' positions, in row-major order."""
    columns = [torch.tensor(list(axis), dtype=torch.float64, device="cpu") for axis in axes]
    return torch.cartesian_prod(*columns).view(-1, len(axes))


def rope_table(positions: Tensor, axes_dim: Sequence[int], device: torch.device, theta: float = 10000) -> Rope:
    return RotaryEmbedding(axes_dim, theta)(positions.to(device))
