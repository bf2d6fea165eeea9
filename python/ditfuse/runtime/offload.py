"""Moves weights between the checkpoint, host memory and the device, from outside the modules that use them."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..io.stored import read_together
from ..io.weight import Weight

# What a GPU's allocator gives. A weight's alignment can change a product's bits, so it is the same in every placement.
ALIGNMENT = 512
_PAGE = 4096
_PORTABLE = 1  # Pinned for every GPU's context.


def buffer_of(nbytes: int, device: torch.device | str, pinned: bool = False) -> Tensor:
    if torch.device(device).type != "cpu" or nbytes < 2**22:
        return torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned)
    # NumPy asks for huge pages. Faulting small ones in takes longer than reading the file.
    block = np.empty(nbytes + 2 * _PAGE, np.uint8)
    aligned = block[-block.ctypes.data % _PAGE :][:nbytes]
    if pinned:  # torch's own pinned allocator would round the size up to a power of two.
        runtime: Any = torch.cuda.cudart()
        torch.cuda.check_error(int(runtime.cudaHostRegister(aligned.ctypes.data, nbytes, _PORTABLE)))
        weakref.finalize(aligned, _unpin, runtime, aligned.ctypes.data, block).atexit = False
    return torch.from_numpy(aligned)


def _unpin(runtime: Any, address: int, block: np.ndarray) -> None:
    """The block is given so that it lives until this has run."""
    runtime.cudaHostUnregister(address)


def _starts(weights: Sequence[Weight]) -> list[int]:
    return [0, *itertools.accumulate(-(-weight.nbytes // ALIGNMENT) * ALIGNMENT for weight in weights)]


def group_bytes(weights: Sequence[Weight]) -> int:
    return _starts(weights)[-1]


def blocks_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost module lists, each with the prefix of its tensors' names."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield f"{prefix}{name}.", child
        else:
            yield from blocks_of(child, f"{prefix}{name}.")


class WeightGroup:
    """Weights that travel together, in one buffer. While they are away, the module has meta tensors."""

    def __init__(self, root: nn.Module, weights: Sequence[Weight], device: torch.device) -> None:
        self.weights = weights
        self._device = device
        self._starts = _starts(weights)
        self.nbytes = self._starts[-1]
        self.buffer: Tensor | None = None
        self.host: Tensor | None = None  # Without this copy, each visit to the device reads the checkpoint.
        self._holders = [[_holder(root, name) for name in weight.names] for weight in weights]
        self._away = self._parameters(buffer_of(self.nbytes, "meta"))
        self.bind(None)

    def views(self, buffer: Tensor) -> list[Tensor]:
        return [w.view(buffer[start : start + w.nbytes]) for w, start in zip(self.weights, self._starts, strict=False)]

    def _parameters(self, buffer: Tensor) -> list[nn.Parameter]:
        return [nn.Parameter(view, requires_grad=False) for view in self.views(buffer)]

    def read(self, buffer: Tensor, only: set[Weight] | None = None) -> Tensor:
        plain = []
        for weight, view in zip(self.weights, self.views(buffer), strict=True):
            if only is not None and weight not in only:
                continue
            if type(weight) is Weight and not weight.deltas:
                plain += weight.targets(view)
            else:
                weight.read_into(view, self._device)
        read_together(plain)
        return buffer

    def fill(self, buffer: Tensor) -> Tensor:
        if self.host is None:
            return self.read(buffer)
        buffer[: self.nbytes].copy_(self.host, non_blocking=True)
        return buffer

    def bind(self, buffer: Tensor | None) -> None:
        self.buffer = buffer
        parameters = self._away if buffer is None else self._parameters(buffer)
        for holders, values in zip(self._holders, parameters, strict=True):
            for tensors, name in holders:
                tensors[name] = values


def _holder(root: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    path, _, attribute = name.rpartition(".")
    owner = root.get_submodule(path)
    return owner._parameters if attribute in owner._parameters else owner._buffers, attribute


class _Slot:
    """A reused buffer. On a GPU, its events keep the copy stream and the compute stream out of each other's way."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.buffer = buffer_of(nbytes, device)
        self.filled, self.used = (torch.cuda.Event() if device.type == "cuda" else None for _ in range(2))
        self.group: WeightGroup | None = None
        self.fetch: Future[None] | None = None
        self.mark_used()  # The allocator's last tenant may still be running.

    def mark_used(self) -> None:
        if self.used is not None:
            self.used.record(torch.cuda.current_stream(self.buffer.device))


class LayerwiseOffloader:
    """Lends each block its weights while it runs, and fetches the next block's meanwhile."""

    def __init__(self, blocks: Sequence[tuple[nn.Module, WeightGroup]], device: torch.device) -> None:
        self._groups = dict(blocks)
        groups = [group for _, group in blocks]
        # A first guess at the order, which each pass corrects.
        self._next = dict(zip(groups, groups[1:] + groups[:1], strict=True))
        self._last: WeightGroup | None = None
        self._slots = [_Slot(max(group.nbytes for group in groups), device) for _ in range(2)]
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # A new thread starts on GPU 0, and would open a context there.
        select = functools.partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._fetcher = ThreadPoolExecutor(1, "ditfuse-prefetch", select)
        self._hooks = []
        for block, group in blocks:
            self._hooks += [
                block.register_forward_pre_hook(lambda *_, group=group: self._lend(group)),
                block.register_forward_hook(lambda *_, group=group: self._take_back(group), always_call=True),
            ]

    def expect(self, blocks: Sequence[nn.Module]) -> None:
        self._next.update(itertools.pairwise(self._groups[block] for block in blocks))

    def _fetch(self, slot: _Slot, group: WeightGroup) -> None:
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            if slot.used is not None:
                slot.used.wait(self._stream)
            group.fill(slot.buffer)
            if slot.filled is not None:
                slot.filled.record(self._stream)

    def _start(self, slot: _Slot, group: WeightGroup) -> None:
        if slot.group is not group:
            slot.group = group
            slot.fetch = self._fetcher.submit(self._fetch, slot, group)

    def _lend(self, group: WeightGroup) -> None:
        if self._last is not None:
            self._next[self._last] = group
        self._last = group
        if self._slots[1].group is group:
            self._slots.reverse()
        now, spare = self._slots
        self._start(now, group)
        if self._next[group] is not group:
            self._start(spare, self._next[group])
        assert now.fetch is not None
        now.group = None  # Until it has arrived whole.
        now.fetch.result()
        now.group = group
        if now.filled is not None:
            now.filled.wait(torch.cuda.current_stream(now.buffer.device))
        group.bind(now.buffer)

    def _take_back(self, group: WeightGroup) -> None:
        group.bind(None)
        self._slots[0].mark_used()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._fetcher.shutdown(cancel_futures=True)
        if self._stream is not None:
            self._stream.synchronize()
        if self._last is not None:
            self._last.bind(None)
        self._slots.clear()


def look_up_in_file(table: nn.Module, weight: Weight, device: torch.device) -> None:
    """A prompt needs a few rows of a table of gigabytes, so only those are read."""

    def forward(ids: Tensor) -> Tensor:
        if weight.deltas:  # They are added as to a resident table, so that the bits are the same.
            return weight.read_fp32(device)[ids].to(weight.dtype)
        wanted, places = ids.cpu().unique(return_inverse=True)
        rows = torch.cat([weight.pieces[0].rows(row, 1).read() for row in wanted.tolist()])
        return rows.to(weight.dtype)[places].to(device)

    table.forward = forward
