"""Choosing a device, and measuring time and memory on it."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from ..errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def choose_device(name: str | None, local_rank: int | None = None) -> torch.device:
    """A rank takes the GPU of its own number. No GPU is initialised here."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name in (None, "auto"):
        name = "cuda" if gpus else "cpu"
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if name == "cuda" and gpus:
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        name = f"cuda:{current if local_rank is None else local_rank}"
    if name not in present:
        raise InputError(f"device (--device) is {name!r}; PyTorch sees only {', '.join(present)} here")
    return torch.device(name)


def check_gpu_count(name: str | None, ranks: int) -> None:
    if name not in (None, "auto", "cpu", "cuda"):
        raise InputError(
            "each rank takes its own GPU, so give --device cuda, and choose them with CUDA_VISIBLE_DEVICES"
        )
    if name != "cpu" and ranks > (gpus := torch.cuda.device_count()):
        raise InputError(f"{ranks} ranks need as many GPUs, and PyTorch sees {gpus}; --device cpu runs them on the CPU")


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextlib.contextmanager
def timed(timings: dict[str, float], stage: str, device: torch.device | None = None) -> Iterator[None]:
    started = time.perf_counter()
    with torch.profiler.record_function(stage):
        yield
        if device and device.type == "cuda":
            torch.cuda.synchronize(device)
    timings[stage] = timings.get(stage, 0.0) + time.perf_counter() - started


def check_frames_fit(needed: int) -> None:
    if needed > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"the frames alone need {needed >> 30} GiB, and this machine has {memory >> 30}; "
            "ask for fewer, or stream them or save them as .mp4"
        )


def free_host_bytes() -> int:
    """Within the container's limit, where there is one."""
    free, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError, KeyError):
        # Cached files count towards that limit, but make way.
        held = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(held["anon"]) - int(held["shmem"]))
    return free


def free_device_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def peak_memory_mib(device: torch.device) -> dict[str, int]:
    """The most that this process has held so far."""
    peaks = {}
    # On Linux, getrusage would count the peak of whatever process started this one.
    status = Path("/proc/self/status")
    if found := status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text()):
        peaks["host"] = int(found[1]) >> 10
    elif sys.platform != "win32":
        import resource

        peaks["host"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    if device.type == "cuda":
        peaks["device"] = torch.cuda.max_memory_reserved(device) >> 20
    return peaks
