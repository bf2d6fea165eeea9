"""Compiles what the real launchers would launch, for a GPU that is not here, and prints a JSON report.

    python -m support.triton_compile cuda 90

A process of its own, because the interpreter and the compiler cannot share one.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from ditfuse.triton_kernels import activation, attention, norm_modulate, qk_norm_rope
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def norm(width, dtype=torch.bfloat16, residual=None, everything=False, fp8=False):
    def launch(tokens):
        x, table = empty(2, tokens, width, dtype=dtype), empty(2, 1, width, dtype=torch.float32)
        stored = residual and empty(2, tokens, width, dtype=residual)
        weight, index = (empty(width), empty(1, tokens, dtype=torch.int64)) if everything else (None, None)
        gate = residual and table
        out = empty(2, tokens, width, dtype=torch.float8_e4m3fn) if fp8 else x
        outs = out, stored, empty(2, tokens, 1, dtype=torch.float32) if fp8 else None
        flags = False, True, everything, True
        norm_modulate.launch(x, stored, gate, table, table, weight, weight, index, *outs, 1e-6, *flags)

    return launch


def gated(tokens):
    x = empty(2, tokens, 1536)
    norm_modulate.launch(
        x, x, empty(2, 1, 1536), None, None, None, None, None, None, x, None, 0.0, False, True, False, False
    )


def activate(width, gated):
    def launch(tokens):
        x, values = empty(2, tokens, 2 * width).chunk(2, -1)
        activation.launch(x, values if gated else None, empty(width), empty(width) if gated else None, x)

    return launch


def rope(heads, across, interleaved=True, width=128, dtype=torch.bfloat16):
    def launch(tokens):
        q, k, _ = empty(2, tokens, 3, heads, width, dtype=dtype).unbind(2)
        weight, cos = empty(heads * width if across else width), empty(1, tokens, width // 2, dtype=torch.float32)
        qk_norm_rope.launch(q, k, weight, weight, cos, cos, q, k, 1e-6, interleaved)

    return launch


def attend(width, dtype=torch.bfloat16, everything=False, causal=False, block=None):
    def launch(tokens):
        q, k, v = empty(2, tokens, 3, 12, width, dtype=dtype).unbind(2)
        fp32 = {"dtype": torch.float32}
        extras = (empty(2, dtype=torch.int32), empty(2, tokens, **fp32), empty(2, 12, tokens, **fp32))
        kv_lens, bias, lse = extras if everything else (None, None, None)
        mask = block and empty(2, 12, *[-(-tokens // block)] * 2, dtype=torch.bool)
        attention.launch(q, k, v, kv_lens, bias, mask, q, lse, 0.1, causal or everything, block or 128, everything)

    return launch


CASES = {
    "norm 1536": norm(1536),
    "norm 5120 fp32 residual": norm(5120, residual=torch.float32),
    "norm 8192 everything": norm(8192, torch.float32, torch.float32, everything=True),
    "norm 16384": norm(16384, residual=torch.bfloat16),
    "norm 769 unaligned": norm(769, torch.float16, torch.float16),
    "norm 3072 to fp8": norm(3072, residual=torch.bfloat16, fp8=True),
    "norm 13824 to fp8": norm(13824, fp8=True),
    "gated residual": gated,
    "gelu 8960": activate(8960, gated=False),
    "swiglu 10240": activate(10240, gated=True),
    "rope 12 across": rope(12, across=True),
    "rope 40 across": rope(40, across=True),
    "rope 30 per head": rope(30, across=False),
    "rope 24 halves": rope(24, across=False, interleaved=False),
    "rope 96 across fp32": rope(96, across=True, dtype=torch.float32),
    "attention 128": attend(128),
    "attention 128 causal": attend(128, causal=True),
    "attention 128 everything": attend(128, everything=True),
    "attention 64 fp16 everything": attend(64, torch.float16, everything=True),
    "attention 128 in blocks of 128": attend(128, block=128),
    "attention 64 everything in blocks of 16": attend(64, everything=True, block=16),
    "attention 80": attend(80),
    "attention 256": attend(256),
    "attention 512": attend(512),
    "attention 64 fp32": attend(64, torch.float32),
    "attention 128 fp32": attend(128, torch.float32),
}


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def describe(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        spilled = sum(map(int, re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s*(\d+)", code)))
    else:
        code = kernel.asm["ptx"]
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
        spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    instructions = sorted(set(re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.:]+)", code, re.MULTILINE)))
    return {"spilled": spilled, "shared": kernel.metadata.shared, "instructions": instructions}


def main(vendor, arch):
    target = (
        GPUTarget("cuda", int(arch), 32) if vendor == "cuda" else GPUTarget("hip", arch, 64 if "gfx9" in arch else 32)
    )
    triton.runtime.driver.set_active(AbsentGpu(target))
    run, launches, report = JITFunction.run, [], {}

    def compile_only(function, *args, grid, warmup, **kwargs):
        launches.append((run(function, *args, grid=grid, warmup=True, **kwargs), grid))

    JITFunction.run = compile_only
    for name, launch in CASES.items():
        launches.clear()
        for tokens in (1, 16, 4681, 75600, 600_000):
            launch(tokens)
        variants, axes = len({kernel.hash for kernel, _ in launches}), max(len(grid) for _, grid in launches)
        report[name] = {**describe(launches[-1][0]), "variants": variants, "grid_axes": axes}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
