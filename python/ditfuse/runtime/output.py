"""One generated video or image."""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..io import media
from ..options import parse_value, parsers


@dataclass(eq=False)
class Output:
    frames: np.ndarray = field(repr=False)  # uint8 [T, H, W, 3], or 4 from a model that makes alpha
    fps: int
    audio: np.ndarray | None = field(default=None, repr=False)  # float32 [channels, samples]
    sample_rate: int | None = None
    latents: torch.Tensor | None = field(default=None, repr=False)  # fp32 on the CPU, as the last step left them
    seed: int | None = None
    timings: dict[str, float] = field(default_factory=dict)  # seconds for each stage
    settings: dict[str, Any] = field(default_factory=dict, repr=False)  # stored in every saved file
    number: int = 0  # which output of its request this is, or is a chunk of
    final: bool = True  # False for every chunk of a stream but the last

    def save(self, path: str | os.PathLike[str], *, quality: int | None = None) -> Path:
        """Write atomically, in the format that the ending names. quality (0 to 100) is for .mp4, .webp and .jpg."""
        file = parse_value("output_file_path", parsers.with_home, os.fspath(path))
        media.save(self, file, quality)
        return file


def whole_outputs(chunks: Iterable[Output]) -> list[Output]:
    """A first chunk has the sound, and a last has the times."""
    waiting: dict[int, list[Output]] = {}
    outputs = []
    for chunk in chunks:
        waiting.setdefault(chunk.number, []).append(chunk)
        if chunk.final:
            parts = waiting.pop(chunk.number)
            ending: dict[str, Any] = {"timings": chunk.timings, "settings": chunk.settings, "final": True}
            outputs.append(dataclasses.replace(parts[0], **media.joined(parts), **ending))
    return sorted(outputs, key=lambda output: output.number)
