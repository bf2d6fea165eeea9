"""The product of int8 rows and int8 weights, with the scales, the bias and the activation in its epilogue."""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _cards, _private
from ._arguments import check_tensor, shape_error, upcast
from ._backends import Backend, dtype_refusal
from ._dispatch import Op, Results
from ._native import cpu_backend
from ._self_check import RandomInputs
from ._triton import triton_backends

# The order is that of Activation in csrc/common/arguments.h.
ACTIVATIONS = (None, "gelu", "swiglu")
# Beyond it, a sum could overflow 32 bits.
_DEEPEST = 2**16
# So many sums at a time are held in memory where there is no epilogue.
_SUMS_AT_ONCE = 2**24
_FEATURES = torch.cpu.get_capabilities()


class ProductCall(NamedTuple):
    x: Tensor
    x_scales: Tensor
    weight: Tensor
    weight_scales: Tensor
    bias: Tensor | None
    out: Tensor
    activation: int


def _epilogue(sums: Tensor, x_scales: Tensor, call: ProductCall) -> Tensor:
    y = (sums * x_scales).mul_(call.weight_scales.T)
    y = y if call.bias is None else y.add_(call.bias)
    if ACTIVATIONS[call.activation] == "swiglu":
        gates, values = y.chunk(2, -1)
        return F.silu(gates).mul_(values)
    return F.gelu(y, approximate="tanh") if call.activation else y


def _token_slices(call: ProductCall) -> list[tuple[int, slice]]:
    step = max(_SUMS_AT_ONCE // max(len(call.weight), 1), 32)
    batch, tokens, _ = call.x.shape
    return [(sample, slice(start, start + step)) for sample in range(batch) for start in range(0, tokens, step)]


def _run_blas(call: ProductCall) -> None:
    for rows in _token_slices(call):
        x = call.x[rows]
        padded = x.contiguous() if len(x) > 16 else F.pad(x, (0, 0, 0, 32 - len(x)))  # cuBLAS's needs over 16 rows.
        sums = _private.int8_product()(padded, call.weight.T)
        call.out[rows] = _epilogue(sums[: len(x)], call.x_scales[rows], call)


def _blas_refusal(call: ProductCall) -> str | None:
    if _private.int8_product() is None:
        return "this PyTorch has no int8 product"
    if not _cards.card_of(call.x.device) and not (call.x.is_cpu and _FEATURES.get("avx512_vnni")):
        return "torch has a fast int8 product only on GPUs and with AVX-512 VNNI"
    if any(size % 8 for size in call.weight.shape) or not call.weight.is_contiguous():
        return "it needs a contiguous weight whose sides are multiples of 8"
    return dtype_refusal(call)


class ProductOp(Op):
    name = "int8_product"
    schema = (
        "Tensor x, Tensor x_scales, Tensor weight, Tensor weight_scales, Tensor? bias, Tensor(a!) out, int activation"
    )
    call_type = ProductCall
    outputs: ClassVar = {"out": ()}
    backend_names = ("triton", "cpu", "blas", "torch")

    def checked(self, call: ProductCall) -> tuple[ProductCall, Results]:
        x = call.x
        check_tensor("x's values", x, None, (torch.int8,))
        check_tensor("the weight's values", call.weight, x.device, (torch.int8,))
        columns = len(call.weight)
        if call.weight.shape != (columns, x.shape[2]):
            raise shape_error("weight", call.weight, f"[outputs, {x.shape[2]}], to match x")
        for name, scales, shape in (
            ("x's", call.x_scales, x.shape[:2]),
            ("the weight's", call.weight_scales, (columns,)),
        ):
            check_tensor(f"{name} scales", scales, x.device, (torch.float32,))
            if scales.shape != (*shape, 1):
                raise shape_error(f"{name} scales", scales, str([*shape, 1]))
        if call.bias is not None:
            check_tensor("bias", call.bias, x.device)
            if call.bias.shape != (columns,):
                raise shape_error("bias", call.bias, f"[{columns}]")
        check_tensor("out", call.out, x.device)
        halves = 2 if ACTIVATIONS[call.activation] == "swiglu" else 1
        return call, (((*x.shape[:2], columns // halves), call.out.dtype),)

    def reference(self, call: ProductCall) -> tuple[Tensor]:
        """float64 holds every sum exactly."""
        weight = call.weight.double()
        out = torch.empty_like(call.out, memory_format=torch.contiguous_format)
        wide = upcast(out[:0]).dtype
        for rows in _token_slices(call):
            out[rows] = _epilogue((call.x[rows].double() @ weight.T).to(wide), call.x_scales[rows], call)
        return (out,)

    def refusal(self, name: str, call: ProductCall) -> str | None:
        return f"its widest x is {_DEEPEST}" if call.x.shape[2] > _DEEPEST else super().refusal(name, call)

    def variant(self, call: ProductCall) -> tuple:
        return (
            f"{call.x.shape[2]}-to-{len(call.weight)}",
            str(call.out.dtype)[6:],
            *filter(None, [ACTIVATIONS[call.activation]]),
        )

    def sample_kind(self, call: ProductCall) -> tuple[int]:
        return (call.weight_scales.stride(0),)

    def sample(self, call: ProductCall, draw: RandomInputs) -> ProductCall:
        # Two tiles and a ragged third, along the tokens and the columns. The depth, which kernels are made for, stays.
        rows = 1, 261
        columns = 528 + len(call.weight) % 16
        out = draw(call.out, *rows, columns * call.out.shape[2] // len(call.weight))
        weight = draw(call.weight, columns)
        weight = weight.contiguous() if call.weight.is_contiguous() else weight
        x_scales = draw(call.x_scales, *rows).mul_(2**-12 / call.x.shape[2] ** 0.5)
        # Their stride is compiled into Triton's kernel.
        step = call.weight_scales.stride(0)
        weight_scales = (
            draw(call.weight_scales, columns * max(step, 1)).contiguous().as_strided((columns, 1), (step, 1))
        )
        return ProductCall(
            draw(call.x, *rows), x_scales, weight, weight_scales, draw(call.bias, columns), out, call.activation
        )


INT8_PRODUCT = ProductOp(
    # torch's product can use matrix tiles (AMX), and ours cannot.
    cpu=cpu_backend("int8_product")._replace(outpaced=lambda call: bool(_FEATURES.get("amx_int8"))),
    blas=Backend(_run_blas, _blas_refusal, needs_self_check=True),
    **triton_backends("int8_product"),
)
