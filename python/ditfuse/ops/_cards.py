"""All that the choice of a kernel knows of a GPU. Callers go through the module, so that tests can make cards up."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    name: str
    architecture: str  # such as sm_90 or gfx942
    cudnn: int = 0  # its version, such as 91900

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's, as 90 for 9.0. AMD's cards have 0."""
        return 0 if self.is_amd else int(self.architecture[3:])

    @property
    def has_bf16(self) -> bool:
        if self.is_amd:
            return not self.architecture.startswith(("gfx900", "gfx906", "gfx10"))
        return self.capability >= 80


def _cudnn_version() -> int:
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:  # Another cuDNN than torch's is on the library path. Only that backend needs it.
        return 0


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """None for a device that is no CUDA or ROCm GPU."""
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(gpu.name, gpu.gcnArchName.partition(":")[0])
    return Card(gpu.name, f"sm_{gpu.major}{gpu.minor}", _cudnn_version())
