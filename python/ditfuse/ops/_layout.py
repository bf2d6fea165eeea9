"""Gives kernels the memory that they assume: all there, with unit last strides, and outputs that clobber nothing."""

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ._backends import Call, Make

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# (sizes, strides in elements, bytes per element)
Layout = tuple[tuple[int, ...], tuple[int, ...], int]


@functools.lru_cache(maxsize=1024)
def _extent(layout: Layout, period: int = 0) -> int:
    """Bytes from the first element to the end of the last, leaving out axes that step by a multiple of `period`."""
    sizes, strides, itemsize = layout
    steps = ((size - 1, stride * itemsize) for size, stride in zip(sizes, strides, strict=True))
    return itemsize + sum(count * step for count, step in steps if not period or step % period)


@functools.lru_cache(maxsize=1024)
def _interleaved_may_overlap(a: Layout, b: Layout, distance: int) -> bool:
    # Parts of a fused QKV interleave, yet keep to separate stretches of each row: look at addresses modulo a stride.
    periods = {stride * itemsize for _, strides, itemsize in (a, b) for stride in strides if stride}
    return not any(_extent(a, period) <= distance % period <= period - _extent(b, period) for period in periods)


def _layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.itemsize


def extent(tensor: Tensor) -> int:
    """Bytes from its first element to the end of its last."""
    return _extent(_layout(tensor))


def has_address(tensor: Tensor) -> bool:
    """Whether its pointer and strides say where its elements are. They do not for a wrapper, or on the meta device."""
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not tensor.is_nested
    is_in_memory = tensor.layout == torch.strided and (tensor.is_cpu or tensor.is_cuda)
    return is_ordinary and is_in_memory and torch.func.debug_unwrap(tensor) is tensor


def _storage_needed(tensor: Tensor) -> int:
    size = tensor.nbytes if tensor.is_contiguous() else extent(tensor)
    return size and int(tensor.storage_offset()) * tensor.itemsize + size


def _is_surely_stored(value: Any) -> bool:
    """A quick answer for most arguments."""
    if type(value) not in PLAIN_TYPES:
        return not isinstance(value, (Tensor, tuple))
    try:
        return value.untyped_storage().nbytes() >= _storage_needed(value)
    except RuntimeError:  # It is sparse, nested, or a transform's wrapper.
        return False


def check_storages(**arguments: Any) -> None:
    """A tensor keeps its shape when its storage is resized, which is how FSDP and offloading libraries free one."""
    if torch.compiler.is_compiling():
        return
    for name, value in arguments.items():
        if value is None or _is_surely_stored(value):
            continue
        if isinstance(value, tuple) and hasattr(value, "scales"):
            check_storages(**{f"{name}'s {part}": getattr(value, part) for part in ("values", "scales")})
        elif isinstance(value, Tensor) and has_address(tensor := torch.func.debug_unwrap(value)):
            held = tensor.untyped_storage().nbytes()
            if held < (needed := _storage_needed(tensor)):
                raise InputError(f"{name} needs {needed} bytes of storage and has {held}: that was freed or shrunk")


def overlap_range(a: Tensor, b: Tensor) -> tuple[int, int]:
    """No byte is shared unless b's address less a's lies strictly between these."""
    return -_extent(_layout(b)), _extent(_layout(a))


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """False only if no byte is shared."""
    low, high = overlap_range(a, b)
    distance = b.data_ptr() - a.data_ptr()
    if 0 in a.shape or 0 in b.shape or not low < distance < high:
        return False
    return _interleaved_may_overlap(_layout(a), _layout(b), distance)


def may_clobber(out: Tensor, *inputs: Tensor | None) -> bool:
    if not has_address(out):
        return False
    start = out.data_ptr()
    end = start + (out.nbytes if out.is_contiguous() else extent(out))
    for tensor in inputs:
        if tensor is None:
            continue
        # A quick answer for most.
        is_dense = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided and tensor.is_contiguous()
        if is_dense and not start - tensor.nbytes < tensor.data_ptr() < end:
            continue
        if has_address(tensor) and may_overlap(out, tensor):
            return True
    return False


@functools.lru_cache(maxsize=64)
def _offsets_repeat(axes: tuple[tuple[int, int], ...]) -> bool:
    if math.prod(size for size, _ in axes) > 1 + sum((size - 1) * stride for size, stride in axes):
        return True
    offsets = functools.reduce(np.add.outer, [np.arange(size) * stride for size, stride in axes])
    return len(np.unique(offsets)) < offsets.size


def _overlaps_itself(out: Tensor) -> bool:
    axes = tuple((size, stride) for size, stride in zip(out.shape, out.stride(), strict=True) if size > 1)
    for i, (_, stride) in enumerate(axes):
        # In any slice or permutation, an axis steps past all that the axes with smaller steps reach.
        reach = sum((size - 1) * step for j, (size, step) in enumerate(axes) if j != i and step <= stride)
        if stride <= reach:
            return torch.compiler.is_compiling() or _offsets_repeat(axes)
    return False


def check_outputs(outputs: list[Tensor]) -> None:
    for out in outputs:
        if not out.is_contiguous() and _overlaps_itself(out):
            kind = "an expanded tensor" if 0 in out.stride() else "a view that overlaps itself"
            raise InputError(f"out is {kind}, whose elements share memory")
    if len(outputs) < 2 or torch.compiler.is_compiling():
        return
    if any(itertools.starmap(may_overlap, itertools.combinations(filter(has_address, outputs), 2))):
        raise InputError("the two tensors of out overlap")


def _has_dense_rows(layout: Layout) -> bool:
    return layout[1][-1] == 1 or layout[0][-1] == 1


def conform(call: Call, outputs: dict[str, tuple[str, ...]]) -> tuple[Call, dict[str, Tensor]]:
    """The call with stand-ins for just those tensors that a kernel cannot take, and the outputs to copy back."""
    inputs = []
    copies = {}
    staged = {}
    for name, tensor in zip(call._fields, call, strict=True):
        if name not in outputs and isinstance(tensor, Tensor):
            if _has_dense_rows(layout := _layout(tensor)):
                address = tensor.data_ptr()
                inputs.append((name, layout, address, address + _extent(layout)))
            else:
                copies[name] = tensor.contiguous()
    for name, in_place_inputs in outputs.items():
        if (out := getattr(call, name)) is None:
            continue
        layout = _layout(out)
        address = out.data_ptr()
        usable = _has_dense_rows(layout)
        end = address + _extent(layout)
        for other, other_layout, other_address, other_end in inputs:
            if usable and address < other_end and other_address < end:
                in_place = other in in_place_inputs and (address, layout) == (other_address, other_layout)
                usable = in_place or not _interleaved_may_overlap(layout, other_layout, other_address - address)
        if not usable:
            staged[name] = torch.empty_like(out, memory_format=torch.contiguous_format)
    return call._replace(**copies, **staged) if copies or staged else call, staged


def finished(make: Make, contiguous: bool) -> Make:
    """A library lays its results out as it likes, which is mostly as its inputs are."""
    return (lambda call: [None if t is None else t.contiguous() for t in make(call)]) if contiguous else make


UNALIGNED = "it needs rows that start on 16-byte boundaries"


def rows_aligned(tensor: Tensor) -> bool:
    """Whether every row starts on a 16-byte boundary. The stride of an axis of size 1 is never used."""
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return math.gcd(tensor.data_ptr(), math.gcd(*strides) * tensor.itemsize) % 16 == 0
