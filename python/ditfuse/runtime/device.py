"""Choosing a device, and measuring time and memory on it."""

import contextlib
import gc
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from ..options import SamplingOptions

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
ROOT = Path("/")
# The file that holds the limit, and what counts as used in memory.stat.
_CGROUP_V1 = "memory.limit_in_bytes", "total_rss", "total_shmem"
_CGROUP_V2 = "memory.max", "anon", "shmem"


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
def timed(timings: dict[str, float], stage: str, device: torch.device | None = None) -> Iterator[None]:
    started = time.perf_counter()
    with torch.profiler.record_function(stage):
        yield
        if device and device.type == "cuda":
            torch.cuda.synchronize(device)
    timings[stage] = timings.get(stage, 0.0) + time.perf_counter() - started


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each control group that this process is in, at any depth. Cached files make way."""
    with contextlib.suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            limit, *used = _CGROUP_V1 if controllers else _CGROUP_V2
            for group in (Path(own), *Path(own).parents):
                folder = ROOT / "sys/fs/cgroup" / controllers / group.relative_to("/")
                # A container sees only its own part of the tree, and a group with no limit says "max".
                with contextlib.suppress(OSError, ValueError):
                    counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                    yield int((folder / limit).read_text()), sum(int(counts.get(name, 0)) for name in used)


def _host_memory() -> Any:
    import psutil  # doctor, bench and tune use this module, and run without it.

    return psutil.virtual_memory()


def free_host_bytes() -> int:
    return min([_host_memory().available, *(limit - used for limit, used in _cgroup_limits())])


def check_fits_in_ram(needed: int, what: str, advice: str) -> None:
    memory = min([_host_memory().total, *(limit for limit, _ in _cgroup_limits())])
    if needed > memory:
        raise InputError(f"{what} alone need {needed >> 30} GiB, and this machine has {memory >> 30}; {advice}")


def check_frames_fit(options: SamplingOptions, outputs: int = 1) -> None:
    needed = outputs * options.num_frames * options.height * options.width * 3
    check_fits_in_ram(needed, "the frames", "ask for fewer, or stream them or save them as .mp4")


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


def return_cached_memory(device: torch.device) -> None:
    gc.collect()  # A traceback's frames are in cycles, and hold tensors.
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
