"""Matrix products, each by the fastest route that the device has for its dtype."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import BackendError, InputError
from . import _buffers, _cards, _private, _tables
from ._activation import bias_gelu
from ._activation import swiglu as apply_swiglu
from ._arguments import check_tensor, needs_gradient, shape_error
from ._dispatch import needs_reference
from ._fp8 import Fp8, multiplies_fp8, scaled_product
from ._int8 import Int8
from ._int8_product import ACTIVATIONS, INT8_PRODUCT, ProductCall
from ._layout import check_outputs, check_storages, may_clobber
from ._norm import quantize_fp8, quantize_int8

_FEATURES = torch.cpu.get_capabilities()
# oneDNN makes torch's 16-bit products, and can be told to leave the newer instructions alone.
_CAPPED = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ("SSE41", "AVX", "AVX2", "AVX512_CORE")
_NATIVE_16_BIT = {
    torch.bfloat16: not _CAPPED and any(_FEATURES.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")),
    torch.float16: not _CAPPED and any(_FEATURES.get(name) for name in ("avx512_fp16", "amx_fp16")),
}
# MKL makes torch's fp32 products, and is slower than oneDNN on AMD's AVX-512 processors, except at small sizes.
_ONEDNN_LEADS = _FEATURES.get("avx512_f") and "AMD" in _FEATURES.get("cpu_name", "")
_ONEDNN_FROM = 2**25  # multiplications


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this CPU has product instructions for `dtype`. Without them, fp32 is several times faster."""
    return _NATIVE_16_BIT.get(dtype, True)


def linear(
    x: Tensor | Fp8 | Int8,
    weight: Tensor | Fp8 | Int8,
    bias: Tensor | None = None,
    *,
    gelu: bool = False,
    swiglu: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """torch.nn.functional.linear, multiplying in fp32 on a CPU that has no instructions for the 16-bit dtype.

    `out` may overlap x. With an `Int8` weight, x is quantised too. So it is with an `Fp8` one where the device
    multiplies fp8; elsewhere that is widened. `gelu` applies its tanh form last, and `swiglu` gives silu(a) * b for the
    result's halves. `backend` is one of `routes`, or for int8 one of that product's.
    """
    check_storages(x=x, weight=weight, bias=bias, out=out)
    if out is not None:
        check_tensor("out", out)
        check_outputs([out])
    if swiglu and (gelu or len(weight.values if isinstance(weight, (Fp8, Int8)) else weight) % 2):
        raise InputError("swiglu needs a weight with an even number of rows, and cannot go with gelu")
    if out is not None and needs_gradient(x, weight, bias):
        # out may be an input, and the backward pass needs that input as it was.
        x, weight = (t.clone() if isinstance(t, Tensor) else t for t in (x, weight))
    transformed = _private.is_transformed(*_parts(x), *_parts(weight), bias, out)
    followed = transformed or needs_gradient(x, bias)
    if isinstance(weight, Int8) and not followed:
        return _int8_linear(x, weight, bias, "gelu" if gelu else "swiglu" if swiglu else None, backend, out)
    if swiglu:
        return _into(out, _halves_multiplied(linear(x, weight, bias, backend=backend)))
    in_fp8 = isinstance(weight, Fp8) and takes_fp8(weight.values.shape, weight.dtype, weight.values.device)
    if isinstance(weight, Fp8) and in_fp8 and not followed:
        _check_route(backend, [])
        return _activated(_into(out, _fp8_product(x, weight, bias)), gelu)
    backend = None if isinstance(weight, Int8) else backend
    x, weight = (t.widened() if isinstance(t, (Fp8, Int8)) else t for t in (x, weight))
    shape = *x.shape[:-1], len(weight)
    if out is not None and out.shape != shape:
        raise shape_error("out", out, str(list(shape)))
    if x.is_cpu and not multiplies_natively(x.dtype):
        operands = _cast(x, torch.float32), _cast(weight, torch.float32), None if bias is None else bias.float()
        in_epilogue = gelu and backend == "onednn/gelu"
        wide = linear(*operands, gelu=in_epilogue, backend=backend)
        return _activated(_cast(wide, x.dtype) if out is None else out.copy_(wide), gelu and not in_epilogue)
    tracked = torch.is_grad_enabled()
    if backend not in (None, "auto"):
        _check_route(backend, routes(x, weight, bias, gelu))
        tracked = tracked and any(t is not None and t.requires_grad for t in (x, weight, bias))
    if tracked or transformed or torch.compiler.is_compiling() or x.ndim < 2 or _is_autocast(x):
        return _activated(_into(out, torch.nn.functional.linear(x, weight, bias)), gelu)
    route = backend if backend not in (None, "auto") else _tuned_route(x, weight, bias, gelu) or fixed_route(x, weight)
    if route == "onednn/gelu":
        return _into(out, _private.onednn_product()(x, weight, bias, "gelu", [], "tanh"))
    if route == "onednn":
        return _activated(_into(out, _private.onednn_product()(x, weight, bias, "none", [], "")), gelu)
    if route == "blas/gelu":
        assert bias is not None
        return _into(out, _private.activated_product()(bias, x.flatten(0, -2), weight.T, use_gelu=True).view(shape))
    return _activated(_blas(x, weight, bias, out), gelu)


def routes(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> list[str]:
    """The ways to make this product. blas is torch's own: MKL for fp32 on x86, and cuBLAS or hipBLAS on a GPU."""
    alike = weight.dtype == x.dtype and (bias is None or (bias.dtype, bias.shape) == (x.dtype, weight.shape[:1]))
    if not alike or x.shape[-1] != weight.shape[-1] or not x.numel():
        return ["blas"]
    if _cards.card_of(x.device):  # On a CPU that epilogue is GELU's other form.
        has_epilogue = gelu and bias is not None and x.itemsize == 2 and _private.activated_product() is not None
        return ["blas", "blas/gelu"] if has_epilogue else ["blas"]
    if x.is_cpu and x.dtype != torch.float64 and weight.is_contiguous() and _onednn_multiplies(x.dtype):
        return ["blas", "onednn", "onednn/gelu"] if gelu else ["blas", "onednn"]
    return ["blas"]


def _check_route(backend: str | None, known: list[str]) -> None:
    if backend not in (None, "auto", *known):
        raise BackendError(f"the {backend} backend cannot run linear: this product takes {', '.join(['auto', *known])}")


def fixed_route(x: Tensor, weight: Tensor) -> str:
    leads = _ONEDNN_LEADS and x.dtype == torch.float32 and x.numel() * len(weight) >= _ONEDNN_FROM
    return "onednn" if leads and "onednn" in routes(x, weight, None, False) else "blas"


def linear_form(weight: Tensor, bias: Tensor | None, gelu: bool) -> str:
    """As `Op.form`."""
    extras = " bias" * (bias is not None) + " gelu" * gelu
    return f"linear {str(weight.dtype)[6:]} {weight.shape[-1]}-to-{len(weight)}{extras}"


def _tuned_route(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> str | None:
    if not _tables.tables_for(x.device):
        return None
    race = _tables.race_for(x.device, linear_form(weight, bias, gelu), (math.prod(x.shape[:-1]),))
    return race.winner if race and race.winner in routes(x, weight, bias, gelu) else None


def _blas(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is not None and may_clobber(out, x, weight, bias):
        return out.copy_(_blas(x, weight, bias, None))
    if out is None and x.is_cpu and x.numel() * len(weight) >= _ONEDNN_FROM:
        out = _buffers.empty((*x.shape[:-1], len(weight)), x.dtype, x.device)
    if out is None or not out.is_contiguous():
        return _into(out, torch.nn.functional.linear(x, weight, bias))
    if bias is None:
        torch.mm(x.flatten(0, -2), weight.T, out=out.flatten(0, -2))
    else:
        torch.addmm(bias, x.flatten(0, -2), weight.T, out=out.flatten(0, -2))
    return out


def _activated(y: Tensor, gelu: bool) -> Tensor:
    if not gelu:
        return y
    if y.ndim == 3:
        return bias_gelu(y, out=y)
    return y.copy_(bias_gelu(_as_tokens(y)).view(y.shape))


def takes_fp8(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the products of such an `Fp8` weight are made in fp8."""
    return dtype == torch.bfloat16 and not any(size % 16 for size in shape) and multiplies_fp8(device)


def _as_tokens(x: Tensor) -> Tensor:
    """[B, S, C], as the kernels take it."""
    return x if x.ndim == 3 else x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])


def _halves_multiplied(y: Tensor) -> Tensor:
    """In the first half's place, unless that is needed for a gradient."""
    rows = _as_tokens(y)
    half = y.shape[-1] // 2
    return apply_swiglu(rows, out=None if needs_reference(y) else rows[..., :half]).view(*y.shape[:-1], half)


def _fp8_product(x: Tensor | Fp8 | Int8, weight: Fp8, bias: Tensor | None) -> Tensor:
    x = x.widened() if isinstance(x, Int8) else x
    shape = *(x.values if isinstance(x, Fp8) else x).shape[:-1], len(weight.values)
    x = x if isinstance(x, Fp8) else quantize_fp8(_as_tokens(x))
    if x.values.shape[-1] != weight.values.shape[1]:
        raise InputError(f"x has {x.values.shape[-1]} channels, and the weight takes {weight.values.shape[1]}")
    if not x.values.numel():
        return x.scales.new_empty(shape, dtype=weight.dtype)
    return scaled_product(Fp8(x.values.flatten(0, -2), x.scales.flatten(0, -2), x.dtype), weight, bias).view(shape)


def _int8_linear(
    x: Tensor | Fp8 | Int8,
    weight: Int8,
    bias: Tensor | None,
    activation: str | None,
    backend: str | None,
    out: Tensor | None,
) -> Tensor:
    x = x.widened() if isinstance(x, Fp8) else x
    *leading, channels = (x.values if isinstance(x, Int8) else x).shape
    if channels != weight.values.shape[-1]:
        raise InputError(f"x has {channels} channels, and the weight takes {weight.values.shape[-1]}")
    x = x if isinstance(x, Int8) else quantize_int8(_as_tokens(x), weight.group)
    if x.group != weight.group:
        raise InputError(f"x is rotated in groups of {x.group}, and the weight in groups of {weight.group}")
    shape = *leading, len(weight.values) // (2 if activation == "swiglu" else 1)
    if out is not None and out.shape != shape:
        raise shape_error("out", out, str(list(shape)))
    result = out if out is not None and out.ndim == 3 else _buffers.empty(shape, x.dtype, x.values.device)
    tensors = _as_tokens(x.values), _as_tokens(x.scales), weight.values, weight.scales, bias, _as_tokens(result)
    INT8_PRODUCT(ProductCall(*tensors, ACTIVATIONS.index(activation)), backend)
    return result if result is out else _into(out, result)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and out.shape != result.shape:
        raise shape_error("out", out, str(list(result.shape)))
    return result if out is None else out.copy_(result)


def _parts(operand: Tensor | Fp8 | Int8) -> tuple[Tensor, ...]:
    return (operand.values, operand.scales) if isinstance(operand, (Fp8, Int8)) else (operand,)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """In reused memory, unless a transform must make the result."""
    return x.to(dtype) if _private.is_transformed(x) else _buffers.empty(x.shape, dtype, x.device).copy_(x)


def _is_autocast(x: Tensor) -> bool:
    return x.is_cpu and torch.is_autocast_enabled("cpu")


def _onednn_multiplies(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or _private.onednn_product() is None:
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and _private.onednn_has_bf16())
