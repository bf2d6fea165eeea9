"""Each op at real models' shapes, and the formula that a model's author would write in its place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_WIDTH = 128
Contender = Callable[[], Any]


class Model(NamedTuple):
    tokens: int
    cpu_tokens: int  # For Wan, 9 frames at 480p; a whole clip's attention would take a CPU minutes.
    heads: int
    rms: bool  # The block's norm; otherwise LayerNorm.
    across_heads: bool  # The QK norm; otherwise per head.


MODELS = {
    "wan-1.3b": Model(32760, 4680, 12, rms=False, across_heads=True),
    "wan-14b": Model(32760, 4680, 40, rms=False, across_heads=True),
    "z-image": Model(4128, 4128, 30, rms=True, across_heads=False),
    "qwen-image": Model(6889, 6889, 24, rms=False, across_heads=False),
}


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
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[:, None], sin[:, None]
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


_ALL: list[Any] = [norm_modulate, gated_residual, residual_norm_modulate, qk_norm, rope, qk_norm_rope]
_ALL += [bias_gelu, swiglu, attention]
FORMULAS: dict[str, Callable] = {formula.__name__: formula for formula in _ALL}


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


class Case:
    """Random bf16 inputs for one op. q, k and v are views of a fused QKV, and tables are fp32, as in the models."""

    def __init__(self, op: str, model: str, device: torch.device, tokens: int | None = None) -> None:
        self.op, self.model, self.device = op, MODELS[model], device
        self.tokens = tokens or (self.model.cpu_tokens if device.type == "cpu" else self.model.tokens)
        generator, width = torch.Generator(device).manual_seed(0), self.model.heads * HEAD_WIDTH

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device)

        self.options = {"rms": self.model.rms} if op.endswith("norm_modulate") else {}
        if "modulate" in op or op == "gated_residual":
            rows, tables = {"norm_modulate": (1, 2), "gated_residual": (2, 1)}.get(op, (2, 3))
            self.arguments = [*draw(rows, 1, self.tokens, width).bfloat16(), *draw(tables, 1, 1, width)]
        elif op in ("bias_gelu", "swiglu"):
            self.arguments = [draw(1, self.tokens, 4 * width).bfloat16(), draw(4 * width).bfloat16()]
            del self.arguments[1 if op == "swiglu" else 2 :]
        else:
            self.qkv = draw(1, self.tokens, 3, self.model.heads, HEAD_WIDTH).bfloat16()
            weights = draw(2, width if self.model.across_heads else HEAD_WIDTH).bfloat16()
            # Positions along one axis, which is what a peer that makes its own angles can be asked for.
            frequencies = 1e4 ** -(torch.arange(0, HEAD_WIDTH, 2, device=device, dtype=torch.float64) / HEAD_WIDTH)
            theta = torch.arange(self.tokens, device=device)[:, None] * frequencies
            self.arguments = list(self.qkv.unbind(2)[: {"rope": 1, "attention": 3}.get(op, 2)])
            self.arguments += [*weights] * ("norm" in op) + [theta.cos().float(), theta.sin().float()] * ("rope" in op)
        self.expected = _as_tuple(self.bind(FORMULAS[op])())
        self.bytes = sum(tensor.nbytes for tensor in (*self.arguments, *self.expected))
        self.flops = 4 * self.tokens**2 * width if op == "attention" else 0

    def bind(self, function: Callable, **options: Any) -> Contender:
        return functools.partial(function, *self.arguments, **self.options, **options)

    def compiled(self) -> Contender:
        torch.compiler.reset()
        return self.bind(torch.compile(FORMULAS[self.op], fullgraph=True, dynamic=False))

    def copy(self) -> Contender:
        """Moves as many bytes as the op reads and writes, between buffers that already exist."""
        source = torch.ones(self.bytes // 8, device=self.device)
        return functools.partial(torch.ones_like(source).copy_, source)

    def error(self, results: Any) -> float:
        """The largest relative RMS distance of a result from the formula's."""
        pairs = zip(_as_tuple(results), self.expected, strict=True)
        return float(torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())
