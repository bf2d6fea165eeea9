"""Compiles what the real launchers would launch, for a GPU that is not here, and prints a JSON report.

    python -m support.triton_compile sm_90

A process of its own, because the interpreter and the compiler cannot share one.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from ditfuse import ops
from ditfuse.bench.recording import recorded_calls
from ditfuse.ops import _cards, _int8_attention
from ditfuse.ops._dequantize import PACKINGS
from ditfuse.ops._quantize_heads import quantize_heads

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def norm(width, dtype=torch.bfloat16, residual=None, everything=False, to=None):
    def call(tokens):
        x, table = empty(2, tokens, width, dtype=dtype), empty(2, 1, width, dtype=torch.float32)
        weight, index = (empty(width), empty(1, tokens, dtype=torch.int64)) if everything else (None, None)
        options, out = {"weight": weight, "bias": weight, "index": index}, to and to.empty_like(x)
        if residual:
            stored = empty(2, tokens, width, dtype=residual)
            ops.residual_norm_modulate(stored, x, table, table, table, **options, out=(out, None))
        else:
            ops.norm_modulate(x, table, table, **options, out=out)

    return call


def gated(tokens):
    ops.gated_residual(empty(2, tokens, 1536), empty(2, tokens, 1536), empty(2, 1, 1536))


def normed_before_the_gate(width, x_norm):
    def call(tokens):
        x, table = empty(2, tokens, width), empty(2, 1, width)
        ops.residual_norm_modulate(x, x, table, table, x_norm=x_norm, x_weight=empty(width))

    return call


def activate(op, width, to=None, **options):
    def call(tokens):
        x = empty(2, tokens, width * (1 if op is ops.bias_gelu else 2))
        op(x, empty(x.shape[2]), **options, out=to and to.empty_like(x[..., :width]))

    return call


def rope(heads, across, interleaved=True, width=128, dtype=torch.bfloat16):
    def call(tokens):
        q, k, _ = empty(2, tokens, 3, heads, width, dtype=dtype).unbind(2)
        weight, cos = empty(heads * width if across else width), empty(1, tokens, width // 2, dtype=torch.float32)
        ops.qk_norm_rope(q, k, weight, weight, cos, cos, interleaved=interleaved)

    return call


def rope_by_channel(heads, width, table_heads, with_bias=False, **options):
    def call(tokens):
        q, k, _ = empty(2, tokens, 3, heads, width).unbind(2)
        weight, cos = empty(heads, width), empty(1, tokens - tokens // 3, table_heads, width, dtype=torch.float32)
        biases = {"q_bias": weight, "k_bias": weight} if with_bias else {}
        ops.qk_norm_rope(q, k, weight, weight, cos, cos, **biases, **options, per_channel=True, start=tokens // 3)

    return call


def attend(width, dtype=torch.bfloat16, bias=False, everything=False, causal=False, block=None, precision=None):
    def call(tokens):
        options = {"kv_lens": empty(2, dtype=torch.int32), "return_lse": True} if everything else {}
        if bias or everything:
            options["key_bias"] = empty(2, tokens, dtype=torch.float32)
        if block:
            options |= {"block_mask": empty(2, 12, *[-(-tokens // block)] * 2, dtype=torch.bool), "block_size": block}
        q, k, v = empty(2, tokens, 3, 12, width, dtype=dtype).unbind(2)
        ops.attention(q, k, v, causal=causal or everything, precision=precision, **options)

    return call


def quantize_keys(tokens):
    quantize_heads(empty(2, tokens, 3, 12, 128)[:, :, 0], *empty(2, 2, 12, 128, dtype=torch.float32))


def product(depth, columns, **options):
    def call(tokens):
        x, weight = (ops.Int8.empty_like(t) for t in (empty(2, tokens, depth), empty(columns, depth)))
        ops.linear(x, weight, empty(columns), **options)

    return call


def dequantize(packing):
    values, size = PACKINGS[packing]
    scaled = not packing.startswith("q")

    def call(rows):
        scales = empty(rows, 1, dtype=torch.float32) if scaled else None
        ops.dequantize(empty(rows, 3072 // values * size, dtype=torch.uint8), packing, scales)

    return call


# What `tune` races in every variant.
HOT = {
    "norm 1536": norm(1536),
    "norm 3072 to fp8": norm(3072, residual=torch.bfloat16, to=ops.Fp8),
    "norm 5120 residual": norm(5120, residual=torch.bfloat16),
    "gated residual": gated,
    "gelu 8960": activate(ops.bias_gelu, 8960),
    "swiglu 10240 to fp8": activate(ops.swiglu, 10240, to=ops.Fp8),
    "rope 40 across": rope(40, across=True),
    "rope 30 per head": rope(30, across=False),
    "attention 128": attend(128),
    "attention 128 with a bias": attend(128, bias=True),
    "attention 128 in blocks of 128": attend(128, block=128),
    "norm 1536 to int8": norm(1536, residual=torch.bfloat16, to=ops.Int8),
    "int8 product": product(1536, 4608),
    "int8 product with gelu": product(1536, 8960, gelu=True),
    "int8 product with swiglu": product(3840, 20480, swiglu=True),
    "int8 attention 128": attend(128, precision="int8-qk"),
    "int8 attention 128 fp8": attend(128, precision="int8"),
    "int8 attention 128 in blocks of 128": attend(128, block=128, precision="int8"),
}
OTHERS = {
    "norm 8192 everything": norm(8192, torch.float32, torch.float32, everything=True),
    "norm 16384": norm(16384, residual=torch.bfloat16),
    "norm 769 unaligned": norm(769, torch.float16, torch.float16),
    "norm 13824 to fp8": norm(13824, to=ops.Fp8),
    "swiglu 10240": activate(ops.swiglu, 10240),
    "rope 12 across": rope(12, across=True),
    "rope 24 halves": rope(24, across=False, interleaved=False),
    "rope 96 across fp32": rope(96, across=True, dtype=torch.float32),
    "rope 24 by channel": rope_by_channel(24, 128, 1),
    "rope 32 everything": rope_by_channel(32, 64, 32, with_bias=True, norm="layer", interleaved=False),
    "norm 3840 before the gate": normed_before_the_gate(3840, "layer"),
    "geglu 5120 exact": activate(ops.geglu, 5120, approximate="none"),
    "attention 128 causal": attend(128, causal=True),
    "attention 128 everything": attend(128, everything=True),
    "attention 64 fp16 everything": attend(64, torch.float16, everything=True),
    "attention 64 everything in blocks of 16": attend(64, everything=True, block=16),
    "attention 80": attend(80),
    "attention 256": attend(256),
    "attention 512": attend(512),
    "attention 64 fp32": attend(64, torch.float32),
    "attention 128 fp32": attend(128, torch.float32),
    "norm 5120 to int8": norm(5120, to=ops.Int8),
    "norm 13824 to int8": norm(13824, to=ops.Int8),
    "gelu 8960 to int8": activate(ops.bias_gelu, 8960, to=ops.Int8),
    "int8 product unaligned": product(101, 77),
    "int8 keys": quantize_keys,
    "int8 attention 128 everything": attend(128, everything=True, precision="int8-qk"),
    "int8 attention 64 fp16 fp8 everything": attend(64, torch.float16, everything=True, precision="int8"),
    **{f"dequantize {packing} unaligned": dequantize(packing) for packing in PACKINGS},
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


def target_of(architecture):
    if architecture.startswith("sm_"):
        return GPUTarget("cuda", int(architecture[3:]), 32)
    return GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)


def main(architecture, only=""):
    _int8_attention.FEWEST_FP8_KEYS = 1
    triton.runtime.driver.set_active(AbsentGpu(target_of(architecture)))
    _cards.card_of = lambda device: _cards.Card("absent", architecture)
    run, launches, report = triton.runtime.jit.JITFunction.run, [], {}

    def compile_only(function, *args, grid, warmup, **kwargs):
        launches.append((run(function, *args, grid=grid, warmup=True, **kwargs), grid))

    triton.runtime.jit.JITFunction.run = compile_only
    for name, case in {**HOT, **OTHERS}.items():
        if only not in name:
            continue
        calls = [recorded_calls(functools.partial(case, tokens))[-1] for tokens in (1, 16, 4681, 75600, 600_000)]
        op, last = calls[-1]
        for backend in [b for b in op.backends if b == "triton" or (name in HOT and b.startswith("triton"))]:
            if op.refusal(backend, last):
                continue
            launches.clear()
            for _, call in calls:
                op.backends[backend].run(call)
            variants, axes = len({kernel.hash for kernel, _ in launches}), max(len(grid) for _, grid in launches)
            label = name if backend == "triton" else f"{name}, {backend}"
            report[label] = {**describe(launches[-1][0]), "variants": variants, "grid_axes": axes}
    print(json.dumps({"version": triton.__version__, "kernels": report}))


if __name__ == "__main__":
    main(*sys.argv[1:])
