"""Each op at real models' shapes, and the formula that a model's author would write in its place."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..runtime.sparse_attention import block_size
from . import formulas
from .problems import half_mask
from .shapes import Model
from .timing import Contender


class Kind(NamedTuple):
    op: str  # in ditfuse.ops
    kernel: str
    formula: Callable
    # Whether the formula is the exact work that this replaces, and so has another result.
    approximates: bool = False


CASES = {
    "norm_modulate": Kind("norm_modulate", "norm_modulate", formulas.norm_modulate),
    "gated_residual": Kind("gated_residual", "norm_modulate", formulas.gated_residual),
    "residual_norm_modulate": Kind("residual_norm_modulate", "norm_modulate", formulas.residual_norm_modulate),
    "qk_norm": Kind("qk_norm", "qk_norm_rope", formulas.qk_norm),
    "rope": Kind("rope", "qk_norm_rope", formulas.rope),
    "qk_norm_rope": Kind("qk_norm_rope", "qk_norm_rope", formulas.qk_norm_rope),
    "bias_gelu": Kind("bias_gelu", "activation", formulas.bias_gelu),
    "swiglu": Kind("swiglu", "activation", formulas.swiglu),
    "attention": Kind("attention", "attention", formulas.attention),
    "sparse_attention": Kind("attention", "attention", formulas.attention, approximates=True),
    "linear": Kind("linear", "linear", F.linear),
    "linear_gelu": Kind("linear", "linear", formulas.linear_gelu),
    "linear_fp8": Kind("linear", "linear", F.linear, approximates=True),
    "linear_int8": Kind("linear", "int8_product", F.linear, approximates=True),
    "attention_int8": Kind("attention", "int8_attention", formulas.attention, approximates=True),
    "norm_modulate_fp8": Kind("norm_modulate", "norm_modulate", formulas.norm_modulate_fp8),
    "bias_gelu_fp8": Kind("bias_gelu", "activation", formulas.bias_gelu_fp8),
}


def _as_tensors(results: Any) -> tuple[Tensor, ...]:
    if isinstance(results, ops.Fp8):
        return (results.values.float() * results.scales,)
    return (results,) if isinstance(results, Tensor) else tuple(results)


class Case:
    """Random inputs for one op. q, k and v are views of a fused QKV, and tables are fp32, as in Wan."""

    def __init__(
        self,
        name: str,
        model: Model,
        device: torch.device,
        tokens: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        self.name = name
        self.kind = CASES[name]
        self.model = model
        self.device = device
        self.dtype = dtype
        self.tokens = tokens or model.tokens_on(device)
        self._generator = torch.Generator(device).manual_seed(0)
        self.arguments = self._inputs()
        self.options = {"rms": model.rms} if "norm_modulate" in name else {}
        # What only our op is given.
        self._ours = self.arguments
        self._own_options = dict[str, Any]()
        exact = self.bind(self.kind.formula)()
        self.expected = _as_tensors(exact)
        rows = model.batch * self.tokens
        written = exact[:2] if isinstance(exact, ops.Fp8) else self.expected
        self.bytes = sum(tensor.nbytes for tensor in (*self.arguments, *written))
        self.flops = {
            "attention": 4 * rows * self.tokens * model.width,
            "linear": 2 * rows * model.width * model.hidden,
        }.get(self.kind.op, 0)
        self.exact_flops = self.flops
        # Peers round their tables and their intermediate values to bf16, so allow several roundings.
        self.tolerance = 2**-6
        if isinstance(exact, ops.Fp8):
            self._own_options["out"] = ops.Fp8.empty_like(self.arguments[0])
        elif name == "linear_gelu":
            self._own_options["gelu"] = True
        elif name == "linear_fp8":  # The norm before it has written fp8.
            x, weight = map(ops.Fp8.of, self.arguments[:2])
            self._ours = [x, weight, self.arguments[2]]
            self.expected = (F.linear(x.widened(), weight.widened(), self.arguments[2]),)
        elif name == "linear_int8":  # x is rotated and rounded on the clock.
            x, weight, bias = self.arguments
            self._ours = [x, ops.Int8.of(weight), bias]
            self.expected = (F.linear(ops.Int8.of(x).widened(), ops.Int8.of(weight).widened(), bias),)
        elif name == "attention_int8":
            self._own_options["precision"] = "int8"
            self.tolerance = 2**-4  # It is held to the exact result, and fp8 values cost 4%.
        elif name == "sparse_attention":
            size = block_size(self.tokens)
            mask = half_mask((1, model.heads, *[-(-self.tokens // size)] * 2), self._generator)
            self._own_options = {"block_mask": mask, "block_size": size}
            self.expected = (self.ours("torch")(),)
            self.flops = round(self.flops * float(mask.float().mean()))

    def _draw(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device).to(dtype or self.dtype)

    def _inputs(self) -> list[Any]:
        model = self.model
        op = self.kind.op
        draw = self._draw
        rows = (model.batch, self.tokens)
        width = model.width
        if self.kind.kernel == "norm_modulate":
            count, tables = {"norm_modulate": (1, 2), "gated_residual": (2, 1)}.get(op, (2, 3))
            return [*draw(count, *rows, width), *draw(tables, 1, 1, width, dtype=torch.float32)]
        if op == "linear":
            return [draw(*rows, width), draw(model.hidden, width) * width**-0.5, draw(model.hidden)]
        if op == "swiglu":
            return [draw(*rows, 2 * model.hidden)]
        if op == "bias_gelu":  # On the way to fp8, as in the models, the product has added the bias.
            return [draw(*rows, model.hidden), *([] if self.name.endswith("fp8") else [draw(model.hidden)])]
        self.qkv = draw(*rows, 3, model.heads, model.head_size)
        weights = draw(2, width if model.across_heads else model.head_size)
        # Positions along one axis, which is what a peer that makes its own angles can be asked for.
        pairs = torch.arange(model.head_size // 2, device=self.device, dtype=torch.float64)
        theta = torch.arange(self.tokens, device=self.device)[:, None] * 1e4 ** -(2 * pairs / model.head_size)
        heads = list(self.qkv.unbind(2)[: {"rope": 1, "attention": 3}.get(op, 2)])
        return heads + [*weights] * ("norm" in op) + [theta.cos().float(), theta.sin().float()] * ("rope" in op)

    def bind(self, function: Callable) -> Contender:
        return functools.partial(function, *self.arguments, **self.options)

    def ours(self, backend: str | None = None) -> Contender:
        return functools.partial(
            getattr(ops, self.kind.op), *self._ours, **self.options, **self._own_options, backend=backend
        )

    def compiled(self) -> Contender:
        torch.compiler.reset()
        return self.bind(torch.compile(self.kind.formula, fullgraph=True, dynamic=False))

    def copy(self) -> Contender:
        """Moves as many bytes as the op reads and writes, between buffers that already exist."""
        source = torch.ones(self.bytes // 8, device=self.device)
        return functools.partial(torch.ones_like(source).copy_, source)

    def error(self, results: Any) -> float:
        """The largest relative RMS distance of a result from what is expected."""
        pairs = zip(_as_tensors(results), self.expected, strict=True)
        error = float(torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())
        if isinstance(results, ops.Fp8):  # The next contender must not pass on what this one wrote.
            results.scales.fill_(torch.nan)
        return error
