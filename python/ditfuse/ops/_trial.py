"""Trust, then use: a kernel variant must match the reference on a small input before it sees real data."""

import math
from typing import TYPE_CHECKING, overload

import torch
from torch import Tensor

from ..errors import first_line
from ._backends import Backend, Call
from ._layout import rows_aligned

if TYPE_CHECKING:
    from ._op import Op

_FP32_TOLERANCE = 1e-4


def layout_class(value: object) -> tuple | None:
    """What, besides sizes, makes a kernel treat a tensor differently: dtype, and whether it can use wide accesses."""
    if not isinstance(value, Tensor):
        return None
    return value.dtype, value.data_ptr() % 16 == 0, rows_aligned(value)


class Sampler:
    """Makes small random tensors of the same layout class as real ones, without touching the global generator."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    @overload
    def __call__(self, like: Tensor, *leading: int, below: int = 2) -> Tensor: ...
    @overload
    def __call__(self, like: None, *leading: int, below: int = 2) -> None: ...
    def __call__(self, like: Tensor | None, *leading: int, below: int = 2) -> Tensor | None:
        """`leading` replaces the first sizes. Integers are drawn from 0 up to `below`."""
        if like is None:
            return None
        *rows, width = shape = (*leading, *like.shape[len(leading) :])
        _, pointer_aligned, aligned = layout_class(like) or ()
        pitch, offset = -(-width // 8) * 8 + (not aligned), int(not pointer_aligned)
        memory = like.new_zeros(math.prod(rows) * pitch + offset)
        if like.is_floating_point():
            values = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        else:
            values = torch.randint(below, shape, generator=self._generator, device="cpu")
        return memory[offset:].view(*rows, pitch)[..., :width].copy_(values)


def run_trial(op: "Op", backend: Backend, call: Call) -> str | None:
    """What is wrong with the backend's kernel for this call's variant, or None."""
    sample = op.sample(call, Sampler())
    # On the CPU, where TF32 and a faulty device cannot touch it.
    expected = op.reference(op.call_type(*[value.cpu() if isinstance(value, Tensor) else value for value in sample]))
    try:
        backend.run(sample)
        results = [None if (out := getattr(sample, name)) is None else out.cpu() for name in op.outputs]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"it failed to launch ({first_line(error)})"
    for result, wanted in zip(results, expected, strict=True):
        if result is None or wanted is None:
            continue
        tolerance = max(op.trial_tolerance * torch.finfo(wanted.dtype).eps, _FP32_TOLERANCE)
        result, wanted = result.double(), wanted.double()
        difference = torch.where(result == wanted, 0, result - wanted)
        distance = difference.norm() / wanted[wanted.isfinite()].norm().clamp(min=1e-3)
        if not distance <= tolerance:
            return f"on a small input it differs from the reference (relative error {distance:.1e})"
    return None
