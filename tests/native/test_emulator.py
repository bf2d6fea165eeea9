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
from ditfuse.ops import _dispatch
from ditfuse.ops._attention import ATTENTION
from ditfuse.ops._norm import NORM
from ditfuse.ops._rope import ROPE
from support import checks, emulation, formulas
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
        ("cuda", "v.land();\n    __syncthreads();  // The values"),
        ("hip", "k.land();\n    __syncthreads();  // The keys"),
    ],
    ids=["barrier, wave 32", "barrier, wave 64", "wait for cp.async", "store of a staged copy"],
)
def test_a_removed_barrier_or_wait_is_caught(tmp_path, monkeypatch, platform, line):
    without = altered(tmp_path, "attention.cu", line, line.partition(";")[2])
    q, k, v = torch.randn(3, 1, 130, 1, 64).half()
    monkeypatch.setattr(ATTENTION, "_self_check_fault", lambda *args, **kwargs: None)
    emulation.install(emulation.load(platform), monkeypatch)
    checks.attention(platform, q, k, v)
    emulation.install(emulation.load(platform, without), monkeypatch)
    with pytest.raises(AssertionError):
        checks.attention(platform, q, k, v)


HOPPER_FAULTS = {
    "no wait for the logits": ("wgmma_wait<1>();", ""),
    "no wait for the values' product": ("wgmma_wait<0>();  // The values are finished.", ""),
    "no wait for the values' copy": ("wait_for_phase(&shared.control->v_full[slot.stage], slot.parity);", ""),
    "no wait for a free stage": ("wait_for_phase(&control.v_empty[stage], slot.parity ^ 1);", ""),
    "a stage released early": (
        "pass_turn();\n      wgmma",
        "pass_turn(), release(&shared.control->k_empty[next.stage]);\n      wgmma",
    ),
    "no proxy fence": ("fence_async_proxy();  // The zeros", "// The zeros"),
    "a wrong parity": ("Slot{0, parity ^ 1}", "Slot{0, parity}"),
    "a 64-byte swizzle": ("const uint64_t v = summing_rows(", "const uint64_t v = uint64_t{3} << 62 ^ summing_rows("),
    "a tile off the swizzle's grid": ("dynamic_shared())) % kSwizzleBytes", "dynamic_shared())) % kSwizzleBytes - 128"),
    "the wrong leading offset": ("const uint64_t v = summing_rows(", "const uint64_t v = summing_columns("),
}


@pytest.mark.parametrize("fault", HOPPER_FAULTS)
def test_a_fault_in_the_hopper_kernel_is_caught(tmp_path, monkeypatch, fault):
    q, (k, v), kv_lens = torch.randn(1, 128, 1, 128).half(), torch.randn(2, 1, 640, 1, 128).half(), torch.tensor([600])
    cache = v.clone().index_fill_(1, torch.arange(600, 640), torch.nan)
    exact = formulas.attention(q.double(), k.double(), v.double(), kv_lens=kv_lens)[0]
    monkeypatch.setattr(ATTENTION, "_self_check_fault", lambda *args, **kwargs: None)

    def is_right(module):
        emulation.install(module, monkeypatch)
        try:
            return (ops.attention(q, k, cache, kv_lens=kv_lens, backend="hopper") - exact).norm() < 1e-3 * exact.norm()
        except RuntimeError:  # a deadlock, or a copy over what is being read
            return False

    assert is_right(emulation.load("cuda"))
    assert not is_right(emulation.load("cuda", altered(tmp_path, "attention_hopper.cu", *HOPPER_FAULTS[fault])))


def test_the_first_use_trial_runs_the_specialised_kernel_that_the_call_would(tmp_path, monkeypatch):
    wrong = altered(tmp_path, "qk_norm_rope_forms.cu", "a * sin.at[of_b] + b", "a * sin.at[of_b] - b")
    emulation.install(emulation.load("cuda", wrong), monkeypatch)
    monkeypatch.setattr(ROPE, "_verdicts", {})
    (q, k, _), weight = checks.random(1, 5, 3, 24, 128).bfloat16().unbind(2), checks.random(128).bfloat16()
    with pytest.raises(BackendError, match="differs from the reference"):
        ops.qk_norm_rope(q, k, weight, weight, *checks.angles(5, 64), backend="cuda")


def test_the_first_use_trial_sets_a_wrong_native_kernel_aside(tmp_path, monkeypatch):
    emulation.install(
        emulation.load("cuda", altered(tmp_path, "norm_modulate.cu", "a * (1 + b)", "a * b")), monkeypatch
    )
    monkeypatch.setattr(NORM, "_verdicts", {})
    monkeypatch.setattr(_dispatch, "backend_order", lambda op, device: ("cuda", "torch"))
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
@pytest.mark.parametrize("platform", [*emulation.WAVES, "hopper"])
def test_the_op_table_under_asan_and_ubsan(platform):
    emulation.build("cuda" if platform == "hopper" else platform, sanitized=True)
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


# mma.sync's fragments in 16 bits and 8, wgmma's, and for each of two ways: 8 descriptors, and each place twice.
COMPARED = 1024 + 1536 + 128 * (8 + 64 + 32) + 2 * (8 + 2 * 128 * 128)


@pytest.mark.slow
def test_fragment_layouts_are_cutlasss(tmp_path):
    try:
        headers = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    except importlib.metadata.PackageNotFoundError:
        unavailable("nvidia-cutlass is not installed")
    nvcc = gpu_toolkit.find_nvcc() or unavailable("nvcc is not installed")
    flags = ["-x", "cu", "-std=c++17", "--expt-relaxed-constexpr", "-w", f"-I{headers}", f"-I{emulation.CSRC}"]
    subprocess.run([nvcc, *flags, emulation.EMULATOR / "check_layouts.cpp", "-o", tmp_path / "check"], check=True)
    # Before that, CuTe says of each descriptor that the host has no shared addresses. It then takes 0.
    assert subprocess.check_output(tmp_path / "check", text=True).splitlines()[-1] == f"0 of {COMPARED}"
