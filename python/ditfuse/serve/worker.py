"""The one queue, and the loop that takes from it. Nothing else touches the weights."""

import abc
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from ..errors import InputError, RunError, notes_to
from ..runtime.device import return_cached_memory
from ..runtime.pipeline import Pipeline
from .errors import ApiError, cancelled, collector, translated
from .metrics import Metrics

log = logging.getLogger(__name__)
_IDLE_SECONDS = 0.1  # between looks at the ranks and at signals


class Task(abc.ABC):
    def __init__(self, kind: str, name: str, noted: list[str]) -> None:
        self.kind = kind
        self.name = name
        self.notes = noted
        self.cancelled = False
        self.created = time.monotonic()
        self.outcome: Future[ApiError | None] = Future()
        self.outcome.set_running_or_notify_cancel()  # So that a waiter who gives up cannot cancel it.

    def accept(self) -> None:  # noqa: B027
        """It has a place in the queue, unless this raises."""

    @abc.abstractmethod
    def run(self, carry_on: Callable[[], None]) -> None:
        """`carry_on` raises when the task must stop."""

    def settle(self, failure: ApiError | None) -> ApiError | None:
        """Called once for every accepted task, whether it ran or not. Returns what its client is told."""
        return failure


class Worker:
    def __init__(self, pipeline: Pipeline, capacity: int, metrics: Metrics) -> None:
        self._pipeline = pipeline
        self._capacity = capacity
        self._metrics = metrics
        self._waiting: deque[Task] = deque()
        self._running: Task | None = None
        self._changed = threading.Condition()
        self._last_seconds = 1.0
        self.closed: ApiError | None = None  # why no more is taken
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: self._running is not None)

    def check_open(self) -> None:
        if self.closed:
            raise translated(self.closed)

    def check_room(self) -> None:
        self.check_open()
        if len(self._waiting) >= self._capacity:
            # A place opens when a job ends. OpenAI's clients do not honour long delays.
            delay = {"Retry-After": str(min(math.ceil(self._last_seconds), 60))}
            raise ApiError(429, "queue_full", f"the queue is full, with {self._capacity} waiting", headers=delay)

    def submit(self, task: Task) -> None:
        with self._changed:
            self.check_room()
            task.accept()
            self._waiting.append(task)
            self._changed.notify()

    def cancel(self, name: str) -> None:
        with self._changed:
            for task in filter(None, [self._running, *self._waiting]):
                task.cancelled |= task.name == name
            for task in [task for task in self._waiting if task.cancelled]:
                self._waiting.remove(task)
                self._end(task, cancelled())

    def stop(self) -> None:
        """Takes no lock, so a signal handler may call it."""
        self.closed = self.closed or ApiError(503, "server_stopped", "the server was told to stop")

    def work(self) -> None:
        """Until `stop`. Raises RunError if the pipeline can no longer be used."""
        try:
            while not self.closed:
                self._take_one()
                self._check_pipeline()
        except Exception as error:
            reason = translated(error).message
            self.closed = ApiError(503, "pipeline_died", reason)
            raise RunError(f"the server cannot go on: {reason}") from error
        finally:
            self.stop()
            with self._changed:
                for task in filter(None, [self._running, *self._waiting]):
                    self._end(task, self.closed)
                self._running = None
                self._waiting.clear()

    def _check_pipeline(self) -> None:
        if not self._pipeline.alive:
            self._pipeline.peak_memory_mib()  # Any call to the ranks raises with the cause of a death.
            raise RunError("the checkpoint's files have changed, and the weights can no longer be read from them")

    def _take_one(self) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                return
            task = self._running = self._waiting.popleft()
        started = time.monotonic()
        self._metrics.wait_seconds.observe(started - task.created)
        failure = self._attempt(task)
        if failure and not self._pipeline.alive:
            raise RunError(failure.message)
        self._last_seconds = max(time.monotonic() - started, 1e-3)
        self._metrics.run_seconds.labels(task.kind).observe(self._last_seconds)
        self._end(task, failure)
        self._running = None
        if failure:
            return_cached_memory(self._pipeline.device)

    def _attempt(self, task: Task) -> ApiError | None:
        def carry_on() -> None:
            self.check_open()
            if task.cancelled:
                raise cancelled()

        try:
            with notes_to(collector(task.notes)):
                carry_on()
                task.run(carry_on)
        except Exception as error:
            if task.cancelled and self._pipeline.alive:  # Its folder may have gone from under it.
                return cancelled()
            if not isinstance(error, (ApiError, InputError, RunError)):
                log.exception("%s raised", task.name)
            return translated(error)
        return None

    def _end(self, task: Task, failure: ApiError | None) -> None:
        failure = task.settle(failure)
        outcome = "completed" if not failure else "cancelled" if failure.code == "cancelled" else "failed"
        self._metrics.jobs.labels(task.kind, outcome).inc()
        reason = f": {failure.message!r}" if failure and outcome == "failed" else ""
        level = logging.WARNING if reason else logging.INFO
        seconds = time.monotonic() - task.created
        log.log(level, "%s %s after %.2f s%s", task.name, outcome, seconds, reason)
        task.outcome.set_result(failure)
