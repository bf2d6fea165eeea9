"""The emulator must fail when a kernel is wrong, or its passing means nothing."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
import torch

import gpu_toolkit
from ditfuse import ops
from ditfuse.errors import BackendError, DitfuseWarning
from ditfuse.ops import _op
from ditfuse.ops._attention import ATTENTION
from ditfuse.ops._norm import NORM
from support import checks, emulation
from support.backends import unavailable


@pytest.fixture(autouse=True)
def _needs_the_emulator():
    if reason := emulation.obstacle():
        unavailable(reason)


def altered(tmp_path, name, old, new):
    source = (emulation.CSRC / "gpu" / name).read_text()
    assert source.count(old) == 1
    (tmp_path / name).write_text(source.replace(old, new))
    return (tmp_path / name,)


@pytest.mark.parametrize(
    ("platform", "line"),
    [
        ("cuda", "__syncthreads();  // The keys have arrived"),
        ("hip", "__syncthreads();  // The values have arrived"),
        ("cuda", "wait_for_copies();\n    __syncthreads();  // The values"),
    ],
    ids=["barrier, wave 32", "barrier, wave 64", "wait for cp.async"],
)
def test_a_removed_barrier_or_wait_is_caught(tmp_path, monkeypatch, platform, line):
    without = altered(tmp_path, "attention.cu", line, line.partition(";")[2])
    q, k, v = torch.randn(3, 1, 130, 1, 64).half()
    monkeypatch.setattr(ATTENTION, "_trial_fault", lambda *args, **kwargs: None)
    emulation.install(emulation.load(platform), monkeypatch)
    checks.attention(platform, q, k, v)
    emulation.install(emulation.load(platform, without), monkeypatch)
    with pytest.raises(AssertionError):
        checks.attention(platform, q, k, v)


def test_the_first_use_trial_sets_a_wrong_native_kernel_aside(tmp_path, monkeypatch):
    emulation.install(
        emulation.load("cuda", altered(tmp_path, "norm_modulate.cu", "a * (1 + b)", "a * b")), monkeypatch
    )
    monkeypatch.setattr(NORM, "_verdicts", {})
    monkeypatch.setattr(_op, "backend_order", lambda op, device: ("cuda", "torch"))
    x, scale = checks.random(1, 9, 64), checks.random(64)
    with pytest.warns(DitfuseWarning, match="the cuda kernel for norm_modulate is not used") as caught:
        checks.norm_modulate(None, x, scale)
        checks.norm_modulate(None, x[:, :5], scale)
    assert len(caught) == 1
    with pytest.raises(BackendError, match="differs from the reference"):
        ops.norm_modulate(x, scale, backend="cuda")
    checks.norm_modulate("cuda", x, None, scale)  # Variants that the fault does not touch stay in use.


def run_sanitized(*arguments):
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={n}"], text=True).strip()
        for n in ("libasan.so", "libstdc++.so")
    ]
    variables = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0", "DITFUSE_TEST_SANITIZED": "1"}
    command, tests = [sys.executable, *arguments], emulation.ROOT / "tests"
    return subprocess.run(command, cwd=tests, env={**os.environ, **variables}, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("platform", emulation.WAVES)
def test_the_op_table_under_asan_and_ubsan(platform):
    emulation.build(platform, sanitized=True)
    result = run_sanitized(
        "-m", "pytest", "-qs", "-p", "no:cacheprovider", "ops", "-k", f"{platform}-emulated and not 65535"
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.slow
def test_asan_sees_a_read_past_a_tensor(tmp_path):
    source = altered(tmp_path, "qk_norm_rope.cu", "column < token.width && group", "group")
    emulation.build("cuda", sanitized=True, replaced=source)
    code = f"""
import pathlib, pytest, torch
from ditfuse import ops
from support import emulation
emulation.install(emulation.load("cuda", (pathlib.Path({str(source[0])!r}),)), pytest.MonkeyPatch())
ops.rope(torch.ones(1, 1, 1, 40), torch.ones(1, 20), torch.ones(1, 20), backend="cuda")
"""
    report = run_sanitized("-c", code).stderr
    assert "heap-buffer-overflow" in report and "qk_norm_rope.cu" in report


@pytest.mark.slow
def test_fragment_layouts_are_cutlasss(tmp_path):
    try:
        headers = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    except importlib.metadata.PackageNotFoundError:
        unavailable("nvidia-cutlass is not installed")
    nvcc = gpu_toolkit.find_nvcc() or unavailable("nvcc is not installed")
    flags = ["-x", "cu", "-std=c++17", "--expt-relaxed-constexpr", "-w", f"-I{headers}"]
    subprocess.run([nvcc, *flags, emulation.EMULATOR / "check_layouts.cpp", "-o", tmp_path / "check"], check=True)
    assert subprocess.check_output(tmp_path / "check", text=True) == "0 of 1024\n"
