"""One tensor as a file stores it, and how its values are read."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .. import ops
from ..errors import RunError
from ..ops._dequantize import PACKINGS
from ..ops._int8 import rotate
from . import gguf_files
from .cut import Cut

PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64}
FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
NVFP4 = "NVFP4"
# Small enough to stay in the processor's cache between reading and converting.
_CHUNK_BYTES = 4 * 2**20
# Enough to fill an NVMe drive's queue, or a socket's memory bandwidth.
_MOST_READERS = 8
_SLICE_VALUES = 2**24


@dataclass(frozen=True, eq=False)
class Stored:
    file: Path
    shape: tuple[int, ...]
    kind: str = "F32"  # a safetensors dtype, a GGUF block type, or NVFP4
    offset: int = 0
    nbytes: int = 0
    stamp: tuple[int, int] | None = None  # the file's size and time when its header was read
    scale: Tensor | None = None  # fp32 [1|rows, 1]
    unpickled: Tensor | None = None  # its bytes, where the file has no offsets that we know
    group: int = 0  # for int8, which is rotated in groups of this many columns
    is_weight_only: bool = False  # Its file asks for products that are not quantised.
    block_scales: "Stored | None" = None  # NVFP4's, for the whole tensor and in cuBLAS's tiles
    first_row: int = 0  # in that whole tensor
    fault: str = ""  # why its scales or its description cannot be used
    interleaved_heads: int = 0  # The file alternates rows from the two halves of each of so many heads.
    kept: Cut | None = None  # If it is only some of the file's columns, their bytes in each row.
    pitch: int = 0  # And then, the bytes of a whole row.

    @property
    def quantized(self) -> bool:
        return self.kind in FP8 or self.kind.startswith(gguf_files.PREFIX) or self.scale is not None

    @property
    def readable(self) -> bool:
        return not self.fault and (self.kind in PLAIN or self.quantized)

    @property
    def block(self) -> int:
        """How many neighbouring values can only be dequantised together."""
        if self.kind.startswith(gguf_files.PREFIX):
            return gguf_files.block_values(self.kind)
        return 16 if self.kind == NVFP4 else max(self.group, 1)

    def columns(self, cut: Cut) -> "Stored":
        """Of a matrix. A run's values must have bytes of their own."""
        rows, width = self.shape
        pitch = self.nbytes // rows
        kept = cut.scaled(pitch, width)
        return dataclasses.replace(self, shape=(rows, cut.size), nbytes=rows * kept.size, kept=kept, pitch=pitch)

    def rows(self, start: int, count: int) -> "Stored":
        first, end = (row * self.nbytes // self.shape[0] for row in (start, start + count))
        scale = self.scale if self.scale is None or len(self.scale) == 1 else self.scale[start : start + count]
        shape = count, *self.shape[1:]
        offset = self.offset + (start * self.pitch if self.kept else first)
        part = dataclasses.replace(self, shape=shape, offset=offset, nbytes=end - first, scale=scale)
        return dataclasses.replace(part, first_row=self.first_row + start)

    def check_unchanged(self) -> None:
        try:
            unchanged = stamp_of(self.file) == self.stamp
        except OSError as error:
            raise self._unreadable(error) from None
        if not unchanged:
            raise RunError(f"{self.file} has changed since it was opened; load the model again")

    def _unreadable(self, error: OSError) -> RunError:
        return RunError(f"{self.file} can no longer be read ({error.strerror}); load the model again")

    def read_bytes(self, target: Tensor, skip: int = 0) -> Tensor:
        """Fill `target`, flat uint8 on the CPU. Reading, unlike mapping, leaves no page of the file in this process."""
        if self.kept:
            self._read_columns(self.kept, target, skip)
        elif self.unpickled is not None:
            self.check_unchanged()  # A pickle is mapped, and touching a page past its new end would kill us.
            target.copy_(self.unpickled[self.offset + skip :][: len(target)])
        else:
            try:
                with self.file.open("rb") as file:
                    file.seek(self.offset + skip)
                    file.readinto(target.numpy().data)
            except OSError as error:
                raise self._unreadable(error) from None
        self.check_unchanged()
        return target

    def _read_columns(self, kept: Cut, target: Tensor, skip: int) -> None:
        """Whole rows pass through a small buffer, since a read for each row would defeat the system's read-ahead."""
        whole = dataclasses.replace(self, kept=None)
        step = max(_CHUNK_BYTES // self.pitch, 1)
        end = -(-(skip + len(target)) // kept.size)
        for row in range(skip // kept.size, end, step):
            rows = torch.empty(min(step, end - row), self.pitch, dtype=torch.uint8, device="cpu")
            whole.read_bytes(rows.view(-1), row * self.pitch)
            at = row * kept.size - skip
            ours = kept.take(rows).flatten()[max(-at, 0) : len(target) - at]
            target[max(at, 0) :][: len(ours)] = ours

    @property
    def packed_bytes(self) -> int:
        """With any scales that its blocks have."""
        return self.nbytes + self.nbytes // 8 * (self.kind == NVFP4)

    def read_packed(self, target: Tensor) -> Tensor:
        """Fills so many bytes, on any device."""
        if self.interleaved_heads:
            pairs = self.as_bytes().read().view(self.interleaved_heads, -1, 2, self.nbytes // self.shape[0])
            return target.copy_(pairs.transpose(1, 2).reshape(-1))
        if self.block_scales is None:
            read_together([(self.as_bytes(), target)])
            return target
        rows, columns = self.block_scales.shape
        # A tile has 128 rows of 4 scales, and in it rows that are 32 apart lie side by side.
        tiles = self.block_scales.as_bytes().read().view(rows // 128, columns // 4, 32, 4, 4)
        scales = tiles.permute(0, 3, 2, 1, 4).reshape(rows, columns)[self.first_row :][: self.shape[0]]
        scales = self.kept.scaled(1, 8).take(scales) if self.kept else scales
        pairs = self.as_bytes().read().view(self.shape[0], -1)
        return target.copy_(torch.cat((pairs, scales[:, : self.shape[1] // 16]), 1).view(-1))

    def dequantize(self, packed: Tensor, scale: Tensor | None, out: Tensor) -> Tensor:
        """Fills `out`, which is flat, from what `read_packed` gave and its scale, all on one device."""
        packing = self.kind.removeprefix(gguf_files.PREFIX).removeprefix("F8_").lower()
        rows = self.shape[0] if self.shape else 1
        if packing in PACKINGS and len(out):
            block = PACKINGS[packing][0]
            rows = len(out) // block if len(out) // rows % block else rows  # ComfyUI's blocks may run on across rows.
            ops.dequantize(packed.view(rows, -1), packing, scale, backend="auto", out=out.view(rows, -1))
            return out
        if self.kind.startswith(gguf_files.PREFIX):
            values = gguf_files.dequantize(packed, self.kind)
        else:
            values = rotate(
                packed.view(PLAIN.get(self.kind, torch.int8)).to(out.dtype if scale is None else torch.float32),
                self.group,
            )
        return out.copy_((values if scale is None else values.view(rows, -1) * scale).view(-1))

    def read(self) -> Tensor:
        packed = torch.empty(self.packed_bytes, dtype=torch.uint8, device="cpu")
        if not self.quantized:
            raw = self.read_packed(packed) if self.interleaved_heads else self.read_bytes(packed)
            return raw.view(PLAIN.get(self.kind, torch.uint8)).view(self.shape)
        values = torch.empty(math.prod(self.shape), dtype=torch.float32, device="cpu")
        return self.dequantize(self.read_packed(packed), self.scale, values).view(self.shape)

    def as_bytes(self) -> "Stored":
        flat = dataclasses.replace(self, shape=(self.nbytes,), kind="U8")
        return dataclasses.replace(flat, scale=None, block_scales=None, interleaved_heads=0)

    def slices(self) -> list["Stored"]:
        """Runs of its rows that can be read apart. A vocabulary table would take gigabytes in fp32 all at once."""
        if len(self.shape) != 2 or self.interleaved_heads or not self.nbytes:
            return [self]
        rows, columns = self.shape
        step = max(_SLICE_VALUES // columns // 256, 1) * 256  # Any 256 rows hold a whole number of GGUF's blocks.
        return [self.rows(start, min(step, rows - start)) for start in range(0, rows, step)]


def read_together(pairs: Iterable[tuple[Stored, Tensor]]) -> None:
    """Fill each flat target, of any dtype, on several threads. All the targets are on one device."""
    chunks: list[tuple[Stored, int, Tensor]] = []
    for stored, target in pairs:
        if stored.quantized or stored.interleaved_heads:
            slices = stored.slices()
            for rows, part in zip(slices, target.split([math.prod(rows.shape) for rows in slices]), strict=True):
                part.copy_(rows.read().view(-1))
        elif stored.nbytes:
            size = stored.nbytes // len(target)
            step = _CHUNK_BYTES // size
            chunks += [(stored, start * size, target[start : start + step]) for start in range(0, len(target), step)]
    if not chunks:
        return
    device = chunks[0][2].device
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    readers = min(_MOST_READERS, os.cpu_count() or 1, sum(chunk[2].nbytes for chunk in chunks) // _CHUNK_BYTES)
    if readers < 2:
        return _read_chunks(chunks, stream)
    # Neighbouring chunks stay with one reader, so that the system's read-ahead serves it.
    share = -(-len(chunks) // readers)
    # A new thread starts on GPU 0, and would open a context there.
    select = functools.partial(torch.cuda.set_device, device) if stream else None
    with ThreadPoolExecutor(readers, "ditfuse-read", select) as pool:
        for work in [pool.submit(_read_chunks, chunks[at : at + share], stream) for at in range(0, len(chunks), share)]:
            work.result()


def _read_chunks(chunks: Sequence[tuple[Stored, int, Tensor]], stream: torch.cuda.Stream | None) -> None:
    """Each is a stored tensor, a byte to start from, and a target. What must be converted or uploaded is staged."""
    with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        staging = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=stream is not None)
        for stored, skip, target in chunks:
            dtype = PLAIN.get(stored.kind, torch.uint8)
            if target.is_cpu and target.dtype == dtype:
                stored.read_bytes(target.view(torch.uint8), skip)
            else:
                values = stored.read_bytes(staging[: len(target) * dtype.itemsize], skip).view(dtype)
                target.copy_(values.to(target.device))


def stamp_of(file: Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns
