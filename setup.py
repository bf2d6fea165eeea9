"""Builds the native kernels with CMake. Everything else about the package is in pyproject.toml."""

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
SKIP_SWITCH = "DITFUSE_SKIP_NATIVE"


class CMakeBuild(build_ext):
    """A machine that cannot compile still gets the package. A compiler that rejects our code is an error."""

    def run(self) -> None:
        module = Path(self.get_ext_fullpath("ditfuse._cpu")).resolve()
        module.parent.mkdir(parents=True, exist_ok=True)
        module.unlink(missing_ok=True)
        # Always from scratch: file times cannot tell that the compiler or the build environment has changed.
        with tempfile.TemporaryDirectory() as folder:
            obstacle = self.configure(folder)
            if obstacle:
                summary = f"not built ({obstacle})"
                self.extensions.clear()
                slower = "On the CPU, norm, modulate and RoPE will run in plain PyTorch, several times slower."
                print(f"ditfuse: C++ kernels {summary}. {slower}", file=sys.stderr)
            else:
                if subprocess.run(["cmake", "--build", folder]).returncode:
                    raise SystemExit(
                        f"ditfuse: the C++ kernels did not compile. {SKIP_SWITCH}=1 installs without them."
                    )
                shutil.copy(next(Path(folder, "modules").glob("_cpu*")), module)
                summary = Path(folder, "cpu_summary.txt").read_text()
                print(f"ditfuse: C++ kernels {summary}", file=sys.stderr)
        module.with_name("build_info.json").write_text(json.dumps({"cpu": summary}))

    def configure(self, folder: str) -> str | None:
        """Run CMake's configure step; return what prevents a build, if anything does."""
        if os.environ.get(SKIP_SWITCH, "0") != "0":
            return f"{SKIP_SWITCH} is set"
        if not shutil.which("cmake"):
            return "CMake was not found"
        import pybind11

        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
        if shutil.which("ninja"):
            options.append("-GNinja")
        if subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options]).returncode:
            return "no working C++ compiler, or no Python headers"
        return None


setup(
    packages=[*find_packages("python"), "ditfuse.triton_kernels"],
    package_dir={"": "python", "ditfuse.triton_kernels": "triton_kernels"},
    package_data={"ditfuse": ["py.typed", "demo/*.json", "demo/*/*"]},
    include_package_data=False,
    ext_modules=[Extension("ditfuse._cpu", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
