"""The cached path: a call laid out like an earlier one skips the checks, torch's dispatcher and the backend search."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _buffers
from ._backends import Call, Make, scoped_backends
from ._layout import PLAIN_TYPES, extent, overlap_range
from ._native import Compiled, as_fields
from ._private import backend_variables, layout_guard, mark_written

if TYPE_CHECKING:
    from ._dispatch import Op


def is_plain(call: Call, tensors: int) -> bool:
    """Whether the dispatcher would hand every argument on as it is. The call starts with this many tensors."""
    if call[0].is_meta or not all(type(option) in (bool, int, float) for option in call[tensors:]):
        return False
    return all(t is None or (type(t) in PLAIN_TYPES and not t.is_neg() and t.data_ptr()) for t in call[:tensors])


def launch_key(call: Call, tensors: int, backend: str | None, spare: bool) -> tuple:
    """What a cached launch depends on, besides layouts. The shape is here to keep the lists of launches short."""
    return call[0].shape, call[tensors:], backend, spare, scoped_backends.get(), backend_variables()


class CachedLaunch:
    """How to repeat one call on other tensors of the same layouts. `run` is written for speed."""

    def __init__(self, op: "Op", given: Call, ran: Call, backend: str, make: Make | None) -> None:
        """`given` is the call as the caller made it, and `ran` as the backend took it. `make` leaves outputs alone."""
        self._backends = op.backends
        self._name = backend
        self._backend = op.backends[backend]
        run = self._backend.run
        self._call_type = type(ran)
        self._make = make
        self._run = self._backend.repeater(ran) if self._backend.repeater else run
        self._launch = run.bind(ran[0].device) if isinstance(run, Compiled) else None
        self._blank = [None if isinstance(value, Tensor) else value for value in ran]
        # What a compiled module is told of each tensor, after its address.
        layouts = [f[1:] if isinstance(f, tuple) else () for f in (as_fields(ran) if self._launch else self._blank)]
        self._slots = slots = [i for i, value in enumerate(given) if isinstance(value, Tensor)]
        outputs = [i for i, name in enumerate(ran._fields) if name in op.outputs and ran[i] is not None]
        # An output that is an input, as most are, needs no checks of its own.
        twins = {i: j for i in outputs for j in slots if j not in outputs and given[i] is given[j] is ran[j]}
        self._twins = list(twins.items())
        distinct = [i for i in slots if i not in twins]
        # Dynamo's guard is several times faster than Python. Each tensor has its own, since one refuses to see a
        # tensor twice.
        self._guards = [(i, layout_guard(given[i]), given[i].itemsize, extent(given[i]), layouts[i]) for i in distinct]
        self._absent = [i for i, value in enumerate(given) if value is None]
        self._views = [(i, ran[i].shape) for i in slots if given[i].shape != ran[i].shape]
        self._needs_no_grad = any(given[i].requires_grad for i in slots)
        self._needs_alignment = _minds_alignment(op, ran, backend)

        self._outputs = [(i, *_allocator(ran[i], given), layouts[i]) for i in outputs]
        # Outputs were safe to write at these distances from the tensors that they come near.
        self._distances: list[tuple[int, int, int]] = []
        self._apart: list[tuple[int, int, int, int]] = []
        for i, j in itertools.product([twins.get(i, i) for i in outputs if i in slots], distinct):
            low, high = overlap_range(given[i], given[j])
            distance = given[j].data_ptr() - given[i].data_ptr()
            if not low < distance < high:
                self._apart.append((i, j, low, high))
            elif i != j:
                self._distances.append((i, j, distance))

    def run(self, call: Call) -> list[Tensor] | None:
        """The results, or None if this launch does not fit the call."""
        for i in self._absent:
            if call[i] is not None:
                return None
        fields: list[Any] = self._blank.copy()
        for i, fits, itemsize, span, layout in self._guards:
            if not fits(tensor := call[i]):
                return None
            if tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + span:
                return None
            fields[i] = (tensor.data_ptr(),) + layout  # noqa: RUF005
        for i, j in self._twins:
            if call[i] is not call[j]:
                return None
            fields[i] = fields[j]
        for i, j, low, high in self._apart:
            if low < fields[j][0] - fields[i][0] < high:
                return None
        for i, j, distance in self._distances:
            if fields[j][0] - fields[i][0] != distance:
                return None
        if (
            (self._needs_no_grad and torch.is_grad_enabled())
            or (self._needs_alignment and not self._aligned(fields))
            or self._backends[self._name] is not self._backend
        ):
            return None

        if self._make:
            return [result for result in self._make(self._call_type(*self._values(call))) if result is not None]
        results = []
        for i, allocate, like, layout in self._outputs:
            if (out := call[i]) is None:
                out = allocate(call[like])
                fields[i] = (out.data_ptr(),) + layout  # noqa: RUF005
            else:
                mark_written(out)
            results.append(out)
        if self._launch is None:
            self._run_on_tensors(call, results)
        else:
            self._launch(tuple(fields))
        return results

    def _aligned(self, fields: list[Any]) -> bool:
        bits = 0
        for i in self._slots:
            bits |= fields[i][0]
        return bits % 16 == 0

    def _values(self, call: Call) -> list[Any]:
        values = self._blank.copy()
        for i in self._slots:
            values[i] = call[i]
        for i, shape in self._views:
            values[i] = call[i].view(*shape)
        return values

    def _run_on_tensors(self, call: Call, results: list[Tensor]) -> None:
        values = self._values(call)
        for output, out in zip(self._outputs, results, strict=True):
            values[output[0]] = out
        self._run(self._call_type(*values))


@functools.cache
def _guards_work() -> bool:
    """They are private to torch. If a release changes them, calls must get slower rather than wrong."""
    pairs = torch.zeros(2, 2, dtype=torch.complex64, device="cpu")
    square = pairs.imag
    negated = pairs.conj().imag  # It differs only in a dispatch key.
    others = None, square.T, square[:1], square.view(torch.int32), pairs.to("meta").imag, negated
    try:
        fits = layout_guard(square)
        return fits(pairs.real) and not any(map(fits, others))
    except (AttributeError, TypeError):
        return False


def _allocator(out: Tensor, call: Call) -> tuple[Callable[[Tensor], Tensor], int]:
    """The quickest way to make another such output, and which of the call's tensors to pass to it."""
    shape = out.shape
    strides = out.stride()
    dtype = out.dtype
    device = out.device
    if out.is_cpu and out.nbytes >= _buffers.SMALLEST:
        return lambda _: _buffers.empty(shape, dtype, device), 0
    for i, like in enumerate(call[:2]):
        if like is not None and (like.shape, like.stride(), like.dtype) == (shape, strides, dtype):
            return torch.empty_like, i
    return lambda _: torch.empty(*shape, dtype=dtype, device=device), 0


def _minds_alignment(op: "Op", call: Call, backend: str) -> bool:
    return op.is_self_checked(backend, call) or not call[0].is_cpu


def can_cache(op: "Op", given: Call, ran: Call, backend: str) -> bool:
    """Whether nothing but layouts decided how this call ran."""
    for before, after in zip(given, ran, strict=True):
        if not isinstance(before, Tensor):
            continue
        was_copied = not isinstance(after, Tensor) or before.data_ptr() != after.data_ptr()
        has_checked_values = before.is_cpu and not before.is_floating_point()
        if was_copied or has_checked_values or (_minds_alignment(op, ran, backend) and before.data_ptr() % 16):
            return False
    # A kernel first met during graph capture has yet to pass its self-check.
    return _guards_work() and not (ran[0].is_cuda and torch.cuda.is_current_stream_capturing())
