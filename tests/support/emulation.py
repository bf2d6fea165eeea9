"""Builds the unchanged GPU sources against tests/emulator, and puts the result where a GPU's kernels would be."""

import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

from ditfuse.ops import _gpu

ROOT = Path(__file__).parents[2]
CSRC, EMULATOR, CACHE = ROOT / "csrc", ROOT / "tests/emulator", ROOT / "build/emulator"
WAVES = {"cuda": 32, "hip": 64}
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
SANITIZED = bool(os.environ.get("DITFUSE_TEST_SANITIZED"))


def obstacle():
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the emulator runs on x86-64 Linux"
    return None if shutil.which("g++") else "the emulator needs g++"


def _made(inputs, flags, suffix):
    """g++'s output, cached under a hash of all that goes into it."""
    headers = sorted(file for folder in (CSRC, EMULATOR) for file in folder.rglob("*.*h"))
    compiler = subprocess.check_output(["g++", "--version"])
    digest = hashlib.sha256(compiler + repr(flags).encode() + b"".join(f.read_bytes() for f in (*inputs, *headers)))
    output = CACHE / f"{digest.hexdigest()[:24]}{suffix}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{output}.lock"):
        if not output.exists():
            subprocess.run(["g++", *flags, *inputs, "-o", f"{output}.part"], check=True)
            os.replace(f"{output}.part", output)
    return output


def build(name, sanitized=SANITIZED, replaced=()):
    """The module's file. `replaced` are sources that stand in for those of the same name."""
    import pybind11

    common = ["-c", "-x", "c++", "-std=c++17", "-fPIC", "-fvisibility=hidden", f"-I{EMULATOR}", f"-I{CSRC}"]
    binding = [*common, f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    checks = SANITIZERS if sanitized else []
    kernels = [*common, "-O1", "-fno-strict-aliasing", f"-DEMULATED_WAVE={WAVES[name]}", *checks]
    sources = {
        file.name: file
        for file in (*sorted(CSRC.glob("gpu/*.cu")), EMULATOR / "fibers.cpp", EMULATOR / "async.cpp", *replaced)
    }
    objects = [_made([CSRC / "gpu/module.cpp"], binding, ".o"), *(_made([f], kernels, ".o") for f in sources.values())]
    return _made(objects, ["-shared", *checks], ".so")


@functools.cache
def load(name, replaced=()):
    file = build(name, replaced=replaced)
    spec = importlib.util.spec_from_file_location(f"emulated_{file.stem}._gpu", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def install(module, monkeypatch):
    monkeypatch.setattr(_gpu, "kernels_for", lambda device: _gpu.Kernels.of(module, 0))
    monkeypatch.setattr(_gpu, "current_stream", lambda device: 0)
