"""The backends that launch ditfuse.triton_kernels. Triton is imported on first use."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from ..errors import DitfuseWarning, first_line
from . import _cards
from ._backends import Backend, Call, dtype_refusal

_INTERNALS_MOVED = AttributeError, LookupError, TypeError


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


def _lacks_tensor_cores(call: Call) -> bool:
    """Or has small tiles. Then SDPA is faster even with a mask that it cannot skip."""
    card = _cards.card_of(call.q.device)
    return card is not None and (call.q.itemsize == 4 or call.q.shape[3] > 256 or not card.has_bf16)


def _backend(kernel: str, variant: str | None) -> Backend:
    def refusal(call: Call) -> str | None:
        card = _cards.card_of(call[0].device)
        if not card and not (call[0].is_cpu and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"the tensors are on {call[0].device}; Triton needs a GPU, or TRITON_INTERPRET=1 for its interpreter"
        if reason := _import_fault() or dtype_refusal(call):
            return reason
        module = _kernel_module(kernel)
        return module.refusal(call, card and card.architecture, variant) if hasattr(module, "refusal") else None

    def run(call: Call) -> None:
        # Triton launches on the current device's current stream.
        with torch.cuda.device_of(call[0]):
            _kernel_module(kernel).prepare(*call, variant).run()

    def repeater(first: Call) -> Callable[[Call], None]:
        distinct = [value.detach() if isinstance(value, Tensor) else value for value in first]
        try:
            with torch.cuda.device_of(first[0]):
                repeat = _kernel_module(kernel).prepare(*distinct, variant).repeater(distinct)
        except _INTERNALS_MOVED:
            return run

        def quickly(call: Call) -> None:
            nonlocal repeat
            try:
                with torch.cuda.device_of(call[0]):
                    repeat(call)
            except _INTERNALS_MOVED:  # Arguments are refused before anything is launched.
                repeat = run
                run(call)

        return quickly

    backend = Backend(run, refusal, needs_self_check=True, repeater=repeater)
    return backend._replace(outpaced=_lacks_tensor_cores) if kernel == "attention" else backend


def triton_backends(kernel: str) -> dict[str, Backend]:
    variants = _kernel_module("tilings").VARIANTS.get(kernel, ())
    return {"triton": _backend(kernel, None), **{f"triton/{name}": _backend(kernel, name) for name in variants}}
