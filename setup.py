"""Builds the native kernels with CMake. Everything else about the package is in pyproject.toml."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "tools"))
import gpu_toolkit  # noqa: E402

SKIP_SWITCH = "DITFUSE_SKIP_NATIVE"


def say(message: str) -> None:
    print(f"ditfuse: {message}", file=sys.stderr, flush=True)


def source_digest() -> str:
    """A tuning table holds for one version of the kernels."""
    files = sorted(file for file in (ROOT / "csrc").rglob("*") if file.suffix in (".h", ".cpp", ".cu", ".cuh"))
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()


def configure(folder: Path, *options: str) -> bool:
    import pybind11

    python = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    command = ["cmake", "-S", str(ROOT), "-B", str(folder), "-DCMAKE_BUILD_TYPE=Release", *python, *options]
    return subprocess.run(command + (["-GNinja"] if shutil.which("ninja") else [])).returncode == 0


def gpu_options(plan: gpu_toolkit.Plan, folder: Path) -> list[str]:
    settings = {"DITFUSE_GPU": plan.platform, "DITFUSE_GPU_ARCHITECTURES": ";".join(plan.architectures)}
    if plan.platform == "cuda":
        settings["CMAKE_CUDA_COMPILER"] = str(plan.compiler)
    else:
        sources = ";".join(map(str, gpu_toolkit.hipify(ROOT / "csrc", folder / "hip")))
        settings |= {
            "HIP_COMPILER": str(plan.compiler),
            "HIP_ROOT": str(gpu_toolkit.rocm_root()),
            "HIP_SOURCES": sources,
        }
    return [f"-D{name}={value}" for name, value in settings.items()]


class CMakeBuild(build_ext):
    """A machine that cannot compile still gets the package. A compiler that rejects our code is an error."""

    def run(self) -> None:
        for extension in self.extensions:
            self.path_of(extension.name).parent.mkdir(parents=True, exist_ok=True)
            self.path_of(extension.name).unlink(missing_ok=True)
        # Always from scratch: file times cannot tell that the compiler or the build environment has changed.
        with tempfile.TemporaryDirectory() as folder:
            summaries = self.build_modules(Path(folder).resolve())
        self.path_of("ditfuse._cpu").with_name("build_info.json").write_text(
            json.dumps({**summaries, "source": source_digest()})
        )
        self.extensions[:] = [extension for extension in self.extensions if self.path_of(extension.name).exists()]
        for kind, summary in summaries.items():
            say(f"{kind} kernels: {summary}")

    def path_of(self, module: str) -> Path:
        return Path(self.get_ext_fullpath(module)).resolve()

    def build_modules(self, folder: Path) -> dict[str, str]:
        obstacle = None
        if os.environ.get(SKIP_SWITCH, "0") != "0":
            obstacle = f"{SKIP_SWITCH} is set"
        elif not shutil.which("cmake") or not configure(folder / "cpu"):
            obstacle = "no working C++ compiler, CMake or Python headers"
        if obstacle:
            say("On the CPU, the fused ops will run in plain PyTorch, several times slower.")
            return dict.fromkeys(("cpu", "gpu"), f"not built ({obstacle})")
        gpu = self.build_for_gpu(folder)  # First, since it is the likelier to fail.
        if not self.compile(folder / "cpu", "_cpu"):
            raise SystemExit(f"ditfuse: the C++ kernels did not compile. {SKIP_SWITCH}=1 installs without them.")
        return {"cpu": (folder / "cpu/cpu_summary.txt").read_text(), "gpu": gpu}

    def build_for_gpu(self, folder: Path) -> str:
        plan = gpu_toolkit.choose()
        if isinstance(plan, str):
            say("On a GPU, the Triton kernels will run.")
            return f"not built ({plan})"
        say(f"building {plan}")
        if not (configure(folder / "gpu", *gpu_options(plan, folder)) and self.compile(folder / "gpu", "_gpu")):
            raise SystemExit(
                f"ditfuse: {plan} did not compile. {gpu_toolkit.SWITCH}=none installs with Triton instead."
            )
        return f"built as {plan}"

    def compile(self, folder: Path, module: str) -> bool:
        if subprocess.run(["cmake", "--build", folder, "--target", module]).returncode:
            return False
        shutil.copy(next(folder.glob(f"modules/{module}*")), self.path_of(f"ditfuse.{module}"))
        return True


setup(
    packages=[*find_packages("python"), "ditfuse.triton_kernels"],
    package_dir={"": "python", "ditfuse.triton_kernels": "triton_kernels"},
    package_data={"ditfuse": ["py.typed", "demo/*.json", "demo/*/*", "ops/tables/*.json", "serve/static/*"]},
    include_package_data=False,
    ext_modules=[Extension("ditfuse._cpu", sources=[]), Extension("ditfuse._gpu", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
