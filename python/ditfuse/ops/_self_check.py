"""Trust, then use: a kernel variant must match the reference on a small input before it sees real data."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

import torch
from torch import Tensor

from ..errors import first_line, is_out_of_memory
from ._backends import Backend, Call
from ._layout import rows_aligned

if TYPE_CHECKING:
    from ._dispatch import Op

_FP32_TOLERANCE = 1e-4
_LOSSY_TOLERANCE = 0.1
_INT8_EPSILON = 2**-5  # About one level, relative to a typical value.


def layout_class(value: object) -> tuple | None:
    """What, besides sizes, makes a kernel treat a tensor differently: dtype, alignment and the order of its axes."""
    if not isinstance(value, Tensor):
        return None
    heads_first = value.ndim == 4 and min(value.shape[1:3]) > 1 and value.stride(2) > value.stride(1)
    return value.dtype, value.data_ptr() % 16 == 0, rows_aligned(value), heads_first


class RandomInputs:
    """Makes small random tensors of the same layout class as real ones, without touching the global generator."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    @overload
    def __call__(self, like: Tensor, *leading: int, below: int = 2) -> Tensor: ...
    @overload
    def __call__(self, like: None, *leading: int, below: int = 2) -> None: ...
    def __call__(self, like: Tensor | None, *leading: int, below: int = 2) -> Tensor | None:
        """`leading` replaces the first sizes. Integers are drawn from 0 up to `below`, and int8 from all."""
        if like is None:
            return None
        *rows, width = shape = (*leading, *like.shape[len(leading) :])
        _, pointer_aligned, aligned, heads_first = layout_class(like) or ()
        unit = 16 if like.itemsize == 1 else 8
        pitch = -(-width // unit) * unit + (not aligned)
        offset = int(not pointer_aligned)
        if heads_first:
            rows[1:3] = rows[2], rows[1]
        # Tokens lie apart, as those of a fused QKV do.
        spaced = [*rows[:2], 3, *rows[2:]] if len(rows) > 1 and not heads_first else rows
        memory = like.new_zeros(math.prod(spaced) * pitch + offset)[offset:].view(*spaced, pitch)[..., :width]
        memory = memory.transpose(1, 2) if heads_first else memory if spaced is rows else memory[:, :, 0]
        if like.is_floating_point():
            values = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        elif like.dtype == torch.int8:
            values = torch.randint(-128, 128, shape, generator=self._generator, device="cpu")
        else:
            values = torch.randint(below, shape, generator=self._generator, device="cpu")
        return memory.copy_(values)


def relative_error(result: Tensor, wanted: Tensor) -> float:
    """RMS, where equal infinities agree."""
    result = result.float()
    wanted = wanted.float()
    difference = torch.where(result == wanted, 0, result - wanted)
    return float(difference.norm() / wanted.nan_to_num(posinf=0, neginf=0).norm().clamp(min=1e-3))


def mismatch(results: Sequence[Tensor | None], expected: Sequence[Tensor | None], epsilons: float) -> float | None:
    """The first error that is beyond this many of its dtype's epsilon."""
    for result, wanted in zip(results, expected, strict=True):
        if result is not None and wanted is not None:
            error = relative_error(result, wanted)
            epsilon = _INT8_EPSILON if wanted.dtype == torch.int8 else torch.finfo(wanted.dtype).eps
            if not error <= max(epsilons * epsilon, _FP32_TOLERANCE):
                return error
    return None


def self_check(op: "Op", backend: Backend, call: Call) -> str | None:
    """What is wrong with the backend's kernel for this call's variant, or None."""
    if call[0].is_cuda:  # An error from earlier work must come out here, or this kernel would be blamed for it.
        torch.cuda.synchronize(call[0].device)
    sample = op.sample(call, RandomInputs())
    # On the CPU, where TF32 and a faulty device cannot touch it.
    expected = op.reference(op.call_type(*[value.cpu() if isinstance(value, Tensor) else value for value in sample]))
    try:
        backend.run(sample)
        results = [None if (out := getattr(sample, name)) is None else out.cpu() for name in op.outputs]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"it failed to launch ({first_line(error)})"
    epsilons = _LOSSY_TOLERANCE / torch.finfo(call[0].dtype).eps if backend.lossy else op.tolerance(call)
    distance = mismatch(results, expected, epsilons)
    return (
        None if distance is None else f"on a small input it differs from the reference (relative error {distance:.1e})"
    )
