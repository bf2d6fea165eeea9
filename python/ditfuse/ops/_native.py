"""The backend that calls the compiled C++ module, with pointers, sizes and strides."""

import functools
import importlib
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from ..errors import BackendError, DitfuseWarning, first_line
from ._backends import Backend, Call, dtype_refusal

# The order is that of DType in csrc/common/arguments.h.
_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.float8_e4m3fn,
    torch.int8,
    torch.uint8,
)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


def _build_record() -> dict[str, str]:
    file = Path(__file__).parents[1] / "build_info.json"
    return json.loads(file.read_text()) if file.exists() else {}


def build_info() -> dict[str, str]:
    """What the build did for each kind of device, in its own words."""
    return {kind: summary for kind, summary in _build_record().items() if kind != "source"}


def source_digest() -> str:
    """Of the C++ and CUDA that were built."""
    return _build_record().get("source", "")


@functools.cache
def cpu_module() -> ModuleType | str:
    """The module, or why it is missing."""
    try:
        return importlib.import_module("ditfuse._cpu")
    except ModuleNotFoundError:
        reason = "the C++ kernels were " + build_info().get("cpu", "not built (ditfuse is not installed)")
    except ImportError as error:
        reason = f"the C++ kernels do not load ({first_line(error)})"
    slower = "On the CPU, the fused ops run in plain PyTorch, several times slower."
    warnings.warn(f"{reason}. {slower}", DitfuseWarning, stacklevel=2)
    return reason


def instruction_set(module: ModuleType) -> str:
    """The fastest that this processor has, unless DITFUSE_CPU_ISA names another."""
    name = os.environ.get("DITFUSE_CPU_ISA") or module.instruction_sets[0]
    if name not in module.instruction_sets:
        raise BackendError(f"DITFUSE_CPU_ISA is {name!r}; this processor has {', '.join(module.instruction_sets)}")
    return name


def as_fields(call: Call) -> tuple:
    """The call as csrc/common/binding.h reads it."""
    return tuple(
        (v.data_ptr(), DTYPE_CODES[v.dtype], v.itemsize, v.shape, v.stride()) if isinstance(v, Tensor) else v
        for v in call
    )


@dataclass(frozen=True)
class Compiled:
    """A `Backend.run` that ends in a compiled module, which the launch cache can then call directly."""

    # For a device, the function that takes a call `as_fields`.
    bind: Callable[[torch.device], Callable[[tuple], None]]

    def __call__(self, call: Call) -> None:
        self.bind(call[0].device)(as_fields(call))


def cpu_backend(kernel: str) -> Backend:
    def refusal(call: Call) -> str | None:
        if not call[0].is_cpu:
            return f"the tensors are on {call[0].device}"
        if getattr(call, "out_scales", None) is not None and not call.group:
            return "it does not write fp8"
        module = cpu_module()
        return module if isinstance(module, str) else dtype_refusal(call)

    def bind(device: torch.device) -> Callable[[tuple], None]:
        module = cpu_module()
        assert not isinstance(module, str)
        function = getattr(module, kernel)
        position = module.instruction_sets.index(instruction_set(module))
        # OpenMP's own thread count follows torch's only on the thread that set it.
        return lambda fields: function(fields, position, torch.get_num_threads())

    return Backend(Compiled(bind), refusal)
