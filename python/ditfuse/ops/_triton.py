"""The backend that launches ditfuse.triton_kernels. Triton is imported on first use."""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

from ..errors import DitfuseWarning, first_line
from ._backends import Backend, Call, dtype_refusal


@functools.cache
def _import_fault() -> str | None:
    try:
        importlib.import_module("triton")
    except ImportError as error:
        reason = f"Triton cannot be imported ({first_line(error)})"
        warnings.warn(f"{reason}, so its kernels are not used.", DitfuseWarning, stacklevel=2)
        return reason
    return None


@functools.cache
def _kernel_module(name: str) -> ModuleType:
    return importlib.import_module(f"ditfuse.triton_kernels.{name}")


def triton_backend(kernel: str) -> Backend:
    def refusal(call: Call) -> str | None:
        if not call[0].is_cuda and not (call[0].is_cpu and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"the tensors are on {call[0].device}; Triton needs a GPU, or TRITON_INTERPRET=1 for its interpreter"
        if reason := _import_fault() or dtype_refusal(call):
            return reason
        module = _kernel_module(kernel)
        return module.refusal(call) if hasattr(module, "refusal") else None

    def run(call: Call) -> None:
        # Triton launches on the current device's current stream.
        with torch.cuda.device_of(call[0]):
            _kernel_module(kernel).launch(*call)

    return Backend(run, refusal, needs_trial=True)
