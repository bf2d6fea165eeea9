"""Matrix products that avoid a processor's slow dtypes."""

import torch
from torch import Tensor

_FEATURES = torch.cpu.get_capabilities()
_NATIVE_16_BIT = {
    torch.bfloat16: any(_FEATURES.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")),
    torch.float16: any(_FEATURES.get(name) for name in ("avx512_fp16", "amx_fp16")),
}


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this CPU has product instructions for `dtype`. Without them, fp32 is several times faster."""
    return _NATIVE_16_BIT.get(dtype, True)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch.nn.functional.linear, multiplying in fp32 on a CPU that has no instructions for the 16-bit dtype."""
    if not x.is_cpu or multiplies_natively(x.dtype):
        return torch.nn.functional.linear(x, weight, bias)
    return torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
