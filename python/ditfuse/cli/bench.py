"""ditfuse bench: the kernel table for this machine."""

import json
from pathlib import Path

from ..bench import report
from ..bench.cases import CASES, Case
from ..bench.measure import measure
from ..bench.shapes import MODELS, USUAL_MODELS, own_model
from ..errors import InputError, RunError, first_line, is_out_of_memory
from ..io.destination import atomic_write, automatic_path, check_writable
from ..runtime import device as devices
from .machine import describe_device, versions
from .measuring import BenchOptions, chosen_names

BENCH_FORMAT_VERSION = 1


def bench(options: BenchOptions) -> int:
    """Exits with 1 if one of our backends gave a wrong result."""
    names = chosen_names("ops", options.ops, CASES, CASES)
    models = {name: MODELS[name] for name in chosen_names("models", options.models, MODELS, USUAL_MODELS)}
    if options.shape:
        if options.models or options.tokens:
            raise InputError("--shape gives all the sizes, so give no --models or --tokens with it")
        models = {"x".join(map(str, options.shape)): own_model(*options.shape)}
    device = devices.choose_device(options.device)
    path = automatic_path(Path(options.output_path), "bench", ".json")
    check_writable(path)
    print(f"{describe_device(device)}; {options.dtype}; {report.COLUMNS}")
    results: list[report.Result] = []
    for op in names:
        for model in models:
            try:
                case = Case(op, models[model], device, options.tokens, devices.DTYPES[options.dtype])
                slow = case.flops and device.type == "cpu"
                rows = measure(case, options.rounds or (3 if slow else 15), options.torch_compile, options.hopper)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise RunError(f"out of memory in {op} for {model}; lower --tokens ({first_line(error)})") from None
            results.append({"op": op, "model": model, "tokens": case.tokens, "rows": rows})
            print(f"\n{report.table(results[-1])}", flush=True)
            # After every case, so that an interrupted run keeps what it measured.
            record = {"format_version": BENCH_FORMAT_VERSION, "device": describe_device(device), "versions": versions()}
            with atomic_write(path) as partial:
                partial.write_text(json.dumps({**record, "dtype": options.dtype, "results": results}, indent=1))
            with atomic_write(path.with_suffix(".svg")) as partial:
                partial.write_text(report.chart(results, describe_device(device)))
    print(f"\n{path}\n{path.with_suffix('.svg')}")
    ours = [row for result in results for row in result["rows"] if row["name"].startswith("ditfuse")]
    return int(any(row.get("note", "").startswith(("WRONG", "failed")) for row in ours))
