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


class _Pool:
    """The blocks that no tensor is using."""

    def __init__(self) -> None:
        self._idle: list[np.ndarray] = []
        self._is_open = True

    def take(self, size: int) -> np.ndarray:
        fitting = [(len(block), i) for i, block in enumerate(self._idle) if _serves(len(block), size)]
        if fitting:
            return self._idle.pop(min(fitting)[1])
        # The new block can do the work of those just below it. Growing lengths would leave one behind at each step.
        self._idle = [block for block in self._idle if not _serves(size, len(block))]
        return np.empty(size, np.uint8)  # NumPy asks for huge pages.

    def give_back(self, block: np.ndarray) -> None:
        if self._is_open:
            self._idle.append(block)

    def close(self) -> None:
        self._is_open = False
        self._idle.clear()


def _serves(block: int, size: int) -> bool:
    """A small tensor must not hold a large block."""
    return size <= block <= 2 * size


_pool: ContextVar[_Pool | None] = ContextVar("ditfuse_buffers", default=None)


@contextlib.contextmanager
def reusing_buffers() -> Iterator[None]:
    """In this block and thread, `empty` takes over the memory of tensors that have died. Leaving it frees that."""
    pool = _Pool()
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)
        pool.close()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """torch.empty, from reused memory where that is on."""
    if device.type != "cpu" or torch.compiler.is_compiling():
        return torch.empty(shape, dtype=dtype, device=device)
    pool = _pool.get()
    nbytes = math.prod(shape) * dtype.itemsize
    if pool is None or nbytes < SMALLEST:
        return torch.empty(shape, dtype=dtype, device=device)
    block = pool.take(nbytes + _ALIGNMENT)
    lent = block[-block.ctypes.data % _ALIGNMENT :][:nbytes]
    weakref.finalize(lent, pool.give_back, block)  # torch holds `lent` until the last view of the tensor dies.
    return torch.from_numpy(lent).view(dtype).view(shape)
