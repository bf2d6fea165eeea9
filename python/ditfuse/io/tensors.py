"""Tensors as files store them: safetensors, GGUF and pickles. Headers are read at once, values when asked for."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import zipfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ..errors import InputError, RunError, first_line
from . import gguf_files

PLAIN = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64}
FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
PICKLES = (".pt", ".pth", ".bin", ".ckpt")
SUFFIXES = (".safetensors", ".sft", ".gguf", *PICKLES)
# Where trainers put the weights in a pickle, by preference.
_CONTAINERS = ("generator", "generator_lora", "state_dict", "model", "module")
_WEIGHT_SCALES = (".scale_weight", ".weight_scale")
# These describe how to quantise activations. We dequantise the weights instead, and so have no use for them.
_ACTIVATION_NOTES = (".scale_input", ".input_scale", ".comfy_quant", "scaled_fp8")
# Small enough to stay in the processor's cache between reading and converting.
_CHUNK_BYTES = 4 * 2**20
# Enough to fill an NVMe drive's queue, or a socket's memory bandwidth.
_MOST_READERS = 8


@dataclass(frozen=True, eq=False)
class Stored:
    file: Path
    shape: tuple[int, ...]
    kind: str = "F32"  # a safetensors dtype, or a GGUF block type
    offset: int = 0
    nbytes: int = 0
    stamp: tuple[int, int] | None = None  # the file's size and time when its header was read
    scale: Tensor | None = None  # fp32 [1|rows, 1]
    unpickled: Tensor | None = None  # its bytes, where the file has no offsets that we know

    @property
    def quantized(self) -> bool:
        return self.kind in FP8 or self.kind.startswith(gguf_files.PREFIX) or self.scale is not None

    @property
    def readable(self) -> bool:
        return self.kind in PLAIN or self.quantized

    def rows(self, start: int, count: int) -> "Stored":
        first, end = (row * self.nbytes // self.shape[0] for row in (start, start + count))
        scale = self.scale if self.scale is None or len(self.scale) == 1 else self.scale[start : start + count]
        shape = count, *self.shape[1:]
        return dataclasses.replace(self, shape=shape, offset=self.offset + first, nbytes=end - first, scale=scale)

    def check_unchanged(self) -> None:
        try:
            unchanged = _stamp(self.file) == self.stamp
        except OSError as error:
            raise self._unreadable(error) from None
        if not unchanged:
            raise RunError(f"{self.file} has changed since it was opened; load the model again")

    def _unreadable(self, error: OSError) -> RunError:
        return RunError(f"{self.file} can no longer be read ({error.strerror}); load the model again")

    def read_bytes(self, target: Tensor, skip: int = 0) -> Tensor:
        """Fill `target`, flat uint8 on the CPU. Reading, unlike mapping, leaves no page of the file in this process."""
        if self.unpickled is not None:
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

    def dequantize(self, raw: Tensor) -> Tensor:
        """The values of these bytes, on their device."""
        if self.kind.startswith(gguf_files.PREFIX):
            return gguf_files.dequantize(raw, self.kind).view(self.shape)
        values = raw.view(PLAIN.get(self.kind) or FP8[self.kind])
        if self.scale is None:
            return values.view(self.shape)
        return (values.float().view(self.shape[0], -1) * self.scale.to(raw.device, non_blocking=True)).view(self.shape)

    def read(self) -> Tensor:
        return self.dequantize(self.read_bytes(torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")))

    def as_bytes(self) -> "Stored":
        return dataclasses.replace(self, shape=(self.nbytes,), kind="U8", scale=None)


def read_together(pairs: Iterable[tuple[Stored, Tensor]]) -> None:
    """Fill each flat target, of any dtype, on several threads. All the targets are on one device."""
    chunks: list[tuple[Stored, int, Tensor]] = []
    for stored, target in pairs:
        if stored.quantized:
            target.copy_(stored.read().view(-1))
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


def _stamp(file: Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def read_headers(files: Iterable[Path]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing; download it again")
        suffix = file.suffix.lower()
        reader = _gguf if suffix == ".gguf" else _pickle if suffix in PICKLES else _safetensors
        for name, tensor in reader(file).items():
            if ".quantized_weight_" in name:
                raise InputError(f"{file} has packed NVFP4 weights ({name}), which are not read; use model_te.pt")
            if name in stored:
                raise InputError(f"{name} is in both {stored[name].file} and {file}")
            stored[name] = tensor
    return _with_scales_attached(stored)


def read_metadata(file: Path) -> dict[str, str]:
    """For a pickle: its plain entries, and as "container" the one that holds the weights."""
    if file.suffix.lower() in PICKLES:
        return _unpickled(file)[1]
    return {} if file.suffix.lower() == ".gguf" else _header(file)[0].get("__metadata__") or {}


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """And where the values begin. The library checks the header, but does not show its offsets."""
    try:
        # For torch it would map the file writably, which the system refuses when the file is larger than RAM.
        with safetensors.safe_open(file, "np"), file.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            return json.loads(opened.read(length)), 8 + length
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{file} is cut off or damaged ({first_line(error)}); download it again") from None


def _safetensors(file: Path) -> dict[str, Stored]:
    stamp = _stamp(file)
    header, base = _header(file)
    stored = {}
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            stored[name] = Stored(file, tuple(entry["shape"]), entry["dtype"], base + start, end - start, stamp)
    return stored


def _gguf(file: Path) -> dict[str, Stored]:
    stamp = _stamp(file)
    return {name: Stored(file, *entry, stamp) for name, entry in gguf_files.read_header(file).items()}


def _unpickled(file: Path) -> tuple[dict[Any, Any], dict[str, str]]:
    try:
        content = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # Unpickling can raise anything.
        reason = "it holds more than tensors, and no code is run" if "GLOBAL" in str(error) else "it is damaged"
        raise InputError(f"{file} cannot be loaded: {reason} ({type(error).__name__})") from None
    content = content if isinstance(content, dict) else {}
    notes = {str(key): str(value) for key, value in content.items() if isinstance(value, (str, int, float))}
    if container := next((key for key in _CONTAINERS if isinstance(content.get(key), dict)), None):
        content = content[container]
        notes["container"] = container
    if not any(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{file} holds no tensors at its top level, or under {', '.join(_CONTAINERS)}")
    if notes.get("checkpoint_format") == "longlive_generator_te_nvfp4":
        raise InputError(f"{file} is in LongLive's obsolete format, longlive_generator_te_nvfp4; use model_te.pt")
    return content, notes


def _pickle(file: Path) -> dict[str, Stored]:
    stamp = _stamp(file)
    content = _unpickled(file)[0]
    kinds = {dtype: kind for kind, dtype in (PLAIN | FP8).items()}
    stored = {}
    for name, value in content.items():
        if isinstance(value, (Tensor, int, float)) and (isinstance(value, Tensor) or str(name).endswith(".alpha")):
            tensor = torch.as_tensor(value).detach()
            kind = kinds.get(tensor.dtype, str(tensor.dtype))
            raw = tensor.contiguous().view(-1).view(torch.uint8)
            stored[str(name)] = Stored(file, tuple(tensor.shape), kind, nbytes=len(raw), stamp=stamp, unpickled=raw)
    return stored


def _with_scales_attached(stored: dict[str, Stored]) -> dict[str, Stored]:
    kept = {name: tensor for name, tensor in stored.items() if not name.endswith(_ACTIVATION_NOTES)}
    for name in [name for name in kept if name.endswith(_WEIGHT_SCALES)]:
        owner = name.rpartition(".")[0] + ".weight"
        if owner in kept and kept[owner].readable:
            scale = kept.pop(name)
            weight = kept[owner]
            if weight.scale is not None:
                raise InputError(f"{owner} in {weight.file} has two scales")
            if scale.kind not in PLAIN or not (math.prod(scale.shape) == 1 or _one_a_row(scale, weight)):
                raise InputError(
                    f"{name} in {scale.file} is {scale.kind} {list(scale.shape)}; "
                    "only one scale for a tensor, or one for each row, is supported"
                )
            kept[owner] = dataclasses.replace(weight, scale=scale.read().float().view(-1, 1))
    return kept


def _one_a_row(scale: Stored, weight: Stored) -> bool:
    return scale.shape[0] == math.prod(scale.shape) == weight.shape[0]
