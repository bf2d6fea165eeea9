"""Matrix products, each by the fastest route that the device has for its dtype."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import InputError
from . import _buffers
from ._arguments import shape_error
from ._fp8 import Fp8, multiplies_fp8
from ._norm import quantize_fp8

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


def linear(x: Tensor | Fp8, weight: Tensor | Fp8, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """torch.nn.functional.linear, multiplying in fp32 on a CPU that has no instructions for the 16-bit dtype.

    `out` must not overlap x. With an `Fp8` weight, x ([B, S, C]) is quantised too where the device multiplies fp8;
    elsewhere the weight is widened.
    """
    if isinstance(weight, Fp8) and takes_fp8(weight.values.shape, weight.dtype, weight.values.device):
        return _into(out, _fp8_product(x if isinstance(x, Fp8) else quantize_fp8(x), weight, bias))
    x, weight = (t.widened() if isinstance(t, Fp8) else t for t in (x, weight))
    shape = *x.shape[:-1], len(weight)
    if out is not None and out.shape != shape:
        raise shape_error("out", out, str(list(shape)))
    if x.is_cpu and not multiplies_natively(x.dtype):
        wide = linear(_in_fp32(x), _in_fp32(weight), None if bias is None else bias.float())
        return (_buffers.empty(shape, x.dtype, x.device) if out is None else out).copy_(wide)
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or x.ndim < 2 or _is_autocast(x):
        return _into(out, torch.nn.functional.linear(x, weight, bias))
    if x.is_cpu and x.numel() * len(weight) >= _ONEDNN_FROM:
        if _suits_onednn(x, weight):
            return _into(out, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))
        out = _buffers.empty(shape, x.dtype, x.device) if out is None else out
    if out is None or not out.is_contiguous():
        return _into(out, torch.nn.functional.linear(x, weight, bias))
    if bias is None:
        torch.mm(x.flatten(0, -2), weight.T, out=out.flatten(0, -2))
    else:
        torch.addmm(bias, x.flatten(0, -2), weight.T, out=out.flatten(0, -2))
    return out


def takes_fp8(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the products of such an `Fp8` weight are made in fp8."""
    return dtype == torch.bfloat16 and not any(size % 16 for size in shape) and multiplies_fp8(device)


def _fp8_product(x: Fp8, weight: Fp8, bias: Tensor | None) -> Tensor:
    shape = *x.values.shape[:-1], len(weight.values)
    if x.values.shape[-1] != weight.values.shape[1]:
        raise InputError(f"x has {x.values.shape[-1]} channels, and the weight takes {weight.values.shape[1]}")
    if not x.values.numel():
        return x.scales.new_empty(shape, dtype=weight.dtype)
    rows, scales = x.values.flatten(0, -2), x.scales.flatten(0, -2)
    return torch._scaled_mm(rows, weight.values.T, scales, weight.scales.T, bias, out_dtype=weight.dtype).view(shape)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and out.shape != result.shape:
        raise shape_error("out", out, str(list(result.shape)))
    return result if out is None else out.copy_(result)


def _in_fp32(x: Tensor) -> Tensor:
    return _buffers.empty(x.shape, torch.float32, x.device).copy_(x)


def _is_autocast(x: Tensor) -> bool:
    return x.is_cpu and torch.is_autocast_enabled("cpu")


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    fits = x.dtype == weight.dtype == torch.float32 and weight.is_contiguous() and x.shape[-1] == weight.shape[1]
    return bool(_ONEDNN_LEADS and fits and torch.backends.mkldnn.is_available())
