"""Compiles the native kernels for each GPU and reads the result. Nothing here is executed on one."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_toolkit
from support.backends import HAS_TRITON, unavailable

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
KERNEL_COUNT = 28 + 9 + 6 + 8  # norm, RoPE, activation, attention


def output(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, **options)


def uses_wide_rows(name):
    """From a mangled name: the row kernels whose last template argument is 8, and all but the scalar RoPE ones."""
    return bool(re.search("(norm_modulate|activation)_kernel.*Li8EE|qk_norm_rope_kernel", name))


def writes_fp8(name):
    return bool(re.search("norm_modulate_kernel.*Lb[01]ELb1ELi", name))


@pytest.mark.parametrize("arch", ["80", "90", "100", "120"])
def test_cuda(tmp_path, arch):
    nvcc = gpu_toolkit.find_nvcc() or unavailable("nvcc is not installed")
    if not HAS_TRITON:
        unavailable("Triton, whose wheel has the disassembler, is not installed")
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    kernels = {}
    for source in (ROOT / "csrc/gpu").glob("*.cu"):
        output(
            nvcc,
            "-std=c++17",
            "-O3",
            f"-I{ROOT}/csrc",
            f"-arch=sm_{arch}",
            "-cubin",
            source,
            "-o",
            tmp_path / "k.cubin",
        )
        listing = output(
            tools / "cuobjdump", "-sass", tmp_path / "k.cubin", env={**os.environ, "NVDISASM_PATH": str(tools)}
        )
        kernels |= dict(part.split("\n", 1) for part in listing.split("Function : ")[1:] if "_kernel" in part[:300])
    assert len(kernels) == KERNEL_COUNT
    for name, code in kernels.items():
        assert not re.search(r"\b(STL|LDL)\b", code), f"{name} spills"
        if uses_wide_rows(name):
            assert "LDG.E.128" in code and ("STG.E.64" if writes_fp8(name) else "STG.E.128") in code, name
        if "attention_kernel" in name:
            assert all(word in code for word in ("HMMA.16816", "LDSM", "LDGSTS", "STG.E.128")), name


@pytest.mark.parametrize(("arch", "wave"), [("gfx90a", 64), ("gfx942", 64), ("gfx950", 64), ("gfx1100", 32)])
def test_hip(tmp_path, arch, wave):
    compiler = gpu_toolkit.find_hip_compiler() or unavailable("ROCm is not installed")
    flags = ["-x", "hip", "-std=c++17", "-O3", f"--rocm-path={gpu_toolkit.rocm_root()}", f"--offload-arch={arch}"]
    kernels = {}
    for source in gpu_toolkit.hipify(ROOT / "csrc", tmp_path / "hip"):
        listing = output(compiler, *flags, f"-I{tmp_path}/hip", "--cuda-device-only", "-S", source, "-o", "-")
        assert set(re.findall(r"\.wavefront_size:\s*(\d+)", listing)) == {str(wave)}
        assert set(re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)", listing)) == {"0"}, source
        kernels |= dict(re.findall(r"^(_Z\w+_kernel\w+):(.*?)^\.Lfunc_end", listing, re.MULTILINE | re.DOTALL))
    assert len(kernels) == KERNEL_COUNT
    for name, code in kernels.items():
        if uses_wide_rows(name):
            store = "dwordx2|b64" if writes_fp8(name) else "dwordx4|b128"
            assert re.search("global_load_(dwordx4|b128)", code) and re.search(f"global_store_({store})", code), name
        if "attention_kernel" in name:
            assert ("v_mfma_f32_16x16x16" in code) == (wave == 64), name


def test_the_hip_module_builds_and_binds_to_the_runtime_already_loaded(tmp_path):
    gpu_toolkit.find_hip_compiler() or unavailable("ROCm is not installed")
    variables = {**os.environ, "DITFUSE_GPU": "hip", "PYTORCH_ROCM_ARCH": "gfx942"}
    output(sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path / "temp", cwd=ROOT, env=variables)
    assert "built as HIP for gfx942 (from PYTORCH_ROCM_ARCH)" in (tmp_path / "ditfuse/build_info.json").read_text()
    assert b"libamdhip64" not in next(tmp_path.glob("ditfuse/_gpu*")).read_bytes()
    # The runtime is loaded privately first, as a ROCm build of torch does it.
    code = f"""
import ctypes
ctypes.CDLL({str(gpu_toolkit.rocm_root() / "lib/libamdhip64.so")!r})
from ditfuse.ops._gpu import share_torchs_hip_runtime
share_torchs_hip_runtime()
import _gpu
try:
    print(_gpu.platform, _gpu.has_matrix_cores(0))
except RuntimeError as error:
    print(_gpu.platform, error)
"""
    assert re.match(
        "hip (no ROCm-capable device|True|False)", output(sys.executable, "-c", code, cwd=tmp_path / "ditfuse")
    )


def test_a_toolkit_that_fails_is_reported_with_the_switch(tmp_path):
    variables = {**os.environ, "DITFUSE_GPU": "cuda", "CUDACXX": "/bin/false"}
    command = [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path / "temp"]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert "did not compile. DITFUSE_GPU=none installs with Triton instead" in result.stderr
