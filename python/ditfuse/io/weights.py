"""Fills a module built on the meta device from safetensors files: strictly, and one tensor at a time."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import nn

from ..errors import InputError, first_line

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]


def read_headers(files: Iterable[Path]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing; download it again")
        try:
            with safetensors.safe_open(file, "pt") as tensors:
                slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
                headers = {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{file} is cut off or damaged ({first_line(error)}); download it again") from None
        for name, (dtype, shape) in headers.items():
            if dtype not in _FLOAT_TYPES:
                raise InputError(f"{name} in {file} is {dtype}; only {', '.join(_FLOAT_TYPES)} weights are read")
            if name in stored:
                raise InputError(f"{name} is in both {stored[name].file} and {file}")
            stored[name] = Stored(file, shape)
    return stored


def _checkpoint_names(module: nn.Module, name: str) -> list[str]:
    for ours, theirs in getattr(module, "checkpoint_names", {}).items():
        if ours in name:
            return [name.replace(ours, part) for part in theirs]
    return [name]


def _tied_names(module: nn.Module) -> list[list[str]]:
    """Each parameter's names: several where modules share it."""
    names: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return list(names.values())


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def match(module: nn.Module, stored: Mapping[str, Stored], label: str) -> dict[str, list[str]]:
    """For each parameter, the stored tensors that make it up. Nothing may be missing, left over or misshapen."""
    sources, known = {}, set[str]()
    for names in _tied_names(module):
        spellings = [_checkpoint_names(module, name) for name in names]
        known.update(*spellings)
        sources[names[0]] = next((parts for parts in reversed(spellings) if parts[0] in stored), spellings[0])
    if missing := {part for parts in sources.values() for part in parts} - stored.keys():
        raise InputError(f"{label} is missing {_listed(missing)}")
    if unused := stored.keys() - known:
        raise InputError(f"{label} has tensors that its config.json leaves no place for: {_listed(unused)}")
    for name, parts in sources.items():
        rows, *rest = module.get_parameter(name).shape
        wanted = (rows // len(parts), *rest)
        for part in parts:
            if stored[part].shape != wanted:
                raise InputError(
                    f"{label}: {part} is {list(stored[part].shape)}, but config.json implies {list(wanted)}"
                )
    return sources


def fill(
    module: nn.Module, stored: Mapping[str, Stored], device: torch.device, dtype: torch.dtype, in_fp32: Collection[str]
) -> None:
    """Give every parameter its values. Those whose names contain any of `in_fp32` are kept in fp32."""
    sources = match(module, stored, type(module).__name__)
    for names in _tied_names(module):
        parts, kept = sources[names[0]], any(marker in names[0] for marker in in_fp32)
        values = torch.empty_like(module.get_parameter(names[0]), dtype=torch.float32 if kept else dtype, device=device)
        for part, target in zip(parts, values.chunk(len(parts)), strict=True):
            # Mapped anew for each tensor, so that pages already read do not stay in this process.
            with safetensors.safe_open(stored[part].file, "pt") as tensors:
                target.copy_(tensors.get_tensor(part))
        parameter = nn.Parameter(values, requires_grad=False)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, parameter)
