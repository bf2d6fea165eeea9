"""Checks and races a problem's contenders in a child process, so that one that hangs or faults is only struck out."""

import contextlib
import functools
import math
import multiprocessing
import signal
import time
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from .. import ops
from ..errors import RunError, first_line, is_out_of_memory
from ..ops import _tables
from ..ops._self_check import mismatch
from .problems import Problem
from .recording import OPS
from .timing import Contender, Stopwatch, Timing, in_turns

# Rounds go on for about this many seconds a contender.
SECONDS = 0.5
FEWEST_ROUNDS = 7
MOST_ROUNDS = 31
# A challenger that is this much slower than the best in its first turns takes no more.
HOPELESS = 3
# A challenger's slow quartile must be below this share of the incumbent's fast one.
MARGIN = 0.98


class Outcome(NamedTuple):
    timings: dict[str, Timing]  # from the incumbent on
    struck: dict[str, str]
    obstacle: str | None = None  # why nothing could be raced


def _ahead(timings: dict[str, Timing]) -> list[str]:
    incumbent = next(iter(timings.values()))
    return [name for name, timing in timings.items() if timing.high < MARGIN * incumbent.low]


def winner_of(timings: dict[str, Timing]) -> str:
    return min(_ahead(timings), key=lambda name: timings[name].median, default=next(iter(timings)))


def _confirmed(timings: dict[str, Timing], time_again: Callable[[list[str]], dict[str, Timing]]) -> dict[str, Timing]:
    """Times differ more between races than within one, so a lead must hold over two."""
    if not (ahead := _ahead(timings)):
        return timings
    both = dict(timings)
    for name, second in time_again([next(iter(timings)), *ahead]).items():
        first = timings[name]
        both[name] = Timing(
            min(first.low, second.low), (first.median + second.median) / 2, max(first.high, second.high)
        )
    return both


def _timed(
    contenders: dict[str, Contender], stopwatch: Stopwatch, announce: Callable[[str], None], whole: bool
) -> dict[str, Timing]:
    """Unless `whole`, hopeless challengers take only the first two turns."""
    first = in_turns(contenders, stopwatch, 2, announce)
    incumbent = next(iter(first))
    best = min(timing.low for timing in first.values())
    hopeful = [name for name in first if whole or name == incumbent or first[name].low < HOPELESS * best]
    rounds = max(FEWEST_ROUNDS, min(MOST_ROUNDS, round(SECONDS / max(first[name].low for name in hopeful))))
    timings = in_turns({name: contenders[name] for name in hopeful}, stopwatch, rounds, announce)
    # Two turns bound no time from above, so such a challenger cannot win.
    return {name: timings.get(name, timing._replace(high=math.inf)) for name, timing in first.items()}


def _race(
    problem: Problem,
    skipped: Callable[[str], bool],
    device: torch.device,
    stopwatch: Stopwatch,
    send: Callable[..., None],
) -> dict[str, Timing]:
    contest = problem.contest(device)
    started = time.perf_counter()
    if len(contest.contenders) < 2:
        return {}
    expected = contest.reference() if contest.reference else None
    # The reference shows how long this size may fairly take on this device.
    allowance = 10 * (time.perf_counter() - started) if expected else None

    def announce(name: str) -> None:
        send("running", name, allowance)

    right = {}
    for name, contender in contest.contenders.items():
        if skipped(name):
            continue
        announce(name)
        results = contender()
        error = mismatch(results, expected, contest.tolerance) if expected else None
        if error is None:
            right[name] = contender
        else:
            send("struck", name, f"it differs from the reference (relative error {error:.1e})")
        for result in results if expected else ():  # The next must not pass on what this one wrote.
            result.fill_(torch.nan if result.is_floating_point() else 0)
    if not right:
        return {}

    def time_again(names: list[str]) -> dict[str, Timing]:
        anew = problem.contest(device).contenders  # on other memory
        return _timed({name: anew[name] for name in names}, stopwatch, announce, whole=True)

    timings = _timed(right, stopwatch, announce, problem.is_cost)
    return timings if problem.is_cost else _confirmed(timings, time_again)


def _is_skipped(struck: Collection[str], hung: Collection[str], name: str) -> bool:
    """A kernel that has hung once, and its variants, would cost the time limit again in every race."""
    return name in struck or name in hung or name.partition("/")[0] in hung


def _serve(connection: Any, device: torch.device, threads: int, prepare: Callable[[], None] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and ends this process.
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if prepare:
        prepare()
    stopwatch = Stopwatch(device)
    with contextlib.suppress(EOFError, BrokenPipeError), torch.no_grad(), ops.use_backend("auto"):
        while True:
            problem, struck, hung, table = connection.recv()
            _tables.use(device, table)
            for op in OPS.values():
                op.forget_launches()
            try:
                with ops.reusing_buffers():
                    timings = _race(
                        problem,
                        functools.partial(_is_skipped, struck, hung),
                        device,
                        stopwatch,
                        lambda *message: connection.send(message),
                    )
            except Exception as error:
                # After a fault, a GPU refuses all further work from this process.
                return connection.send(("out of memory" if is_out_of_memory(error) else "failed", first_line(error)))
            connection.send(("finished", timings))


class Racer:
    """`prepare` runs first in each child. A contender has `time_limit` seconds a call, and more at large sizes."""

    def __init__(self, device: torch.device, time_limit: float, prepare: Callable[[], None] | None = None) -> None:
        self._device = device
        self._time_limit = time_limit
        self._prepare = prepare
        self._child: Any = None
        self._hung: dict[str, set[str]] = {}  # for each kernel

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = theirs, self._device, torch.get_num_threads(), self._prepare
        self._child = context.Process(target=_serve, args=arguments, daemon=True)
        self._child.start()
        theirs.close()

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.join(10)  # One that is stuck in the driver cannot even be killed.
            self._connection.close()
            self._child = None

    def _next_message(self, limit: float) -> tuple[Any, ...]:
        # A second at a time, so that a run that was suspended is not taken to have hung.
        waited = 0
        while not self._connection.poll(1):
            if (waited := waited + 1) >= limit:
                return "hung", f"it did not finish in {waited} s"
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._child.join(10)
        if self._child.exitcode == -9:  # No kernel sends SIGKILL.
            return "out of memory", "the process was killed, as the system does when it runs out of memory"
        return "failed", f"the process died with exit code {self._child.exitcode}"

    def race(self, problem: Problem, table: _tables.Table) -> Outcome:
        """Automatic mode follows `table` meanwhile."""
        struck = dict[str, str]()
        hung = self._hung.setdefault(problem.kernel, set())
        while True:
            if self._child is None:
                self._start()
            try:
                self._connection.send((problem, list(struck), hung, table))
            except ConnectionError:
                raise RunError("the process that runs the kernels could not start") from None
            running = None
            limit = math.inf
            while (message := self._next_message(limit))[0] in ("running", "struck"):
                kind, name, detail = message
                if kind == "struck":
                    struck[name] = detail
                else:
                    running = name
                    limit = 10 * self._time_limit if detail is None else self._time_limit + detail
            kind, detail = message
            if kind == "finished":
                return Outcome(detail, struck)
            self.close()
            if running is None or problem.is_cost or kind == "out of memory":
                return Outcome({}, struck, detail)
            struck[running] = detail
            if kind == "hung":
                hung.add(running)
