"""Every private name of torch or CPython that ops and layers use. Without any of them, calls are slower and as right.

Each is looked up when it is used, so that a missing one cannot fail an import.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable)

_VARIABLES = "DITFUSE_BACKEND", "DITFUSE_CPU_ISA"
_KEYS = tuple(map(os.environ.encodekey, _VARIABLES)) if hasattr(os.environ, "encodekey") else ()


def backend_variables() -> tuple:
    """Changes whenever they do. os.environ.get spends a microsecond on each that is not set."""
    try:
        stored = os.environ._data  # type: ignore[attr-defined]
        return stored.get(_KEYS[0]), stored.get(_KEYS[1])
    except (AttributeError, IndexError):
        return tuple(map(os.environ.get, _VARIABLES))


def is_watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler may expect to see ops pass through the dispatcher."""
    try:
        return bool(
            torch._C._len_torch_dispatch_stack()
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
            or torch.autograd.profiler._is_profiler_enabled
            or torch.autograd.forward_ad._current_level >= 0
        )
    except AttributeError:
        return True


def is_transformed(*values: Any) -> bool:
    """Whether torch.func or forward-mode differentiation follows these tensors, as neither can through a kernel."""
    try:
        if torch._C._are_functorch_transforms_active():
            return True
        if torch.autograd.forward_ad._current_level < 0:
            return False
    except AttributeError:
        pass
    tensors = [value for value in values if isinstance(value, Tensor)]
    # Most transforms wrap new tensors too, as our outputs would be.
    if not torch.compiler.is_compiling() and any(map(_is_wrapped, (torch.empty(0), *tensors))):
        return True
    return any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def _is_wrapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor) is not tensor


def layout_guard(tensor: Tensor) -> Callable[[Any], bool]:
    """Compares dispatch keys, dtype, device, sizes and strides with this tensor's. The launch cache tries it first."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def mark_written(tensor: Tensor) -> None:
    try:
        torch._C._increment_version((tensor,))
    except (AttributeError, TypeError):
        torch.autograd.graph.increment_version(tensor)


def current_stream(device: torch.device) -> int:
    try:
        return torch._C._cuda_getCurrentRawStream(device.index)
    except (AttributeError, TypeError):  # This builds an object, which takes microseconds.
        return torch.cuda.current_stream(device).cuda_stream


def current_device() -> int:
    try:
        return torch._C._cuda_getDevice()
    except AttributeError:
        return torch.cuda.current_device()


def without_autocast(device: torch.device) -> Any:
    try:
        return torch._C._DisableAutocast()
    except AttributeError:
        return torch.autocast(device.type, enabled=False)


def constant_when_compiled(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def torch_sdpa() -> Callable[..., Tensor]:
    """Not by its public name, to which a user may have assigned our drop-in."""
    try:
        return torch._C._nn.scaled_dot_product_attention
    except AttributeError:
        return torch.ops.aten.scaled_dot_product_attention


# Kernels that torch has under no public name. Each of these gives None if it has gone, and its route is then left out.


def cpu_attention() -> Any:
    return getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


def gpu_attention(aten: Any, kernel: str) -> Any:
    return getattr(aten, f"_scaled_dot_product_{kernel}_attention", None)


def int8_product() -> Any:
    return getattr(torch, "_int_mm", None)


def fp8_product() -> Any:
    return getattr(torch, "_scaled_mm", None)


def activated_product() -> Any:
    return getattr(torch, "_addmm_activation", None)


def onednn_product() -> Any:
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def onednn_has_bf16() -> bool:
    return getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)()
