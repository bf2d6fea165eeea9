"""Other people's attention kernels, for plain dense attention. None is given a dtype that it would cast."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import first_line
from ._backends import Backend
from ._cpu_sdpa import run_cpu_sdpa
from ._layout import rows_aligned
from ._masks import AttentionCall

_UNALIGNED = "it needs rows that start on 16-byte boundaries"


def _dense_refusal(call: AttentionCall) -> str | None:
    if call.kv_lens is not None or call.key_bias is not None or call.block_mask is not None or call.return_lse:
        return "it takes no kv_lens, key_bias, block_mask or return_lse"
    # Libraries disagree on where the diagonal lies otherwise.
    return "it needs q and k of one length to be causal" if call.causal and call.q.shape[1] != call.k.shape[1] else None


def _gpu_refusal(call: AttentionCall) -> str | None:
    return None if call.q.is_cuda else f"the tensors are on {call.q.device}"


def _torch_refusal(call: AttentionCall, *kernels: str) -> str | None:
    """Keeps SDPA from its last resort, which builds every score."""
    if not all(map(rows_aligned, call[:3])):
        return _UNALIGNED
    cuda: Any = torch.backends.cuda
    q, k, v = (t.transpose(1, 2) for t in (call.q, call.k, call.v))
    params = cuda.SDPAParams(q, k, v, None, 0.0, call.causal, q.shape[1] != k.shape[1])
    if any(getattr(cuda, f"can_use_{kernel}_attention")(params) for kernel in kernels):
        return None
    return f"PyTorch's {' or '.join(kernels)} kernel does not take these tensors"


def _sdpa_refusal(call: AttentionCall) -> str | None:
    if call.q.is_cpu:
        return None
    return _dense_refusal(call) or (_torch_refusal(call, "flash", "cudnn", "efficient") if call.q.is_cuda else None)


def _call_sdpa(call: AttentionCall) -> None:
    assert call.out is not None
    q, k, v, out = (t.transpose(1, 2) for t in (call.q, call.k, call.v, call.out))
    # Not by its public name, to which a user may have assigned our drop-in.
    sdpa = torch._C._nn.scaled_dot_product_attention
    with torch.autocast(q.device.type, enabled=False):
        out.copy_(sdpa(q, k, v, is_causal=call.causal, scale=call.scale, enable_gqa=q.shape[1] != k.shape[1]))


def _run_cudnn(call: AttentionCall) -> None:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        _call_sdpa(call)


@functools.cache
def _find(module: str, name: str) -> Callable | str:
    try:
        return getattr(importlib.import_module(module), name)
    except ModuleNotFoundError:
        return f"{module} is not installed"
    except Exception as error:  # A wheel built for another torch fails in many ways.
        return f"{module} cannot be imported ({first_line(error)})"


def _flash(device: torch.device) -> Callable | str:
    """FlashAttention 3 on Hopper, else FlashAttention 2."""
    if not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9:
        third = _find("flash_attn_interface", "flash_attn_func")
        if callable(third):
            return third
    return _find("flash_attn", "flash_attn_func")


def _flash_options(function: Callable, call: AttentionCall) -> dict[str, Any]:
    return {"softmax_scale": call.scale, "causal": call.causal}


@functools.cache
def _takes(function: Callable, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _aiter_options(function: Callable, call: AttentionCall) -> dict[str, Any]:
    nearest_even = {"how_v3_bf16_cvt": 0} if _takes(function, "how_v3_bf16_cvt") else {}
    return {**_flash_options(function, call), **nearest_even}


def _sage_options(function: Callable, call: AttentionCall) -> dict[str, Any]:
    return {"tensor_layout": "NHD", "sm_scale": call.scale, "is_causal": call.causal}


def _library(
    find: Callable[[torch.device], Callable | str],
    options: Callable[[Callable, AttentionCall], dict[str, Any]],
    widths: range | tuple[int, ...] = range(8, 257, 8),
    lossy: bool = False,
) -> Backend:
    def refusal(call: AttentionCall) -> str | None:
        if reason := _gpu_refusal(call) or _dense_refusal(call):
            return reason
        if isinstance(function := find(call.q.device), str):
            return function
        if call.q.itemsize != 2:
            return f"it takes fp16 or bf16, not {call.q.dtype}"
        if call.q.shape[3] not in widths:
            return f"it takes heads of {widths[0]}, {widths[1]}, ... {widths[-1]}"
        return None if all(map(rows_aligned, call[:3])) else _UNALIGNED

    def run(call: AttentionCall) -> None:
        function = find(call.q.device)
        assert callable(function) and call.out is not None
        # SageAttention 1 centres k in place, and 2 changes the current device.
        k = call.k.clone() if lossy else call.k
        with torch.cuda.device_of(call.q):
            result = function(call.q, k, call.v, **options(function, call))
        # Older FlashAttention 3 builds always add the log-sum-exp.
        call.out.copy_(result if isinstance(result, Tensor) else result[0])

    return Backend(run, refusal, needs_trial=not lossy)


LIBRARIES = {
    "sdpa": Backend(lambda call: (run_cpu_sdpa if call.q.is_cpu else _call_sdpa)(call), _sdpa_refusal),
    "cudnn": Backend(
        _run_cudnn, lambda call: _gpu_refusal(call) or _dense_refusal(call) or _torch_refusal(call, "cudnn"), True
    ),
    "flash": _library(_flash, _flash_options),
    "aiter": _library(lambda device: _find("aiter", "flash_attn_func"), _aiter_options),
    "sage": _library(lambda device: _find("sageattention", "sageattn"), _sage_options, (64, 96, 128), lossy=True),
}
