"""Each way of installing, built in isolation and run away from the checkout. Select with `-m slow`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_toolkit

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def run(*command, **options):
    result = subprocess.run(
        [*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree as it is now, with nothing built."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Snapshot", cwd=folder)
    return folder


def install_and_generate(requirement, folder, **variables):
    """Returns what pip, `doctor` and `generate` printed."""
    site = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "-v", "--no-deps", "--no-cache-dir", "--target", site, requirement]
    built = run(*pip, env={**os.environ, **variables})
    # An editable install would lend its compiled modules to this one.
    (site / "sitecustomize.py").write_text(
        "import sys; sys.meta_path[:] = [finder for finder in sys.meta_path if '__editable__' not in repr(finder)]"
    )
    there = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(site)}}
    there["env"].pop("TRITON_INTERPRET", None)  # Unpatched, it is wrong in bf16, and doctor would say so.
    code = "import ditfuse, importlib.util as u; print(ditfuse.__file__, u.find_spec('ditfuse.triton_kernels').origin)"
    assert all(Path(file).is_relative_to(site) for file in run(sys.executable, "-c", code, **there).split())
    assert not (site / "triton_kernels").exists()
    flags = ["--model-path", "demo", "--prompt", "a red circle moving left", "--device", "cpu"]
    generated = run(site / "bin/ditfuse", "generate", *flags, **there)
    assert len(list(folder.glob("outputs/*.mp4"))) == 1
    return built, run(site / "bin/ditfuse", "doctor", "--device", "cpu", **there), generated


@pytest.mark.parametrize("kind", ["wheel", "sdist"])
def test_installs_with_kernels(source, tmp_path, kind, monkeypatch):
    if kind != "sdist":  # One GPU build is enough, and the sdist is the one that could lack a source file.
        monkeypatch.setenv("DITFUSE_GPU", "none")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0+PTX")  # test_machine_code.py compiles for the others.
    # Optimising takes minutes, and every other test runs on an optimised build.
    (settings := tmp_path / "quick.cmake").write_text('set(CMAKE_CXX_FLAGS_RELEASE -O0 CACHE STRING "")')
    monkeypatch.setenv("CMAKE_TOOLCHAIN_FILE", str(settings))
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", tmp_path / "dist", source)
    (requirement,) = (tmp_path / "dist").iterdir()
    _, report, _ = install_and_generate(requirement, tmp_path)
    assert "norm_modulate: cpu" in report
    with_gpu = not isinstance(gpu_toolkit.choose(), str)
    assert ("gpu kernels: built as" in report) == with_gpu
    modules = [file.read_bytes() for file in tmp_path.glob("site/ditfuse/*.so")]
    assert len(modules) == 1 + with_gpu
    assert not any(library in module for module in modules for library in (b"libtorch", b"libc10", b"libcudart.so"))


def test_installs_from_git_without_a_compiler_and_says_what_is_slower(source, tmp_path):
    built, report, generated = install_and_generate(f"git+{source.as_uri()}", tmp_path, CXX="/absent/c++")
    assert "several times slower" in built and "several times slower" in generated
    assert "norm_modulate: torch" in report and "no working C++ compiler" in report
