"""ditfuse bench: the kernel table for this machine."""

import json
from collections.abc import Collection
from pathlib import Path

from ..bench import report
from ..bench.cases import FORMULAS, MODELS, Case
from ..bench.measure import measure
from ..errors import RunError, first_line
from ..io.destination import atomic_write, automatic_path, check_writable
from ..runtime import devices
from ..runtime.options import parse_value
from ..runtime.parsers import choice
from .arguments import BenchOptions
from .machine import describe_device, versions

BENCH_FORMAT_VERSION = 1


def _chosen(name: str, listed: str | None, known: Collection[str]) -> list[str]:
    return [parse_value(name, choice(*known), item.strip()) for item in listed.split(",")] if listed else list(known)


def bench(options: BenchOptions) -> int:
    """Exits with 1 if one of our backends gave a wrong result."""
    names, models = _chosen("ops", options.ops, FORMULAS), _chosen("models", options.models, MODELS)
    device, path = devices.choose_device(options.device), automatic_path(Path(options.output_path), "bench", ".json")
    check_writable(path)
    print(f"{describe_device(device)}; bf16; medians; the last column is the share of the copy's or matmul's rate")
    results: list[report.Result] = []
    for op in names:
        for model in models:
            try:
                case = Case(op, model, device, options.tokens)
                rows = measure(case, options.rounds or (3 if op == "attention" else 15), options.torch_compile)
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                raise RunError(f"out of memory in {op} for {model}; lower --tokens ({first_line(error)})") from None
            results.append({"op": op, "model": model, "tokens": case.tokens, "rows": rows})
            print(f"\n{report.table(results[-1])}", flush=True)
            # After every case, so that an interrupted run keeps what it measured.
            record = {"format_version": BENCH_FORMAT_VERSION, "device": describe_device(device), "versions": versions()}
            with atomic_write(path) as partial:
                partial.write_text(json.dumps({**record, "results": results}, indent=1))
            with atomic_write(path.with_suffix(".svg")) as partial:
                partial.write_text(report.chart(results, describe_device(device)))
    print(f"\n{path}\n{path.with_suffix('.svg')}")
    ours = [row for result in results for row in result["rows"] if row["name"].startswith("ditfuse")]
    return int(any(row.get("note", "").startswith(("WRONG", "failed")) for row in ours))
