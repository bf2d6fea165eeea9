"""Files of encoded prompts. Prompt number N, as listed in the metadata, has the fp32 tensor `condition.N`."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from .._version import __version__
from ..errors import InputError
from .destination import atomic_write, check_writable
from .stored import Stored
from .tensors import read_headers, read_metadata

FORMAT_VERSION = 1
_KEY = "ditfuse_conditions"


def check_destination(path: Path) -> None:
    if path.suffix.lower() != ".safetensors":
        raise InputError(f"cannot write conditions to {path}: end its name with .safetensors")
    check_writable(path)


def save(path: Path, conditions: Mapping[str, Tensor], model_path: str) -> None:
    record = {"format_version": FORMAT_VERSION, "ditfuse": __version__, "model_path": model_path}
    tensors = {f"condition.{number}": rows.contiguous() for number, rows in enumerate(conditions.values())}
    data = safetensors.torch.save(tensors, {_KEY: json.dumps({**record, "prompts": list(conditions)})})
    with atomic_write(path) as partial:
        partial.write_bytes(data)


class ConditionFile:
    """Its header is checked at once, and a prompt's values when they are read."""

    def __init__(self, path: Path, width: int) -> None:
        if not path.is_file():
            raise InputError(f"{path} is not a file; give one that --save-condition-path wrote")
        try:
            record = json.loads(read_metadata(path)[_KEY])
            version = record["format_version"]
            prompts = record.get("prompts")
        except (KeyError, TypeError, json.JSONDecodeError, RecursionError):
            raise InputError(f"{path} holds no conditions; give a file that --save-condition-path wrote") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}, and this ditfuse reads {FORMAT_VERSION}")
        if not isinstance(prompts, list) or not prompts or not all(isinstance(p, str) and p.strip() for p in prompts):
            raise InputError(f"{path} is damaged: it must list one or more prompts")
        stored = read_headers([path])
        self._path = path
        self._stored: dict[str, Stored] = {}
        for number, prompt in enumerate(prompts):
            tensor = stored.get(f"condition.{number}")
            if prompt in self._stored or not (tensor and tensor.kind == "F32" and tensor.nbytes):
                raise InputError(f"{path} is damaged: condition.{number} must be fp32, and for a prompt of its own")
            if tensor.shape[1:] != (width,):
                shape = list(tensor.shape)
                raise InputError(f"{path} is for another model: a condition is {shape}, and not [rows, {width}]")
            self._stored[prompt] = tensor
        self.prompts: list[str] = prompts

    def read(self, prompt: str) -> Tensor:
        if prompt not in self._stored:
            held = ", ".join(repr(other[:60]) for other in self.prompts[:3]) + ", ..." * (len(self.prompts) > 3)
            raise InputError(f"{self._path} has no condition for {prompt[:60]!r}; give no prompt, or one of {held}")
        rows = self._stored[prompt].read()
        if not torch.isfinite(rows).all():
            raise InputError(f"{self._path} is damaged: the condition for {prompt[:60]!r} is not finite")
        return rows
