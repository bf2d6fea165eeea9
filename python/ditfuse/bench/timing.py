"""Timing contenders in turns, so that a noisy moment hits them all alike."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Contender = Callable[[], Any]


class Timing(NamedTuple):
    """Quartiles, in seconds."""

    low: float
    median: float
    high: float

    @staticmethod
    def of(seconds: list[float]) -> "Timing":
        return Timing(*statistics.quantiles(seconds, method="inclusive")) if len(seconds) > 1 else Timing(*seconds * 3)

    @property
    def spread(self) -> float:
        """Half of the times lie within about this share of the median."""
        return (self.high - self.low) / 2 / self.median


class Stopwatch:
    """On a GPU it gives device time: a large write before each call empties the cache and hides the launch."""

    def __init__(self, device: torch.device) -> None:
        self._flush = torch.empty(2**30, dtype=torch.uint8, device=device) if device.type == "cuda" else None

    def __call__(self, contender: Contender) -> float:
        if self._flush is None:
            started = time.perf_counter()
            contender()
            return time.perf_counter() - started
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        self._flush.zero_()
        start.record()
        contender()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def in_turns(
    contenders: dict[str, Contender],
    stopwatch: Callable[[Contender], float],
    rounds: int,
    announce: Callable[[str], None] = lambda name: None,
) -> dict[str, Timing]:
    """Each round is shuffled: one that always followed the same other would always find the cache as that left it."""
    names = list(contenders)
    seconds = {name: list[float]() for name in contenders}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            announce(name)
            seconds[name].append(stopwatch(contenders[name]))
    return {name: Timing.of(times) for name, times in seconds.items()}
