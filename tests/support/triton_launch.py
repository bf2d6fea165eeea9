"""Takes Triton's real launch path as far as the driver, which only notes what it is given, and prints a JSON report.

python -m support.triton_launch sm_90
"""

import functools
import json
import os
import statistics
import sys
import time
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.compiler.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from ditfuse.bench import problems
from ditfuse.bench.recording import recorded_calls
from support.triton_compile import HOT, AbsentGpu, target_of

CASES = (
    "norm 3072 to fp8",
    "gelu 8960",
    "rope 30 per head",
    "attention 128 with a bias",
    "attention 128 in blocks of 128",
)


def described(value, call):
    """Without addresses: a tensor is named by its place in the call, or else given by its values."""
    tensor = getattr(value, "base", value)
    if not isinstance(tensor, torch.Tensor):
        return repr(value)
    places = [i for i, t in enumerate(call) if isinstance(t, torch.Tensor) and t.data_ptr() == tensor.data_ptr()]
    return [str(tensor.dtype), getattr(value, "block_shape", None), places or tensor.tolist()]


def microseconds(work):
    times = []
    for _ in range(200):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return round(statistics.median(times) * 1e6, 1)


def main(architecture):
    driver, seen = AbsentGpu(target_of(architecture)), []
    driver.launcher_cls = lambda source, metadata: lambda *arguments: seen.append(arguments)
    driver.utils = SimpleNamespace(
        load_binary=lambda *arguments: (object(), 1, 0, 0, 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 2**18},
    )
    triton.runtime.driver.set_active(driver)

    def launched(run, call):
        run(call)
        arguments = seen.pop()
        return [*arguments[:3], *(described(value, call) for value in arguments[9:])]  # the grid, and the kernel's own

    report = {}
    for name in CASES:
        op, call = recorded_calls(functools.partial(HOT[name], 300))[0]
        first, second = (problems._made(problems._described(call), torch.device("cpu")) for _ in range(2))
        if hasattr(second, "block_mask") and second.block_mask is not None:
            second.block_mask.logical_not_()
        backend = op.backends["triton"]
        ordinary, cached = launched(backend.run, second), backend.repeater(first)
        with mock.patch.object(JITFunction, "run", autospec=True, side_effect=JITFunction.run) as binding:
            report[name] = {"ordinary": ordinary, "cached": launched(cached, second), "bindings": binding.call_count}
        with mock.patch.object(CompiledKernel, "__getitem__", lambda kernel, grid: lambda: None):
            report[name]["after internals moved"] = launched(backend.repeater(first), second)
        report[name]["microseconds"] = [microseconds(functools.partial(run, second)) for run in (backend.run, cached)]
    print(json.dumps({"version": triton.__version__, "kernels": report}), flush=True)
    os._exit(0)  # Triton would unload the kernels through a driver that is gone.


if __name__ == "__main__":
    main(*sys.argv[1:])
