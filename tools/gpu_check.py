"""Everything worth doing on a machine with a GPU, offline, in steps of at most 9 minutes.

    python tools/gpu_check.py --output results [STEP ...]

Without a step it takes all, in their order of worth. The build and the results so far stay in --work, so steps can
be run one at a time. After each command, gpu_check.tar.gz holds every log, figure and tuning table, and
gpu_check.json the summary. Needs torch, Triton, a GPU toolkit, CMake, pybind11, pytest and hypothesis.
With --rehearse it takes the same steps on the CPU, at small sizes.
"""

import argparse
import contextlib
import hashlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FORMAT_VERSION = 1
# With the build, and with time to spare for starting and for the archive.
STEP_SECONDS = 520
# Few and small, since the sanitizer slows a kernel a hundredfold. Together they reach every kind of kernel.
SMALL_CASES = (
    "modulation_layouts or fused_qkv or many_steps or kv_lens_key_bias or moved_by_one or quarter_turn "
    "or never_read or never_used or in_a_slice or zeros_stay or runs_of_tokens or keeps_zeros or eight_waves "
    "or ring_goes_round"
)
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "live_failures", "--maxfail=25"]
PYTEST += ["--tb=short", "--disable-warnings", "-rN", "tests/ops"]
DITFUSE = [sys.executable, "-m", "ditfuse"]


class Check:
    """Runs commands against a step's deadline, and rewrites the results after each."""

    def __init__(self, work: Path, output: Path, device: str, rehearse: bool) -> None:
        self.work, self.output, self.rehearse = work, output, rehearse
        self.device, self.results = "cpu" if rehearse else "cuda", work / "results"
        summary = self.results / "gpu_check.json"
        self.record: dict[str, Any] = json.loads(summary.read_text()) if summary.exists() else {}
        if self.record.get("device") != device:
            shutil.rmtree(self.results, ignore_errors=True)
            self.record = {"format_version": FORMAT_VERSION, "device": device, "rehearsal": rehearse, "steps": {}}
        self.results.mkdir(parents=True, exist_ok=True)
        self.deadline, self.ran = 0.0, list[str]()

    def run(self, name: str, command: list[Any], seconds: float, **variables: str) -> bool:
        started, paths = time.monotonic(), [self.work / "package", ROOT / "tools"]
        print(f"\n== {name}", flush=True)
        environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
        environment |= {"DITFUSE_CACHE_DIR": os.devnull, **variables}
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        log = self.results / f"{name}.log"
        (relay := threading.Thread(target=_relay, args=(process.stdout, log), daemon=True)).start()
        try:
            outcome = "failed" if process.wait(min(seconds, self.deadline - started)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers too, or they would disturb what follows.
            relay.join(5)
        last_line = (log.read_text(errors="replace").strip().splitlines() or [""])[-1]
        self.note(name, outcome, last_line[:200], time.monotonic() - started)
        return outcome == "passed"

    def note(self, name: str, outcome: str, detail: str, seconds: float = 0) -> None:
        self.record["steps"][name] = {"outcome": outcome, "seconds": round(seconds), "detail": detail}
        self.ran.append(name)
        self.save()

    def save(self) -> None:
        (self.results / "gpu_check.json").write_text(json.dumps(self.record, indent=1))
        shutil.copy(self.results / "gpu_check.json", self.output)
        shutil.make_archive(str(self.output / "gpu_check"), "gztar", self.results)

    def bench(self, name: str, ops: str, models: str, seconds: float, *flags: str) -> None:
        folder, small = self.results / name, ["--tokens", "64", "--torch-compile", "false"] * self.rehearse
        shutil.rmtree(folder, ignore_errors=True)
        chosen = ["--device", self.device, "--ops", ops, "--models", models, "--output-path", folder]
        self.run(name, [*DITFUSE, "bench", *chosen, *flags, *small], seconds)
        reports = [json.loads(file.read_text()) for file in sorted(self.results.glob("bench-*/*.json"))]
        self.record["results"] = [result for report in reports for result in report["results"]]
        self.record["versions"] = reports[0]["versions"] if reports else {}
        self.save()

    def full_steps(self, name: str, cases: list[str], seconds: float, **variables: str) -> None:
        figures = self.results / f"{name}.json"
        command = [sys.executable, "tools/full_steps.py", "--output", figures, *cases, *["--rehearse"] * self.rehearse]
        self.run(name, command, seconds, **variables)
        self.record[name.replace("-", "_")] = json.loads(figures.read_text()) if figures.exists() else []
        self.save()

    def ours(self, name: str) -> str:
        """The tests' label for a native backend."""
        return f"{name}-emulated" if self.rehearse else f"{name}-native"


def _relay(stream: Any, log: Path) -> None:
    with log.open("wb", buffering=0) as file:
        while chunk := stream.read1():
            file.write(chunk)
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()


def _digest(*paths: Path) -> str:
    files = sorted(file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def build(check: Check) -> bool:
    """Compiles only if the kernels, the card or Python have changed."""
    stamp, package = check.work / "built", check.work / "package"
    sources = _digest(ROOT / "csrc", ROOT / "CMakeLists.txt", ROOT / "setup.py", ROOT / "tools/gpu_toolkit.py")
    wanted = f"{sources} {check.record['device']} {sys.version}"
    current = stamp.exists() and stamp.read_text() == wanted
    command = [sys.executable, "setup.py", "-q", "egg_info", "-e", check.work, "build_py", "--force", "-d", package]
    if not current:
        stamp.unlink(missing_ok=True)
        shutil.rmtree(package, ignore_errors=True)
        command += ["build_ext", "-b", package, "-t", check.work / "temporary"]
    built = check.run("copy" if current else "build", command, 300)
    if built and not check.rehearse and not any(package.glob("ditfuse/_gpu*")):
        check.note("native-kernels", "failed", "no GPU toolkit was found, so only Triton and the libraries are checked")
    elif built:
        stamp.write_text(wanted)
    return built


def correctness(check: Check) -> None:
    """A command for each kind of kernel, since one that hangs or faults takes its process with it."""
    tests = PYTEST + (["-n", str(min(12, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else [])
    native, strict = f"{check.ours('cuda')} or {check.ours('hip')}", {"DITFUSE_TEST_REQUIRE_ALL": "1"}
    others = "not (cuda-native or hip-native or hopper or emulated or stand-in or avx or portable or inductor)"
    check.run("ops-native", [*tests, "-k", native], 120, **strict)
    check.run("ops-hopper", [*tests, "-k", check.ours("hopper")], 60, **strict)
    check.run("doctor", [*DITFUSE, "doctor", "--device", check.device], 60)
    # Last, since Triton spends most of its time compiling.
    check.run("ops-others", [*tests, "-k", f"({SMALL_CASES}) and {others}" if check.rehearse else others], 240)


def attention(check: Check) -> None:
    # A hang or a fault in that kernel would cost the others' figures too.
    hopper = ["--hopper"] * (check.record["steps"].get("ops-hopper", {}).get("outcome", "passed") == "passed")
    flags = "--torch-compile", "false", *hopper
    check.bench("bench-attention", "attention,sparse_attention", "wan-1.3b,z-image", 150, *flags)
    check.full_steps("masked-attention", ["attention", *hopper], 90)


def steps(check: Check) -> None:
    check.full_steps("full-steps", ["wan", "z-image"], 240)


def tune(check: Check) -> None:
    tables = {"DITFUSE_CACHE_DIR": str(check.results / "tables")}
    for model in ("wan-1.3b", "z-image"):
        flags = [
            "--device",
            check.device,
            "--models",
            model,
            "--time-limit",
            "45",
            *["--tokens", "64"] * check.rehearse,
        ]
        check.run(f"tune-{model}", [*DITFUSE, "tune", *flags], 200, **tables)
    check.full_steps("tuned-steps", ["wan", "z-image", "--alone"], 120, **tables)


def sanitizers(check: Check) -> None:
    natives = " or ".join(check.ours(name) for name in ("cuda", "hopper"))
    small, sanitizer = [*PYTEST, "-k", f"({natives}) and ({SMALL_CASES})"], shutil.which("compute-sanitizer")
    if check.rehearse:
        check.run("sanitizer-cases-without-the-sanitizer", small, 120)
        return
    for tool in ("memcheck", "racecheck", "synccheck"):
        if sanitizer:
            only_ours = ["--kernel-name", "kns=ditfuse", "--error-exitcode", "1"]
            # Uncached, so that each tensor is an allocation with bounds of its own.
            check.run(tool, [sanitizer, "--tool", tool, *only_ours, *small], 100, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        else:
            check.note(tool, "skipped", "compute-sanitizer is not installed")


def kernels(check: Check) -> None:
    rows = "norm_modulate,residual_norm_modulate,gated_residual,qk_norm_rope,bias_gelu,swiglu"
    check.bench("bench-rows", f"{rows},norm_modulate_fp8,bias_gelu_fp8", "wan-1.3b,z-image", 300)
    check.bench(
        "bench-products",
        "linear,linear_gelu,linear_fp8,linear_int8,attention_int8",
        "wan-1.3b,z-image",
        200,
        "--torch-compile",
        "false",
    )


STEPS: dict[str, Callable[[Check], None]] = {
    step.__name__: step for step in (correctness, attention, steps, tune, sanitizers, kernels)
}


def main() -> int:
    parser = argparse.ArgumentParser(description="Build, test, benchmark, tune and sanitize the kernels on this GPU.")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the archive and the summary")
    parser.add_argument("--work", type=Path, default=ROOT / "build/gpu_check", help="where the build is kept")
    parser.add_argument("--rehearse", action="store_true", help="take the same steps on the CPU")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}; the steps are {', '.join(STEPS)}")
    import torch

    if not args.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --rehearse runs on the CPU")
    args.output.mkdir(parents=True, exist_ok=True)
    device = "a rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    check = Check(args.work.resolve(), args.output.resolve(), device, args.rehearse)
    check.record["toolkit"] = torch.version.cuda or torch.version.hip
    check.deadline = time.monotonic() + STEP_SECONDS
    for name in (args.steps or STEPS) if build(check) else ():
        STEPS[name](check)
        check.deadline = time.monotonic() + STEP_SECONDS
    outcomes = {name: check.record["steps"][name] for name in check.ran}
    print("", *(f"{name}: {o['outcome']} in {o['seconds']} s. {o['detail']}" for name, o in outcomes.items()), sep="\n")
    return int(any(outcome["outcome"] not in ("passed", "skipped") for outcome in outcomes.values()))


if __name__ == "__main__":
    raise SystemExit(main())
