"""Released checkpoints at their real sizes, from the folder of their metadata that DITFUSE_RELEASED_DIR names."""

import importlib.util
import json
import math
import os
from pathlib import Path

import pytest
import torch

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def stand_ins(root):
    """What writes them, as sparse files of zeros."""
    folder = Path(os.environ.get("DITFUSE_RELEASED_DIR") or pytest.skip("DITFUSE_RELEASED_DIR is not set"))
    spec = importlib.util.spec_from_file_location("stand_ins", folder / "stand_ins.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.StandIns(folder, root)


def fill(path, suffix, text):
    """Writes this text, and then spaces, over each tensor whose name ends so."""
    with open(path, "rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        for name, entry in json.loads(file.read(length)).items():
            if name.endswith(suffix):
                file.seek(8 + length + entry["data_offsets"][0])
                file.write(text.ljust(entry["shape"][0]))


def _random(name, shape, generator):
    """Of a size that keeps activations near 1."""
    values = torch.randn(shape, generator=generator)
    if name.endswith("gamma") or (name.endswith("weight") and len(shape) == 1):
        return 1 + 0.1 * values
    return values / math.sqrt(math.prod(shape[1:])) if name.endswith("weight") else 0.05 * values


def randomize(component):
    """Writes random weights over the zeros, a tensor at a time."""
    generator = torch.Generator().manual_seed(0)
    for path in sorted(component.glob("*.safetensors")):
        with path.open("rb+") as file:
            length = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(length)).items():
                values = _random(name, entry["shape"], generator).to(_DTYPES[entry["dtype"]])
                file.seek(8 + length + entry["data_offsets"][0])
                file.write(values.flatten().view(torch.uint8).numpy().data)
