"""Faulty kernels for `tune` to meet in its child process, and tables made by hand."""

import os
import signal
import time

import torch

from ditfuse.bench.timing import Stopwatch
from ditfuse.ops import _tables
from ditfuse.ops._attention import ATTENTION
from ditfuse.ops._backends import Backend
from ditfuse.ops._norm import NORM
from support import emulation


def _only_at_real_sizes(fault):
    """So that a small trial would not find it."""

    def run(call):
        NORM.backends["cpu"].run(call)
        if call.x.shape[1] > 10:
            fault(call)

    return Backend(run, lambda call: None if call.residual is None else "it has no residual")


def _raise(call):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def add_faulty_norms():
    faults = {
        "hangs": lambda call: time.sleep(1000),
        "dies": lambda call: os._exit(139),
        "raises": _raise,
        "is wrong": lambda call: call.out[:, -1].zero_(),
    }
    NORM.backends |= {name: _only_at_real_sizes(fault) for name, fault in faults.items()}
    NORM.backends["hangs/too"] = NORM.backends["hangs"]
    NORM.backends["writes nothing"] = Backend(lambda call: None, NORM.backends["hangs"].refusal)


def make_our_attention_seem_slow():
    ours, runs = ATTENTION.backends["cpu"], []
    ATTENTION.backends["cpu"] = Backend(lambda call: runs.append(ours.run(call)), ours.refusal)

    def seconds(stopwatch, contender):
        runs.clear()
        contender()
        return 2.0 if runs else 1.0

    Stopwatch.__call__ = seconds


def run_out_of_memory():
    def run(call):
        raise torch.OutOfMemoryError("no room")

    ATTENTION.backends["cpu"] = Backend(run, lambda call: None)


def be_killed_for_memory():
    ATTENTION.backends["cpu"] = Backend(lambda call: os.kill(os.getpid(), signal.SIGKILL), lambda call: None)


def add_the_emulated_gpu():
    import pytest

    emulation.install(emulation.load("cuda"), pytest.MonkeyPatch())


def write_table(*measurements, folder=None, **key):
    table = _tables.own_table(torch.device("cpu"))
    table.key |= key
    for measurement in measurements:
        table.add(measurement)
    path = (folder or table.path.parent) / (table.path.name.replace(".json", "0.json") if key else table.path.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(table.as_json())
    _tables.forget()
    return path
