"""What a backend is, and which one a call asks for."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import BackendError
from . import _cards
from ._arguments import KERNEL_DTYPES

KERNEL_BACKENDS = ("cuda", "hip", "triton", "cpu", "torch")
LIBRARY_BACKENDS = ("sdpa", "cudnn", "flash", "aiter", "sage")
# hopper is in no automatic order: until it has passed on a card, only a tuning table or the caller selects it.
ATTENTION_BACKENDS = (*KERNEL_BACKENDS, "hopper", *LIBRARY_BACKENDS)

# A NamedTuple of one op's arguments, outputs included. The first is the tensor that decides the device.
Call = Any


# Gives a call's results as new tensors, in the order of its outputs.
Make = Callable[[Call], Sequence[Tensor | None]]


class Backend(NamedTuple):
    run: Callable[[Call], None]
    # Why it cannot take this call, or None.
    refusal: Callable[[Call], str | None]
    # Whether each variant is compared with the reference before its first use. On a GPU, all are.
    needs_self_check: bool = False
    # Whether automatic mode leaves it until last for this call, because the others are faster.
    outpaced: Callable[[Call], bool] = lambda call: False
    # For a library, which allocates its own results: what `run` calls before it copies them into the outputs.
    maker: Callable[[Call], Make | None] = lambda call: None
    # Given a call that it has run, a quicker `run` for calls of the same layouts and alignment.
    repeater: Callable[[Call], Callable[[Call], None]] | None = None
    lossy: bool = False


def making(make: Make, refusal: Callable[[Call], str | None]) -> Backend:
    """A library's attention as a backend."""

    def run(call: Call) -> None:
        for out, result in zip((call.out, call.lse), make(call), strict=True):
            if out is not None:
                out.copy_(result)

    return Backend(run, refusal, maker=lambda call: make)


def dtype_refusal(call: Call) -> str | None:
    if any(getattr(value, "dtype", None) is torch.float64 for value in call):
        return f"it takes {', '.join(map(str, KERNEL_DTYPES))}, not torch.float64"
    return None


def backend_order(op: str, device: torch.device | str) -> tuple[str, ...]:
    """The backends that automatic mode tries for the op of this name on a device, after a tuning table's choice."""
    device = torch.device(device)
    last = {"attention": "sdpa", "int8_attention": "widened", "int8_product": "blas"}
    if not (card := _cards.card_of(device)):
        return *["cpu"] * (device.type == "cpu"), *filter(None, [last.get(op)]), "torch"
    if op == "int8_attention":
        # Triton reaches the newer matrix instructions of Hopper and the B200, and our kernel does not.
        ours = ("triton", "cuda") if card.capability // 10 in (9, 10) else ("cuda", "triton")
        return *(["triton"] if card.is_amd else ours), last[op], "torch"
    if op in ("int8_product", "dequantize", "quantize_heads"):
        return "triton", *filter(None, [last.get(op)]), "torch"
    if op != "attention":
        return "hip" if card.is_amd else "cuda", "triton", "torch"
    if card.is_amd:
        return "aiter", "flash", "sdpa", "hip", "triton", "torch"
    # Only on these does cuDNN lead, and only their tensor cores have instructions that Triton uses and cuda does not.
    if card.capability // 10 in (9, 10):
        return "cudnn", "flash", "sdpa", "triton", "cuda", "torch"
    return "flash", "sdpa", "cuda", "triton", "torch"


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
