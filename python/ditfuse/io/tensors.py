"""The headers of safetensors files, GGUF files and pickles."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ..errors import InputError, first_line
from . import gguf_files
from .scales import with_scales_attached
from .stored import FP8, PLAIN, Stored, stamp_of

PICKLES = (".pt", ".pth", ".bin", ".ckpt")
SUFFIXES = (".safetensors", ".sft", ".gguf", *PICKLES)
# Where trainers put the weights in a pickle, by preference.
_CONTAINERS = ("generator", "generator_lora", "state_dict", "model", "module")


def read_headers(files: Iterable[Path]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    layers: dict[str, Any] = {}
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing; download it again")
        suffix = file.suffix.lower()
        reader = _gguf if suffix == ".gguf" else _pickle if suffix in PICKLES else _safetensors
        tensors = reader(file)
        if reader is _safetensors and any(tensor.kind in ("I8", "U8") for tensor in tensors.values()):
            layers |= _quantized_layers(file)
        for name, tensor in tensors.items():
            if ".quantized_weight_" in name:
                raise InputError(f"{file} has packed NVFP4 weights ({name}), which are not read; use model_te.pt")
            if name in stored:
                raise InputError(f"{name} is in both {stored[name].file} and {file}")
            stored[name] = tensor
    return with_scales_attached(stored, layers)


def _quantized_layers(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_metadata(file).get("_quantization_metadata", "{}")).get("layers", {}))
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"{file} has a damaged _quantization_metadata") from None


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
    stamp = stamp_of(file)
    header, base = _header(file)
    stored = {}
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            stored[name] = Stored(file, tuple(entry["shape"]), entry["dtype"], base + start, end - start, stamp)
    return stored


def _gguf(file: Path) -> dict[str, Stored]:
    stamp = stamp_of(file)
    return {
        name: Stored(file, shape, kind, offset, nbytes, stamp, interleaved_heads=heads)
        for name, (shape, kind, offset, nbytes, heads) in gguf_files.read_header(file).items()
    }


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
    stamp = stamp_of(file)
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
