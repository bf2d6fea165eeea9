"""Moves weights between the checkpoint, host memory and the device, from outside the modules that use them."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..io.weights import Weight

# What a GPU's allocator gives. A weight's alignment can change a product's bits, so it is the same in every placement.
ALIGNMENT = 512


def buffer_of(nbytes: int, device: torch.device | str, pinned: bool = False) -> Tensor:
    if pinned or torch.device(device).type != "cpu" or nbytes < 2**22:
        return torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pinned)
    # NumPy asks for huge pages. Faulting small ones in takes longer than reading the file.
    memory = torch.from_numpy(np.empty(nbytes + ALIGNMENT, np.uint8))
    return memory[-memory.data_ptr() % ALIGNMENT :][:nbytes]


def blocks_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost module lists, each with the prefix of its tensors' names."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield f"{prefix}{name}.", child
        else:
            yield from blocks_of(child, f"{prefix}{name}.")


class Unit:
    """Weights that travel together, in one buffer. While they are away, the module has meta tensors."""

    def __init__(self, root: nn.Module, weights: Sequence[Weight], device: torch.device) -> None:
        self.weights, self._device = weights, device
        self._starts = [0, *itertools.accumulate(-(-weight.nbytes // ALIGNMENT) * ALIGNMENT for weight in weights)]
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
        for weight, view in zip(self.weights, self.views(buffer), strict=True):
            if only is None or weight in only:
                weight.read_into(view, self._device)
        return buffer

    def fill(self, buffer: Tensor) -> Tensor:
        if self.host is None:
            return self.read(buffer)
        buffer[: self.nbytes].copy_(self.host, non_blocking=True)
        return buffer

    def bind(self, buffer: Tensor | None) -> None:
        self.buffer = buffer
        for holders, values in zip(
            self._holders, self._away if buffer is None else self._parameters(buffer), strict=True
        ):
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
        self.unit: Unit | None = None
        self.fetch: Future[None] | None = None
        self.mark_used()  # The allocator's last tenant may still be running.

    def mark_used(self) -> None:
        if self.used is not None:
            self.used.record(torch.cuda.current_stream(self.buffer.device))


class Streamer:
    """Lends each block its weights while it runs, and fetches the next block's meanwhile."""

    def __init__(self, blocks: Sequence[tuple[nn.Module, Unit]], device: torch.device) -> None:
        self._units, units = dict(blocks), [unit for _, unit in blocks]
        # A first guess at the order, which each pass corrects.
        self._next = dict(zip(units, units[1:] + units[:1], strict=True))
        self._last: Unit | None = None
        self._slots = [_Slot(max(unit.nbytes for unit in units), device) for _ in range(2)]
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # A new thread starts on GPU 0, and would open a context there.
        select = functools.partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._fetcher = ThreadPoolExecutor(1, "ditfuse-prefetch", select)
        self._hooks = []
        for block, unit in blocks:
            self._hooks += [
                block.register_forward_pre_hook(lambda *_, unit=unit: self._lend(unit)),
                block.register_forward_hook(lambda *_, unit=unit: self._take_back(unit), always_call=True),
            ]

    def expect(self, blocks: Sequence[nn.Module]) -> None:
        self._next.update(itertools.pairwise(self._units[block] for block in blocks))

    def _fetch(self, slot: _Slot, unit: Unit) -> None:
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            if slot.used is not None:
                slot.used.wait(self._stream)
            unit.fill(slot.buffer)
            if slot.filled is not None:
                slot.filled.record(self._stream)

    def _start(self, slot: _Slot, unit: Unit) -> None:
        if slot.unit is not unit:
            slot.unit, slot.fetch = unit, self._fetcher.submit(self._fetch, slot, unit)

    def _lend(self, unit: Unit) -> None:
        if self._last is not None:
            self._next[self._last] = unit
        self._last = unit
        if self._slots[1].unit is unit:
            self._slots.reverse()
        now, spare = self._slots
        self._start(now, unit)
        if self._next[unit] is not unit:
            self._start(spare, self._next[unit])
        assert now.fetch is not None
        now.unit = None  # Until it has arrived whole.
        now.fetch.result()
        now.unit = unit
        if now.filled is not None:
            now.filled.wait(torch.cuda.current_stream(now.buffer.device))
        unit.bind(now.buffer)

    def _take_back(self, unit: Unit) -> None:
        unit.bind(None)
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
        wanted, places = ids.cpu().unique(return_inverse=True)
        rows = torch.cat([weight.pieces[0].rows(row, 1).read() for row in wanted.tolist()])
        return rows.to(weight.dtype)[places].to(device)

    table.forward = forward
