"""What a model's author would write in place of each op."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import Fp8


def norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, rms: bool) -> Tensor:
    norm: Callable[..., Tensor] = F.rms_norm if rms else F.layer_norm
    return (norm(x.float(), x.shape[-1:], eps=1e-6) * (1 + scale) + shift).type_as(x)


def gated_residual(residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    return (residual.float() + x * gate).type_as(residual)


def residual_norm_modulate(
    residual: Tensor, x: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, rms: bool
) -> tuple[Tensor, Tensor]:
    residual = gated_residual(residual, x, gate)
    return norm_modulate(residual, scale, shift, rms), residual


def _normed(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.float().view(*x.shape[:2], -1, len(weight)), [len(weight)], weight.float(), 1e-6).view(x.shape)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def qk_norm(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> tuple[Tensor, Tensor]:
    return _normed(q, q_weight).type_as(q), _normed(k, k_weight).type_as(k)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotated(x, cos, sin).type_as(x)


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    return _rotated(_normed(q, q_weight), cos, sin).type_as(q), _rotated(_normed(k, k_weight), cos, sin).type_as(k)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


def swiglu(x: Tensor) -> Tensor:
    gate, values = x.chunk(2, -1)
    return F.silu(gate) * values


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def _quantised(wide: Tensor, dtype: torch.dtype) -> Fp8:
    scales = wide.abs().amax(-1, keepdim=True) / 448
    return Fp8((wide / scales).to(torch.float8_e4m3fn), scales, dtype)


def norm_modulate_fp8(x: Tensor, scale: Tensor, shift: Tensor, rms: bool) -> Fp8:
    return _quantised(norm_modulate(x.float(), scale, shift, rms), x.dtype)


def bias_gelu_fp8(x: Tensor) -> Fp8:
    return _quantised(F.gelu(x.float(), approximate="tanh"), x.dtype)
