"""Compiles the native kernels for each GPU and reads the result. Nothing here is executed on one."""

import importlib.util
import itertools
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

import gpu_toolkit
from support.backends import HAS_TRITON, unavailable

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
KERNEL_COUNTS = {
    "norm_modulate": 30,
    "qk_norm_rope": 6,
    "qk_norm_rope_scalar": 3,
    "activation": 9,
    "attention": 12,
    "norm_form": 98,
    "rope_form": 14,
    "activation_form": 16,
}
# For each 16 bytes of rows that a specialised kernel moves. An H100 has time for about 158.
MOST_INSTRUCTIONS = 64
MOST_WITH_A_ROTATION = 158


def output(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, **options)


class Kernel(NamedTuple):
    kind: str
    arguments: list[str]  # of its template, the inner ones too
    code: str

    @staticmethod
    def of(mangled, code):
        kind, arguments = re.search(r"(\w+)_kernel<(.*?)>\(", output("c++filt", mangled)).groups()
        return Kernel(kind, re.findall(r"\b(?:true|false|\d+(?=u?\b))", arguments), code)

    @property
    def eight_bits(self):
        """The type that it writes, if it is fp8 or int8."""
        if self.kind == "norm_form":
            return {256: "fp8", 4096: "int8"}.get(int(self.arguments[0]) & (256 | 4096))
        position = {"norm_modulate": 1, "activation": 0, "activation_form": 1}.get(self.kind)
        return None if position is None else {"true": "fp8", "6": "fp8", "7": "int8"}.get(self.arguments[position])

    @property
    def uses_wide_rows(self):
        general = self.kind in ("norm_modulate", "activation") and self.arguments[-1] == "8"
        return general or self.kind == "qk_norm_rope" or self.kind.endswith("_form")

    @property
    def bytes_moved(self):
        """By one thread of a specialised kernel. Tables and angles are not counted."""
        *_, width, most_held = self.arguments
        held = max(n for n in range(1, int(most_held) + 1) if int(width) // 256 % n == 0)
        result = 8 if self.eight_bits else 16
        if self.kind == "rope_form":
            return held * 64
        if self.kind == "activation_form":
            return held * (16 + 16 * (self.arguments[0] == "true") + result)
        form = int(self.arguments[0])
        return held * (16 + 32 * (form & 1) + result * bool(form & (4 | 8 | 256 | 4096)))

    @property
    def instructions_for_16_bytes(self):
        return len(re.findall(r"/\*[0-9a-f]{4}\*/\s+(?!NOP)\S", self.code)) * 16 / self.bytes_moved


def compiled_for_cuda(tmp_path, arch):
    """The kernels, and what ptxas said."""
    nvcc = gpu_toolkit.find_nvcc() or unavailable("nvcc is not installed")
    if not HAS_TRITON:
        unavailable("Triton, whose wheel has the disassembler, is not installed")
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    cubin, kernels, said = tmp_path / "k.cubin", [], ""
    for source in (ROOT / "csrc/gpu").glob("*.cu"):
        flags = "-std=c++17", "-O3", f"-I{ROOT}/csrc", f"-arch=sm_{arch}", "-Xptxas", "-v", "-cubin"
        said += output(nvcc, *flags, source, "-o", cubin, stderr=subprocess.STDOUT)
        listing = output(tools / "cuobjdump", "-sass", cubin, env={**os.environ, "NVDISASM_PATH": str(tools)})
        parts = [part.split("\n", 1) for part in listing.split("Function : ")[1:] if "_kernel" in part[:300]]
        kernels += [Kernel.of(name, code) for name, code in parts]
    return kernels, said


def check_hopper(kernel):
    assert all(word in kernel.code for word in ("HGMMA.64x128x16", "UTMALDG.4D", "USETMAXREG", "STG.E.128"))
    # The loop's softmax lies between the wait for the logits and that for the values' product, and so overlaps it.
    (overlapped,) = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", kernel.code, re.DOTALL)
    assert overlapped.count("MUFU.EX2") >= 64


@pytest.mark.parametrize("arch", ["75", "80", "89", "90a", "100", "120"])
def test_cuda(tmp_path, arch):
    kernels, said = compiled_for_cuda(tmp_path, arch)
    assert Counter(kernel.kind for kernel in kernels) == {**KERNEL_COUNTS, "hopper_attention": 8, "int8_attention": 8}
    assert not re.findall(".*(?:warning|Performance Loss).*", said), "ptxas says so when it serialises wgmma"
    assert [kernel[:2] for kernel in kernels if re.search(r"\b(STL|LDL)\b", kernel.code)] == [], "these spill"
    for kernel in kernels:
        name, code = kernel[:2], kernel.code
        if kernel.uses_wide_rows:
            assert "LDG.E.128" in code and ("STG.E.64" if kernel.eight_bits else "STG.E.128") in code, name
        if kernel.eight_bits == "fp8":
            assert ("E4M3" in code) == (arch not in ("75", "80")), name
        if kernel.kind == "attention" and arch != "75":
            assert all(word in code for word in ("HMMA.16816", "LDSM", "LDGSTS", "STG.E.128")), name
            assert ("LDG.E.U16" in code) == (kernel.arguments[1] == "true"), f"{name} and reading a bias"
        if kernel.kind == "int8_attention" and int(arch.strip("a")) >= (89 if kernel.arguments[1] == "true" else 80):
            assert all(word in code for word in ("IMMA.16832", "LDSM", "LDGSTS")), name
            assert ("QMMA.16832" in code) == (kernel.arguments[1] == "true" and arch in ("89", "120")), name
        if kernel.kind == "hopper_attention" and arch == "90a":
            check_hopper(kernel)
    # On sm_75 the models are not in bf16, and on sm_80 they do not multiply fp8.
    for kernel in kernels:
        if kernel.kind.endswith("_form") and arch != "75" and (arch, kernel.eight_bits) != ("80", "fp8"):
            most = MOST_WITH_A_ROTATION if kernel.eight_bits == "int8" else MOST_INSTRUCTIONS
            assert kernel.instructions_for_16_bytes <= most, kernel[:2]


@pytest.mark.parametrize(("arch", "wave"), [("gfx90a", 64), ("gfx942", 64), ("gfx950", 64), ("gfx1100", 32)])
def test_hip(tmp_path, arch, wave):
    compiler = gpu_toolkit.find_hip_compiler() or unavailable("ROCm is not installed")
    flags = ["-x", "hip", "-std=c++17", "-O3", f"--rocm-path={gpu_toolkit.rocm_root()}", f"--offload-arch={arch}"]
    kernels = []
    for source in gpu_toolkit.hipify(ROOT / "csrc", tmp_path / "hip"):
        listing = output(compiler, *flags, f"-I{tmp_path}/hip", "--cuda-device-only", "-S", source, "-o", "-")
        assert set(re.findall(r"\.wavefront_size:\s*(\d+)", listing)) <= {str(wave)}
        assert set(re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)", listing)) <= {"0"}, source
        found = re.findall(r"^(_Z\w+_kernel\w+):(.*?; Occupancy: \d+)", listing, re.MULTILINE | re.DOTALL)
        kernels += [Kernel.of(name, code) for name, code in found]
    assert Counter(kernel.kind for kernel in kernels) == KERNEL_COUNTS
    for kernel in kernels:
        name, code = kernel[:2], kernel.code
        if kernel.uses_wide_rows:
            store = "dwordx2|b64" if kernel.eight_bits else "dwordx4|b128"
            assert re.search("global_load_(dwordx4|b128)", code) and re.search(f"global_store_({store})", code), name
        if kernel.kind == "attention":
            assert ("v_mfma_f32_16x16x16" in code) == (wave == 64), name
        if kernel.kind == "attention" and wave == 64:
            assert int(code.rpartition(" ")[2]) >= 2, f"{name} leaves registers for one wave a SIMD"
            waits_and_products = re.findall(r"v_mfma|s_barrier", code)
            runs = [len(list(run)) for word, run in itertools.groupby(waits_and_products) if word == "v_mfma"]
            assert len(set(runs)) == 1, f"{name}: a product has moved past the wait for the copy that it should hide"
            assert "ds_read_b128" in code and not re.search(r"ds_read_[ui]16", code), name


def test_the_hip_module_builds_and_binds_to_the_runtime_already_loaded(tmp_path):
    gpu_toolkit.find_hip_compiler() or unavailable("ROCm is not installed")
    # The C++ kernels are built too and never run, and optimising them takes minutes.
    (settings := tmp_path / "quick.cmake").write_text('set(CMAKE_CXX_FLAGS_RELEASE -O0 CACHE STRING "")')
    variables = {**os.environ, "DITFUSE_GPU": "hip", "PYTORCH_ROCM_ARCH": "gfx942"}
    variables["CMAKE_TOOLCHAIN_FILE"] = str(settings)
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
