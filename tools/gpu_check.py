"""Everything worth doing on a machine with a GPU, offline and within 8 minutes.

    python tools/gpu_check.py --output results

Builds the kernels, runs the op tests on every backend, runs compute-sanitizer, times full-size steps and the
kernels, and writes gpu_check.json with the card's name.
Needs torch, Triton, a GPU toolkit, CMake, pybind11, pytest and hypothesis.
With --rehearse it takes the same steps on the CPU, at small sizes.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FORMAT_VERSION = 1
TOTAL_SECONDS = 470
# Few and small, since the sanitizer slows a kernel a hundredfold. Together they reach every kind of kernel.
SMALL_CASES = (
    "modulation_layouts or fused_qkv or many_steps or kv_lens_key_bias or moved_by_one or quarter_turn "
    "or never_read or in_a_slice or zeros_stay"
)


class Steps:
    """Runs commands against one deadline, and rewrites the results file after each."""

    def __init__(self, output: Path, package: Path) -> None:
        self.output, self.deadline = output, time.monotonic() + TOTAL_SECONDS
        self.environment = {**os.environ, "PYTHONPATH": str(package)}
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "steps": {}}

    def run(self, name: str, command: list[Any], seconds: float, **variables: str) -> bool:
        started, log = time.monotonic(), self.output / f"{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                env={**self.environment, **variables},
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                outcome = "failed" if process.wait(min(seconds, self.deadline - started)) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Its workers too, or they would disturb the benchmark.
        last_line = (log.read_text(errors="replace").strip().splitlines() or [""])[-1]
        self.note(name, outcome, last_line[:200], time.monotonic() - started)
        return outcome == "passed"

    def note(self, name: str, outcome: str, detail: str, seconds: float = 0) -> None:
        print(f"{name}: {outcome} in {seconds:.0f} s. {detail}", flush=True)
        self.record["steps"][name] = {"outcome": outcome, "seconds": round(seconds), "detail": detail}
        self.save()

    def save(self) -> None:
        (self.output / "gpu_check.json").write_text(json.dumps(self.record, indent=1))


def check(steps: Steps, work: Path, rehearse: bool) -> None:
    python, device = sys.executable, "cpu" if rehearse else "cuda"
    build = [python, "setup.py", "egg_info", "-e", work, "build", "-b", work / "build", "--build-lib", work / "package"]
    if not steps.run("build", build, 170):
        return
    steps.run("doctor", [python, "-m", "ditfuse", "doctor", "--device", device], 40)

    pytest = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/ops"]
    workers = ["-n", min(12, os.cpu_count() or 1)] if importlib.util.find_spec("xdist") else []
    native = "cuda-emulated" if rehearse else "native"
    # Native first: Triton spends most of its time compiling, and must not use up theirs.
    others = (
        f"({SMALL_CASES}) and not emulated" if rehearse else "not native and not emulated and not avx and not inductor"
    )
    steps.run("ops-native", [*pytest, *workers, "-k", native], 70 + 100 * rehearse, DITFUSE_TEST_REQUIRE_ALL="1")
    steps.run("ops-others", [*pytest, *workers, "-k", others], 130)

    figures = work / "steps.json"
    steps.run("full-steps", [python, "tools/full_steps.py", "--output", figures, *["--rehearse"] * rehearse], 70)
    steps.record["full_steps"] = json.loads(figures.read_text()) if figures.exists() else []

    small = [*pytest, "-k", f"{native} and ({SMALL_CASES})"]
    sanitizer = shutil.which("compute-sanitizer")
    for tool in ("memcheck", "racecheck"):
        if rehearse:
            steps.run(f"{tool}-cases-without-the-sanitizer", small, 45)
        elif sanitizer:
            only_ours = ["--kernel-name", "kns=ditfuse", "--error-exitcode", "1"]
            # Uncached, so that each tensor is an allocation with bounds of its own.
            steps.run(tool, [sanitizer, "--tool", tool, *only_ours, *small], 45, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        else:
            steps.note(tool, "skipped", "compute-sanitizer is not installed")

    sizes = ["--tokens", 64, "--models", "z-image", "--torch-compile", "false"] if rehearse else []
    bench = [python, "-m", "ditfuse", "bench", "--device", device, "--output-path", work / "bench", *sizes]
    steps.run("bench", bench, TOTAL_SECONDS)
    for file in work.glob("bench/*.json"):
        measured = json.loads(file.read_text())
        steps.record |= {name: measured[name] for name in ("device", "versions", "results")}
        shutil.copy(file.with_suffix(".svg"), steps.output / "bench.svg")
    steps.save()


def main() -> int:
    parser = argparse.ArgumentParser(description="Build, test, sanitize and benchmark the kernels on this GPU.")
    parser.add_argument("--output", type=Path, required=True, help="a folder for gpu_check.json and the logs")
    parser.add_argument("--rehearse", action="store_true", help="take the same steps on the CPU")
    args = parser.parse_args()
    import torch

    if not args.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --rehearse runs on the CPU")
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        steps = Steps(args.output.resolve(), Path(work, "package"))
        steps.record["device"] = "a rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
        steps.record |= {"rehearsal": args.rehearse, "toolkit": torch.version.cuda or torch.version.hip}
        check(steps, Path(work), args.rehearse)
    return int(any(step["outcome"] not in ("passed", "skipped") for step in steps.record["steps"].values()))


if __name__ == "__main__":
    raise SystemExit(main())
