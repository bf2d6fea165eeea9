"""Reads the machine code that Triton makes for each GPU, in its oldest and its installed version. None is run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.backends import HAS_TRITON, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("version", ["installed", "3.6"])]
NVIDIA_LOAD = ("ld.global.v4",)
# KB of shared memory that a block may have, 16-byte loads, and the matrix instruction
TARGETS = {
    "sm_75": (64, NVIDIA_LOAD, "fma"),
    "sm_80": (163, NVIDIA_LOAD, "mma.sync"),
    "sm_89": (99, NVIDIA_LOAD, "mma.sync"),
    "sm_90": (227, NVIDIA_LOAD, "wgmma"),
    "sm_100": (227, NVIDIA_LOAD, "tcgen05.mma"),
    "sm_120": (99, NVIDIA_LOAD, "mma.sync"),
    "gfx942": (64, ("global_load_dwordx4", "buffer_load_dwordx4"), "v_mfma"),
    "gfx1100": (64, ("global_load_b128", "buffer_load_b128"), "v_wmma"),
}


def report_of(version, *command):
    if not HAS_TRITON:
        unavailable("Triton is not installed")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # It costs time, and changes no instruction.
    if version != "installed":
        folder = os.environ.get("DITFUSE_TEST_OLDEST_TRITON") or unavailable("DITFUSE_TEST_OLDEST_TRITON is not set")
        environment["PYTHONPATH"] = folder
    printed = subprocess.check_output([sys.executable, "-m", *command], cwd=Path(__file__).parents[1], env=environment)
    report = json.loads(printed)
    assert version == "installed" or report["version"].startswith(version)
    return report["kernels"]


@pytest.mark.parametrize("arch", TARGETS)
def test_kernels_compile_cleanly(version, arch):
    report, (shared, wide_load, matrix) = report_of(version, "support.triton_compile", arch), TARGETS[arch]

    def uses(case, instruction):
        return any(name.startswith(instruction) for name in report[case]["instructions"])

    assert {case: kernel["spilled"] for case, kernel in report.items() if kernel["spilled"]} == {}
    for case, kernel in report.items():
        assert kernel["shared"] <= shared * 1024, case
        assert kernel["variants"] == 1, f"{case}: a new length compiled a new kernel"
        assert kernel["grid_axes"] == 1, case
        # A product's tiles go straight to shared memory, by a copy that exists only for 16 bytes.
        loads = ("cp.async.cg",) if "int8 product" in case and arch.startswith("sm_") else wide_load
        assert "unaligned" in case or uses(case, loads), case
        if "to fp8" in case:
            in_hardware = arch in ("sm_89", "sm_90", "sm_100", "sm_120")
            assert uses(case, "cvt.rn.satfinite.e4m3x2.f32") == in_hardware, case
    assert uses("attention 128", matrix) and uses("attention 64 fp16 everything", matrix)
    assert uses("attention 128", "cp.async.bulk.tensor") == (arch in ("sm_90", "sm_100"))
    assert arch == "gfx1100" or not uses("attention 128 fp32", "mma"), "fp32 must not be multiplied as TF32"
    if arch != "sm_75":
        integers = {"gfx942": "i8", "gfx1100": "iu8", "sm_100": "kind::i8"}.get(arch, "s8.s8")
        if (arch, version) == ("sm_100", "3.6"):  # It has the B200's own instruction only for floats.
            matrix, integers = "mma.sync", "s8.s8"
        for case in ("int8 product", "int8 attention 128"):
            assert any(name.startswith(matrix) and integers in name for name in report[case]["instructions"]), case
    if arch == "sm_90":  # The queries, and three stages of 128 keys and values.
        assert all(report[case]["shared"] >= 7 * 2**15 for case in ("attention 128", "attention 128 in blocks of 128"))


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_a_cached_launch_is_the_ordinary_one(version, arch):
    for case, launch in report_of(version, "support.triton_launch", arch).items():
        assert launch["cached"] == launch["ordinary"], case
        assert launch["bindings"] == 0, f"{case} went through Triton's binding again"
        assert launch["after internals moved"] == launch["ordinary"], case
