"""What a backend is, and which one a call asks for."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from ..errors import BackendError
from ._arguments import KERNEL_DTYPES

KERNEL_BACKENDS = ("cuda", "hip", "triton", "cpu", "torch")
# On a GPU these take plain dense attention only.
LIBRARY_BACKENDS = ("sdpa", "cudnn", "flash", "aiter", "sage")
ATTENTION_BACKENDS = (*KERNEL_BACKENDS, *LIBRARY_BACKENDS)

# A NamedTuple of one op's arguments, outputs included. The first is the tensor that decides the device.
Call = Any


class Backend(NamedTuple):
    run: Callable[[Call], None]
    # Why it cannot take this call, or None.
    refusal: Callable[[Call], str | None]
    # Whether each variant is compared with the reference before its first use.
    needs_trial: bool = False
    # Whether automatic mode passes over it for this call, because the next one is faster.
    outpaced: Callable[[Call], bool] = lambda call: False


def dtype_refusal(call: Call) -> str | None:
    if any(getattr(value, "dtype", None) is torch.float64 for value in call):
        return f"it takes {', '.join(map(str, KERNEL_DTYPES))}, not torch.float64"
    return None


@functools.cache
def backend_order(op: str, device: torch.device | str) -> tuple[str, ...]:
    """The backends that automatic mode tries for the op of this name on a device, first to last."""
    device = torch.device(device)
    if device.type == "cpu":
        return ("cpu", "sdpa", "torch") if op == "attention" else ("cpu", "torch")
    if device.type != "cuda":
        return ("sdpa", "torch") if op == "attention" else ("torch",)
    ours = ("hip" if torch.version.hip else "cuda", "triton", "torch")
    if op != "attention":
        return ours
    # The libraries take only plain dense attention, and lead for that until ours is measured to be faster.
    if torch.version.hip:
        return ("aiter", "sdpa", *ours)
    return ("cudnn", "flash", "sdpa", *ours) if torch.cuda.get_device_capability(device)[0] >= 9 else ("sdpa", *ours)


def check_name(name: str, known: tuple[str, ...]) -> None:
    if name != "auto" and name not in known:
        raise BackendError(f"there is no backend {name!r} for this op; choose auto or one of {', '.join(known)}")


scoped_backends: ContextVar[tuple[str | None, str | None]] = ContextVar("ditfuse_backends", default=(None, None))


@contextlib.contextmanager
def use_backend(kernels: str | None = None, *, attention: str | None = None) -> Iterator[None]:
    """Name the backend for ops called without one, in this block and thread. `attention` overrides it for that op."""
    check_name(kernels or "auto", KERNEL_BACKENDS)
    check_name(attention or "auto", ATTENTION_BACKENDS)
    outer_kernels, outer_attention = scoped_backends.get()
    token = scoped_backends.set((kernels or outer_kernels, attention or kernels or outer_attention))
    try:
        yield
    finally:
        scoped_backends.reset(token)


def default_backend(op: str) -> str:
    """What the op of this name would use if called here without `backend=`: a name, or "auto"."""
    if scoped := scoped_backends.get()[op == "attention"]:
        return scoped
    name = os.environ.get("DITFUSE_BACKEND") or "auto"
    if name != "auto" and name not in ATTENTION_BACKENDS:
        raise BackendError(f"DITFUSE_BACKEND is {name!r}; it must be auto or one of {', '.join(ATTENTION_BACKENDS)}")
    return name if op == "attention" or name in KERNEL_BACKENDS else "auto"
