"""Choosing a device, and measuring time and memory on it."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def choose_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name in (None, "auto"):
        name = "cuda" if gpus else "cpu"
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if name == "cuda" and gpus:
        return torch.device("cuda", torch.cuda.current_device())
    if name not in present:
        raise InputError(f"device (--device) is {name!r}; PyTorch sees only {', '.join(present)} here")
    return torch.device(name)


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
def timed(timings: dict[str, float], stage: str, device: torch.device) -> Iterator[None]:
    started = time.perf_counter()
    with torch.profiler.record_function(stage):
        yield
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    timings[stage] = time.perf_counter() - started


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "DefaultCPUAllocator" in str(error)


def host_memory_bytes() -> int | None:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def peak_memory_mib(device: torch.device) -> dict[str, int]:
    """The most that this process has held so far."""
    peaks = {}
    if sys.platform != "win32":
        import resource

        peaks["host"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    if device.type == "cuda":
        peaks["device"] = torch.cuda.max_memory_reserved(device) >> 20
    return peaks
