"""Reads the machine code that Triton makes for each GPU. Nothing here is executed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.backends import HAS_TRITON, unavailable

# vendor, architecture, bytes of shared memory a block may have, 16-byte load, matrix instruction
TARGETS = [
    ("cuda", "80", 99 * 1024, "ld.global.v4", "mma.sync"),
    ("cuda", "90", 227 * 1024, "ld.global.v4", "wgmma"),
    ("cuda", "100", 227 * 1024, "ld.global.v4", "tcgen05.mma"),
    ("hip", "gfx942", 64 * 1024, ("global_load_dwordx4", "buffer_load_dwordx4"), "v_mfma"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("vendor", "arch", "shared", "wide_load", "matrix"), TARGETS, ids=[t[1] for t in TARGETS])
def test_kernels_compile_cleanly(vendor, arch, shared, wide_load, matrix):
    if not HAS_TRITON:
        unavailable("Triton is not installed")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.triton_compile", vendor, arch]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment))

    def uses(case, instruction):
        return any(name.startswith(instruction) for name in report[case]["instructions"])

    for case, kernel in report.items():
        assert kernel["spilled"] == 0, case
        assert kernel["shared"] <= shared, case
        assert kernel["variants"] == 1, f"{case}: a new length compiled a new kernel"
        assert kernel["grid_axes"] == 1, case
        assert "unaligned" in case or uses(case, wide_load), case
    assert uses("attention 128", matrix) and uses("attention 64 fp16 everything", matrix)
    assert uses("attention 128", "cp.async.bulk.tensor") == (arch in ("90", "100"))
    assert not uses("attention 128 fp32", "mma"), "fp32 must not be multiplied as TF32"
