"""Words for the hardware and software that a report came from."""

import importlib.metadata
import platform

import torch

from .. import __version__


def versions() -> dict[str, str]:
    found = {"ditfuse": __version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "diffusers", "transformers", "av"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
        return f"{name}, {platform.machine()}, {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return f"{gpu.name}, {architecture}, {gpu.total_memory >> 20} MiB"
