"""Checks, then times in turns, everything that can run a case."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import ops
from ..errors import BackendError, FaultyBackendError, first_line
from ..ops import _cards, _linear
from .cases import Case
from .peers import installed_peers, peer
from .timing import Contender, Stopwatch, in_turns

_FORMULAS = "eager", "torch.compile"


def _ceiling(case: Case) -> tuple[str, Contender, int]:
    """What the hardware can do at best, and the work in one call of it."""
    if not case.flops:
        return "copy", case.copy(), case.bytes
    side = 2048 if case.device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=case.device).to(case.dtype)
    return "matmul", lambda: ops.linear(matrix, matrix), 2 * side**3


def _backends(case: Case, hopper: bool) -> list[str]:
    if case.kind.kernel.startswith("int8"):
        return list(ops.backend_order(case.kind.kernel, case.device)[:-1])
    if case.kind.op == "linear":
        x, weight, bias = case.arguments
        widened = x.is_cpu and not _linear.multiplies_natively(x.dtype)
        return [] if case.kind.approximates or widened else _linear.routes(x, weight, bias, case.name == "linear_gelu")
    card = _cards.card_of(case.device)
    names = list(ops.backend_order(case.kind.op, case.device)[:-1])
    if case.kind.op == "attention" and card and not card.is_amd:
        names += ["cudnn", *["hopper"] * hopper]
    return list(dict.fromkeys(names))


def _candidates(case: Case, compile_too: bool, hopper: bool) -> dict[str, Callable[[], Contender | None]]:
    return {
        **{f"ditfuse {name}": functools.partial(case.ours, name) for name in ("auto", *_backends(case, hopper))},
        "eager": lambda: case.bind(case.kind.formula),
        **({"torch.compile": case.compiled} if compile_too else {}),
        **{name: functools.partial(peer, name, case) for name in installed_peers()},
    }


@torch.no_grad()
def measure(case: Case, rounds: int, compile_too: bool, hopper: bool) -> list[dict[str, Any]]:
    """A row for each contender. One that fails, or gives another result, has a note and no time."""
    contenders = {}
    notes = {}
    with torch.cuda.device_of(case.arguments[0]):
        for name, make in _candidates(case, compile_too, hopper).items():
            try:
                if (contender := make()) is None:
                    continue
                error = case.error(contender())
                if error < case.tolerance or (case.kind.approximates and name in _FORMULAS):
                    contenders[name] = contender
                else:
                    notes[name] = f"WRONG: relative error {error:.2g}"
            except BackendError as refusal:
                notes[name] = "WRONG: " * isinstance(refusal, FaultyBackendError) + str(refusal).partition(": ")[2]
            except Exception as error:  # One library's failure must not cost the table.
                notes[name] = f"failed: {first_line(error)}"
        ceiling, contenders[ceiling], ceiling_work = _ceiling(case)
        stopwatch = Stopwatch(case.device)
        in_turns(contenders, stopwatch, 1)
        timings = in_turns(contenders, stopwatch, rounds)
    unit, per_unit = ("TFLOP/s", 1e12) if case.flops else ("GB/s", 1e9)
    rows = []
    for name, timing in timings.items():
        work = case.exact_flops if name in _FORMULAS else case.flops
        rate = (ceiling_work if name == ceiling else work or case.bytes) / timing.median
        share = rate * timings[ceiling].median / ceiling_work
        speedup = timings["eager"].median / timing.median if "eager" in timings and name != ceiling else None
        figures = {"seconds": timing.median, "spread": timing.spread, "speedup": speedup}
        rows.append({"name": name, **figures, "rate": rate / per_unit, "unit": unit, "share": share})
    return [*rows, *({"name": name, "note": note} for name, note in notes.items())]
