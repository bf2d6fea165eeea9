"""The backends that the op tests cover, and how each is reached on this machine."""

import importlib.util
import os

import pytest
import torch

from ditfuse.ops import _cards, _gpu, _native
from support import emulation, libraries

GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
NAMES = [
    "torch",
    "cpu-avx512_bf16",
    "cpu-avx512",
    "cpu-avx2",
    "cpu-portable",
    "triton",
    "cuda-emulated",
    "hip-emulated",
]
if GPU:
    NAMES.append("hip-native" if torch.version.hip else "cuda-native")
# These differ from the others only in their integer products.
VNNI_NAMES = ["cpu-avx512_vnni", "cpu-avx_vnni"]
# A GPU's SDPA is other code than the CPU's.
ATTENTION_NAMES = [*NAMES, "hopper-emulated", "sdpa", "sdpa-stand-in", *["hopper-native", "sdpa-native"] * GPU]


def unavailable(reason):
    """CI installs everything, so there a missing tool is a failure."""
    (pytest.fail if os.environ.get("DITFUSE_TEST_REQUIRE_ALL") else pytest.skip)(reason)


def prepare_triton():
    if HAS_TRITON and not GPU:
        from support import quick_interpreter, triton_bf16

        triton_bf16.install()
        quick_interpreter.install()


def select(label, monkeypatch):
    name, _, variant = label.partition("-")
    if name == "cpu":
        module = _native.cpu_module()
        if isinstance(module, str):
            unavailable(module)
        if variant not in module.instruction_sets:
            pytest.skip(f"this processor has no {variant}")
        monkeypatch.setenv("DITFUSE_CPU_ISA", variant)
    if variant == "emulated":
        if reason := emulation.obstacle():
            unavailable(reason)
        emulation.install(emulation.load("cuda" if name == "hopper" else name), monkeypatch)
        return name, "cpu"
    if variant == "stand-in":
        libraries.install(monkeypatch, "sm_80")
    if variant == "native" and name != "sdpa":
        if isinstance(kernels := _gpu.kernels_for(torch.device("cuda", 0)), str):
            unavailable(kernels)
        if name == "hopper" and not kernels.hopper:
            (unavailable if _cards.card_of(torch.device("cuda", 0)).capability == 90 else pytest.skip)(
                "no Hopper kernel here"
            )
    if name == "triton" and not HAS_TRITON:
        unavailable("Triton is not installed")
    return name, "cuda" if GPU and (variant == "native" or name in ("torch", "triton")) else "cpu"
