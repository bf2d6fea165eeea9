"""Checks, then times in turns, everything that can run a case."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import ops
from ..errors import BackendError, first_line
from .cases import FORMULAS, Case, Contender
from .peers import installed_peers, peer

# Peers round their tables and their intermediate values to bf16, so allow several roundings.
MAX_ERROR = 2**-6


def median_seconds(contenders: dict[str, Contender], device: torch.device, rounds: int) -> dict[str, float]:
    """On a GPU this is device time: a large write before each call empties the cache and hides the launch."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    flush = torch.empty(2**30, dtype=torch.uint8, device=device) if device.type == "cuda" else None
    for _ in range(1 + rounds):
        for name, contender in contenders.items():
            if flush is None:
                started = time.perf_counter()
                contender()
                seconds[name].append(time.perf_counter() - started)
                continue
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.zero_()
            start.record()
            contender()
            end.record()
            end.synchronize()
            seconds[name].append(start.elapsed_time(end) / 1e3)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def _ceiling(case: Case) -> tuple[str, Contender, int]:
    """What the hardware can do at best, and the work in one call of it."""
    if not case.flops:
        return "copy", case.copy(), case.bytes
    side = 2048 if case.device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=case.device).bfloat16()
    return "matmul", lambda: ops.linear(matrix, matrix), 2 * side**3


def _candidates(case: Case, compile_too: bool) -> dict[str, Callable[[], Contender | None]]:
    op, backends = getattr(ops, case.op), [*ops.backend_order(case.op, case.device)[:-1]]
    backends += ["flash"] if case.op == "attention" and case.device.type == "cuda" else []
    return {
        **{f"ditfuse {name}": functools.partial(case.bind, op, backend=name) for name in backends},
        "eager": lambda: case.bind(FORMULAS[case.op]),
        **({"torch.compile": case.compiled} if compile_too else {}),
        **{name: functools.partial(peer, name, case) for name in installed_peers()},
    }


@torch.no_grad()
def measure(case: Case, rounds: int, compile_too: bool) -> list[dict[str, Any]]:
    """A row for each contender. One that fails, or gives another result, has a note and no time."""
    contenders, notes = {}, {}
    with torch.cuda.device_of(case.arguments[0]):
        for name, make in _candidates(case, compile_too).items():
            try:
                if (contender := make()) is None:
                    continue
                if (error := case.error(contender())) < MAX_ERROR:
                    contenders[name] = contender
                else:
                    notes[name] = f"WRONG: relative error {error:.2g}"
            except BackendError as refusal:
                notes[name] = str(refusal).partition(": ")[2]
            except Exception as error:  # One library's failure must not cost the table.
                notes[name] = f"failed: {first_line(error)}"
        ceiling, contenders[ceiling], ceiling_work = _ceiling(case)
        seconds = median_seconds(contenders, case.device, rounds)
    unit, per_unit = ("TFLOP/s", 1e12) if case.flops else ("GB/s", 1e9)
    rates = {name: (ceiling_work if name == ceiling else case.flops or case.bytes) / s for name, s in seconds.items()}
    timed = [
        {"name": name, "seconds": seconds[name], "rate": rate / per_unit, "unit": unit, "share": rate / rates[ceiling]}
        for name, rate in rates.items()
    ]
    return [*timed, *({"name": name, "note": note} for name, note in notes.items())]
