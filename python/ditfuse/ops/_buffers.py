"""Reuses large CPU tensors' memory. The system hands out fresh memory a page fault at a time, which can cost many
times the work that fills it. A GPU's allocator keeps its blocks anyway."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

# Below this, malloc reuses memory itself.
SMALLEST = 2**20
_ALIGNMENT = 64

_idle: ContextVar[list[np.ndarray] | None] = ContextVar("ditfuse_buffers", default=None)


@contextlib.contextmanager
def reusing_buffers() -> Iterator[None]:
    """In this block and thread, `empty` takes over the memory of tensors that have died. Leaving it frees that."""
    idle: list[np.ndarray] = []
    token = _idle.set(idle)
    try:
        yield
    finally:
        _idle.reset(token)
        idle.clear()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """torch.empty, from reused memory where that is on."""
    if device.type != "cpu" or torch.compiler.is_compiling():
        return torch.empty(shape, dtype=dtype, device=device)
    idle = _idle.get()
    nbytes = math.prod(shape) * dtype.itemsize
    if idle is None or nbytes < SMALLEST:
        return torch.empty(shape, dtype=dtype, device=device)
    fitting = [(len(block), i) for i, block in enumerate(idle) if nbytes <= len(block) - _ALIGNMENT <= 2 * nbytes]
    # NumPy asks for huge pages.
    block = idle.pop(min(fitting)[1]) if fitting else np.empty(nbytes + _ALIGNMENT, np.uint8)
    lent = block[-block.ctypes.data % _ALIGNMENT :][:nbytes]
    weakref.finalize(lent, idle.append, block)  # torch holds `lent` until the last view of the tensor dies.
    return torch.from_numpy(lent).view(dtype).view(shape)
