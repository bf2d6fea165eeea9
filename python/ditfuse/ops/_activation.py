"""A feed-forward layer's bias and activation: three ops on one kernel."""

from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ._any_rank import at_any_rank, has_three_axes
from ._arguments import check_input, check_rows, check_tensor, code_of, shape_error, upcast
from ._dispatch import Op, Results
from ._fp8 import Fp8
from ._gpu import gpu_backends
from ._int8 import Int8, quantized, quantized_results, quantized_variant, split_quantized
from ._native import cpu_backend
from ._self_check import RandomInputs
from ._triton import triton_backends

# The order is that of Nonlinearity in csrc/common/arguments.h. GELU's two forms come first, as in _APPROXIMATIONS.
_GELU_TANH, _GELU_ERF, _SILU = range(3)
_APPROXIMATIONS = ("tanh", "none")


def bias_gelu(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    approximate: str = "tanh",
    backend: str | None = None,
    out: Tensor | Fp8 | Int8 | None = None,
) -> Any:
    """gelu(x + bias), in its tanh form or with "none" exactly. x is [..., C] and bias [C]. `out` may be 8-bit."""
    function = _GELU_TANH if approximate == "tanh" else code_of("approximate", approximate, _APPROXIMATIONS)
    return _activate(x, None, bias, None, function, out, backend)


def swiglu(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    values: Tensor | None = None,
    gate: str = "first",
    backend: str | None = None,
    out: Tensor | Fp8 | Int8 | None = None,
) -> Any:
    """silu(a) * b, where a is the "first" or the "second" half of x + bias, and b the other. x is [..., 2C].

    With `values`, a is all of x + bias, and b is `values`, of the same shape. `out` may be a, b or 8-bit.
    """
    return _gated(x, bias, values, gate, _SILU, out, backend)


def geglu(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    values: Tensor | None = None,
    gate: str = "first",
    approximate: str = "tanh",
    backend: str | None = None,
    out: Tensor | Fp8 | Int8 | None = None,
) -> Any:
    """`swiglu` with GELU in SiLU's place, in either of `bias_gelu`'s forms."""
    return _gated(x, bias, values, gate, code_of("approximate", approximate, _APPROXIMATIONS), out, backend)


def _gated(
    x: Tensor,
    bias: Tensor | None,
    values: Tensor | None,
    gate: str,
    function: int,
    out: Tensor | Fp8 | Int8 | None,
    backend: str | None,
) -> Any:
    gating = code_of("gate", gate, ("first", "second"))
    if values is not None:
        if gating:
            raise InputError("gate='second' chooses a half of x, but with values all of x is the gate")
        return _activate(x, values, bias, None, function, out, backend)
    check_rows("x", x)
    _check_bias(bias, x)
    if x.shape[-1] % 2:
        raise shape_error("x", x, "[..., 2C], half gates and half values")
    half = x.shape[-1] // 2
    halves = x[..., :half], x[..., half:]
    biases = (None, None) if bias is None else (bias[:half], bias[half:])
    return _activate(halves[gating], halves[1 - gating], biases[gating], biases[1 - gating], function, out, backend)


def _activate(
    x: Tensor,
    values: Tensor | None,
    bias: Tensor | None,
    values_bias: Tensor | None,
    function: int,
    out: Tensor | Fp8 | Int8 | None,
    backend: str | None,
) -> Any:
    tensor, scales, group = split_quantized(out)
    call = ActivationCall(x, values, bias, values_bias, tensor, scales, group, function)
    results = (
        ACTIVATION(call, backend) if has_three_axes(x) else at_any_rank(ACTIVATION, call, backend, ("x", "values"))
    )
    return results[0] if scales is None else out


class ActivationCall(NamedTuple):
    x: Tensor
    values: Tensor | None
    bias: Tensor | None
    values_bias: Tensor | None
    out: Tensor | None
    out_scales: Tensor | None
    group: int
    function: int


def _check_bias(bias: Tensor | None, x: Tensor) -> None:
    if bias is not None:
        check_tensor("bias", bias, x.device)
        if bias.shape != x.shape[-1:]:
            raise shape_error("bias", bias, f"[{x.shape[-1]}]")


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return upcast(x) if bias is None else upcast(x) + bias


class ActivationOp(Op):
    name = "activation"
    schema = (
        "Tensor x, Tensor? values, Tensor? bias, Tensor? values_bias, Tensor(a!) out, Tensor(b!)? out_scales, "
        "int group, int function"
    )
    call_type = ActivationCall
    outputs: ClassVar = {"out": ("x", "values"), "out_scales": ()}

    def checked(self, call: ActivationCall) -> tuple[ActivationCall, Results]:
        check_input("x", call.x, "BSC")
        _check_bias(call.bias, call.x)
        if call.values is not None:
            check_tensor("values", call.values, call.x.device, (call.x.dtype,))
            if call.values.shape != call.x.shape:
                raise shape_error("values", call.values, str(list(call.x.shape)))
        if call.out_scales is not None:
            return call, quantized_results(call.x, call.group)
        return call, ((call.x.shape, call.x.dtype), None)

    def reference(self, call: ActivationCall) -> tuple[Tensor, Tensor | None]:
        y = _biased(call.x, call.bias)
        y = F.silu(y) if call.function == _SILU else F.gelu(y, approximate=_APPROXIMATIONS[call.function])
        if call.values is not None:
            y = y * _biased(call.values, call.values_bias)
        if call.out_scales is None:
            return y.to(call.x.dtype).contiguous(), None
        return quantized(y, call.group)

    def variant(self, call: ActivationCall) -> tuple:
        flags = {"geglu": call.values is not None and call.function != _SILU, "erf": call.function == _GELU_ERF}
        named = [name for name, value in flags.items() if value]
        return call.x.shape[2], *named, *quantized_variant(call.out_scales, call.group)

    def sample(self, call: ActivationCall, draw: RandomInputs) -> ActivationCall:
        rows = 2, 3
        x = draw(call.x, *rows)
        values = draw(call.values, *rows)
        out = draw(call.out, *rows)
        scales = draw(call.out_scales, *rows)
        return ActivationCall(
            x, values, draw(call.bias), draw(call.values_bias), out, scales, call.group, call.function
        )


ACTIVATION = ActivationOp(cpu=cpu_backend("activation"), **gpu_backends("activation"), **triton_backends("activation"))
