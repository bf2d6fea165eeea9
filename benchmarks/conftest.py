"""Times our code and its rivals in turns, so that a noisy moment hits them all alike.

pytest benchmarks [--benchmark-json results.json]
"""

import statistics
import time

import pytest
import torch

ROWS = []


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def race(benchmark, device, request):
    def run(ours, rivals, rounds, warmups=2):
        """Returns our last result, and how many times faster than each rival we were, by medians."""
        times = {name: [] for name in rivals}

        def finished(function):
            result = function()
            if device.type == "cuda":
                torch.cuda.synchronize()
            return result

        def rivals_turn():
            for name, rival in rivals.items():
                started = time.perf_counter()
                finished(rival)
                times[name].append(time.perf_counter() - started)

        with torch.no_grad():
            result = benchmark.pedantic(lambda: finished(ours), setup=rivals_turn, rounds=rounds, warmup_rounds=warmups)
        medians = {name: statistics.median(seconds[-rounds:]) for name, seconds in times.items()}
        ratios = {name: seconds / benchmark.stats["median"] for name, seconds in medians.items()}
        benchmark.extra_info.update(rival_seconds=medians, times_faster=ratios)
        listed = "  ".join(f"{name} {medians[name] * 1e3:.2f} ms ({ratios[name]:.2f}x)" for name in rivals)
        ROWS.append(f"{request.node.name:58} ours {benchmark.stats['median'] * 1e3:.2f} ms  {listed}")
        return result, ratios

    return run


@pytest.fixture
def report(request):
    """For a figure that is not a race."""
    return lambda line: ROWS.append(f"{request.node.name:58} {line}")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("medians; in brackets, the rival's time over ours")
    for row in ROWS:
        terminalreporter.line(row)
