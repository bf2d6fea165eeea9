"""A feed-forward layer's bias and activation: two ops on one kernel."""

from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ._arguments import check_input, check_tensor, shape_error, upcast
from ._dispatch import Op, Results
from ._fp8 import Fp8
from ._gpu import gpu_backends
from ._int8 import Int8, quantized, quantized_results, quantized_variant, split_quantized
from ._native import cpu_backend
from ._self_check import RandomInputs
from ._triton import triton_backends


def bias_gelu(
    x: Tensor, bias: Tensor | None = None, *, backend: str | None = None, out: Tensor | Fp8 | Int8 | None = None
) -> Any:
    """gelu(x + bias), in its tanh form. x is [B, S, C] and bias [C]. An `Fp8` or `Int8` as `out` is quantised."""
    return _activate(x, None, bias, None, out, backend)


def swiglu(
    x: Tensor, bias: Tensor | None = None, *, backend: str | None = None, out: Tensor | Fp8 | Int8 | None = None
) -> Any:
    """silu(a) * b, where a and b are the halves of x + bias. x is [B, S, 2C]. `out` may be either half, or 8-bit."""
    _check(x, bias)
    if x.shape[2] % 2:
        raise shape_error("x", x, "[B, S, 2C], the gates and then the values")
    half = x.shape[2] // 2
    biases = (None, None) if bias is None else (bias[:half], bias[half:])
    return _activate(x[..., :half], x[..., half:], biases[0], biases[1], out, backend)


def _activate(
    x: Tensor,
    values: Tensor | None,
    bias: Tensor | None,
    values_bias: Tensor | None,
    out: Tensor | Fp8 | Int8 | None,
    backend: str | None,
) -> Any:
    tensor, scales, group = split_quantized(out)
    results = ACTIVATION(ActivationCall(x, values, bias, values_bias, tensor, scales, group), backend)
    return results[0] if scales is None else out


class ActivationCall(NamedTuple):
    x: Tensor
    values: Tensor | None
    bias: Tensor | None
    values_bias: Tensor | None
    out: Tensor | None
    out_scales: Tensor | None
    group: int = 0


def _check(x: Tensor, bias: Tensor | None) -> None:
    check_input("x", x, "BSC")
    if bias is not None:
        check_tensor("bias", bias, x.device)
        if bias.shape != x.shape[2:]:
            raise shape_error("bias", bias, f"[{x.shape[2]}]")


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return upcast(x) if bias is None else upcast(x) + bias


class ActivationOp(Op):
    name = "activation"
    schema = (
        "Tensor x, Tensor? values, Tensor? bias, Tensor? values_bias, Tensor(a!) out, Tensor(b!)? out_scales, int group"
    )
    call_type = ActivationCall
    outputs: ClassVar = {"out": ("x", "values"), "out_scales": ()}

    def checked(self, call: ActivationCall) -> tuple[ActivationCall, Results]:
        _check(call.x, call.bias)
        if call.out_scales is not None:
            return call, quantized_results(call.x, call.group)
        return call, ((call.x.shape, call.x.dtype), None)

    def reference(self, call: ActivationCall) -> tuple[Tensor, Tensor | None]:
        y = _biased(call.x, call.bias)
        y = F.gelu(y, approximate="tanh") if call.values is None else F.silu(y) * _biased(call.values, call.values_bias)
        if call.out_scales is None:
            return y.to(call.x.dtype).contiguous(), None
        return quantized(y, call.group)

    def variant(self, call: ActivationCall) -> tuple:
        return call.x.shape[2], *quantized_variant(call.out_scales, call.group)

    def sample(self, call: ActivationCall, draw: RandomInputs) -> ActivationCall:
        rows = 2, 3
        x = draw(call.x, *rows)
        values = draw(call.values, *rows)
        out = draw(call.out, *rows)
        scales = draw(call.out_scales, *rows)
        return ActivationCall(x, values, draw(call.bias), draw(call.values_bias), out, scales, call.group)


ACTIVATION = ActivationOp(cpu=cpu_backend("activation"), **gpu_backends("activation"), **triton_backends("activation"))
