"""A pytest plugin that prints each failure at once, since a run that is killed never reaches its summary."""

from typing import Any

SHOWN_LINES = 8


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        reasons = [line[:200] for line in report.longreprtext.splitlines() if line.startswith("E ")]
        print(f"\nFAILED {report.nodeid}", *reasons[:SHOWN_LINES], sep="\n", flush=True)
