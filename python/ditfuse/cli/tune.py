"""ditfuse tune: races the backends on the calls that the models make, and keeps the winners."""

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable

import torch

from ..bench.cases import CASES
from ..bench.problems import Problem, problems_of
from ..bench.racing import Outcome, Racer, winner_of
from ..bench.shapes import MODELS, USUAL_MODELS
from ..errors import DitfuseWarning, InputError, RunError
from ..io.destination import atomic_write, check_writable
from ..ops import _tables
from ..runtime import device as devices
from .machine import describe_device
from .measuring import TuneOptions, chosen_names


def tune(options: TuneOptions, prepare: Callable[[], None] | None = None) -> int:
    """`prepare` runs first in the process that runs the kernels."""
    kernels = {CASES[name].kernel for name in chosen_names("ops", options.ops, CASES, CASES)}
    models = [MODELS[name] for name in chosen_names("models", options.models, MODELS, USUAL_MODELS)]
    device = devices.choose_device(options.device)
    dtype = devices.DTYPES[options.dtype]
    started = time.perf_counter()
    problems = [
        p for model in models for p in problems_of(model, options.tokens or model.tokens_on(device), dtype, device)
    ]
    chosen = dict.fromkeys(problem for problem in problems if problem.kernel in kernels)
    table = _tables.own_table(device)
    keeps = _try_writing(functools.partial(check_writable, table.path))
    print(f"{describe_device(device)}; {options.dtype}; medians, from the backend that would run without a table")
    races = list[_tables.Race]()
    obstacles = 0
    with contextlib.closing(Racer(device, options.time_limit, prepare)) as racer:
        for problem in sorted(chosen, key=lambda problem: problem.is_cost):
            outcome = racer.race(problem, table)
            if not any(outcome):  # It has only one way.
                continue
            print(f"\n{_described(problem, outcome)}", flush=True)
            if outcome.obstacle:
                obstacles += 1
                continue
            table.add(measurement := _measurement(problem, outcome))
            if isinstance(measurement, _tables.Race):
                races.append(measurement)
            # After every race, so that an interrupted run keeps what it measured.
            keeps = keeps and _try_writing(functools.partial(_store, device, measurement))
    upsets = sum(race.winner != next(iter(race.seconds), "torch") for race in races)
    print(f"\n{len(races)} races in {time.perf_counter() - started:.0f} s; in {upsets}, a challenger won.")
    if keeps and table.path.exists():
        print(table.path)
    if obstacles:
        raise RunError(f"{obstacles} of the races could not be run, as shown above; a lower --tokens needs less memory")
    return 0


def _measurement(problem: Problem, outcome: Outcome) -> _tables.Measurement:
    seconds = {name: timing.median for name, timing in outcome.timings.items()}
    if problem.is_cost:
        return _tables.Measurement(problem.form, list(problem.lengths), seconds)
    winner = winner_of(outcome.timings) if outcome.timings else "torch"
    return _tables.Race(problem.form, list(problem.lengths), seconds, winner, outcome.struck)


def _store(device: torch.device, measurement: _tables.Measurement) -> None:
    table = _tables.own_table(device)  # Read anew, since another run may have added to it.
    table.add(measurement)
    with atomic_write(table.path) as partial:
        partial.write_text(table.as_json())


def _try_writing(write: Callable[[], None]) -> bool:
    try:
        write()
    except (InputError, RunError) as error:
        warnings.warn(f"the results are not kept: {error}. DITFUSE_CACHE_DIR names another folder", DitfuseWarning, 2)
        return False
    return True


def _described(problem: Problem, outcome: Outcome) -> str:
    winner = winner_of(outcome.timings) if outcome.timings and not problem.is_cost else None
    lines = [f"{problem.form}, at {' by '.join(f'{length:,}' for length in problem.lengths)}"]
    for name, timing in outcome.timings.items():
        spread = f"{timing.spread:6.1%}" if math.isfinite(timing.spread) else " far behind"
        lines.append(f"  {name:26}{timing.median * 1e3:10.3f} ms {spread}{'  chosen' * (name == winner)}")
    lines += [f"  {name:26}struck out: {reason}" for name, reason in outcome.struck.items()]
    return "\n".join(lines + [f"  not raced: {outcome.obstacle}"] * bool(outcome.obstacle))
