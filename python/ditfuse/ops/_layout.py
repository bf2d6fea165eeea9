"""Gives kernels the memory layout that they assume: unit last strides, and outputs that clobber no input."""

import functools

import torch
from torch import Tensor

from ..errors import InputError
from ._backends import Call

# (sizes, strides in elements, bytes per element)
Layout = tuple[tuple[int, ...], tuple[int, ...], int]


def _extent(layout: Layout, period: int = 0) -> int:
    """Bytes from the first element to the end of the last, leaving out axes that step by a multiple of `period`."""
    sizes, strides, itemsize = layout
    steps = ((size - 1, stride * itemsize) for size, stride in zip(sizes, strides, strict=True))
    return itemsize + sum(count * step for count, step in steps if not period or step % period)


@functools.lru_cache(maxsize=1024)
def _layouts_may_overlap(a: Layout, b: Layout, distance: int) -> bool:
    if distance >= _extent(a) or -distance >= _extent(b):
        return False
    # Parts of a fused QKV interleave, yet keep to separate stretches of each row: look at addresses modulo a stride.
    periods = {stride * itemsize for _, strides, itemsize in (a, b) for stride in strides if stride}
    return not any(_extent(a, period) <= distance % period <= period - _extent(b, period) for period in periods)


def _layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.itemsize


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """False only if no byte is shared."""
    distance = b.data_ptr() - a.data_ptr()
    if not -b.untyped_storage().nbytes() < distance < a.untyped_storage().nbytes():
        return False
    return a.numel() > 0 and b.numel() > 0 and _layouts_may_overlap(_layout(a), _layout(b), distance)


def check_outputs(outputs: list[Tensor]) -> None:
    for out in outputs:
        if 0 in out.stride() and any(s == 0 and n > 1 for n, s in zip(out.shape, out.stride(), strict=True)):
            raise InputError("out is an expanded tensor, whose elements share memory")
    if len(outputs) == 2 and may_overlap(*outputs):
        raise InputError("the two tensors of out overlap")


def _is_dense_row(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] == 1


def conform(call: Call, outputs: dict[str, tuple[str, ...]]) -> tuple[Call, dict[str, Tensor]]:
    """The call with stand-ins for just those tensors that a kernel cannot take, and the outputs to copy back."""
    inputs = {n: t for n, t in zip(call._fields, call, strict=True) if isinstance(t, Tensor) and n not in outputs}
    copies = {name: tensor.contiguous() for name, tensor in inputs.items() if not _is_dense_row(tensor)}
    staged = {}
    for name, in_place_inputs in outputs.items():
        out = getattr(call, name)
        if out is None:
            continue
        clobbers = any(
            may_overlap(out, tensor)
            and not (
                other in in_place_inputs and (out.data_ptr(), _layout(out)) == (tensor.data_ptr(), _layout(tensor))
            )
            for other, tensor in inputs.items()
        )
        if clobbers or not _is_dense_row(out):
            staged[name] = torch.empty_like(out, memory_format=torch.contiguous_format)
    return call._replace(**copies, **staged) if copies or staged else call, staged
