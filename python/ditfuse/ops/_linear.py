"""Matrix products that avoid a processor's slow dtypes."""

import torch
from torch import Tensor

from ._arguments import shape_error

_FEATURES = torch.cpu.get_capabilities()
_NATIVE_16_BIT = {
    torch.bfloat16: any(_FEATURES.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")),
    torch.float16: any(_FEATURES.get(name) for name in ("avx512_fp16", "amx_fp16")),
}


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this CPU has product instructions for `dtype`. Without them, fp32 is several times faster."""
    return _NATIVE_16_BIT.get(dtype, True)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """torch.nn.functional.linear, multiplying in fp32 on a CPU that has no instructions for the 16-bit dtype.

    `out` must not overlap x. Where it is contiguous, the product is written straight into it.
    """
    if out is not None and out.shape != (*x.shape[:-1], len(weight)):
        raise shape_error("out", out, str([*x.shape[:-1], len(weight)]))
    if x.is_cpu and not multiplies_natively(x.dtype):
        wide = torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float())
        return wide.to(x.dtype) if out is None else out.copy_(wide)
    if out is None:
        return torch.nn.functional.linear(x, weight, bias)
    if not out.is_contiguous() or x.ndim < 2 or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return out.copy_(torch.nn.functional.linear(x, weight, bias))
    if bias is None:
        torch.mm(x.flatten(0, -2), weight.T, out=out.flatten(0, -2))
    else:
        torch.addmm(bias, x.flatten(0, -2), weight.T, out=out.flatten(0, -2))
    return out
