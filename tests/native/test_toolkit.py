"""What the build chooses on machines that are made up here from small scripts."""

import importlib.util
import os

import pytest
import torch

import gpu_toolkit
from ditfuse.errors import DitfuseWarning
from ditfuse.ops import _gpu
from support.backends import GPU, unavailable

NVCC = {"nvcc": "compute_75 compute_80 compute_86 compute_90"}
ROCM = {"llvm/bin/clang++": ""}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(programs, **variables):
        for name, printed in programs.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{printed}'\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), "ROCM_PATH": str(tmp_path), **variables})
        monkeypatch.setattr(gpu_toolkit, "USUAL_CUDA_HOME", tmp_path)

    return make


@pytest.mark.parametrize(
    ("programs", "variables", "expected"),
    [
        ({}, {}, "neither nvcc nor ROCm was found"),
        (NVCC, {}, "CUDA for sm_80, sm_89, sm_90a, PTX 90 (the default list, as no GPU was found)"),
        (NVCC, {"DITFUSE_GPU": "none"}, "DITFUSE_GPU is none"),
        ({**NVCC, "nvidia-smi": "9.0\n8.6\n9.0"}, {}, "CUDA for sm_86, sm_90a (the installed GPUs)"),
        ({"nvcc": "release 11.8 compute_90", "nvidia-smi": "9.0"}, {}, "CUDA for sm_90 (the installed GPUs)"),
        (NVCC, {"TORCH_CUDA_ARCH_LIST": "9.0 9.0a"}, "CUDA for sm_90a (from TORCH_CUDA_ARCH_LIST)"),
        ({**NVCC, "nvidia-smi": "12.0"}, {}, "CUDA for PTX 90 (the installed GPUs)"),
        ({**NVCC, "nvidia-smi": "6.1"}, {}, "this nvcc cannot build for the installed sm_61"),
        (
            NVCC,
            {"TORCH_CUDA_ARCH_LIST": "8.0;9.0a Ada"},
            "CUDA for sm_80, sm_90a, sm_89, PTX 89 (from TORCH_CUDA_ARCH_LIST)",
        ),
        (ROCM, {}, "HIP for gfx90a, gfx942 (the default list, as no GPU was found)"),
        (ROCM, {"PYTORCH_ROCM_ARCH": "gfx950;gfx1100"}, "HIP for gfx950, gfx1100 (from PYTORCH_ROCM_ARCH)"),
        ({**NVCC, **ROCM, "bin/rocm_agent_enumerator": "gfx000\ngfx942"}, {}, "HIP for gfx942 (the installed GPUs)"),
    ],
)
def test_choice(machine, programs, variables, expected):
    machine(programs, **variables)
    assert str(gpu_toolkit.choose()) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "sm_90"}, "entries such as 8.0"),
        ({"DITFUSE_GPU": "yes"}, "auto, cuda, hip or none"),
        ({"DITFUSE_GPU": "hip"}, "that toolkit was not found"),
    ],
)
def test_bad_settings(machine, variables, message):
    machine(NVCC, **variables)
    with pytest.raises(SystemExit, match=message):
        gpu_toolkit.choose()


@pytest.mark.skipif(GPU, reason="needs a machine without a GPU")
def test_with_no_driver_one_line_says_what_takes_over():
    if not importlib.util.find_spec("ditfuse._gpu"):
        unavailable("the GPU kernels were not built")
    _gpu.kernels_for.cache_clear()
    with pytest.warns(
        DitfuseWarning, match=r"^the GPU kernels, built as .* cannot run on cuda:0: .*Triton takes over\.$"
    ) as caught:
        reasons = {_gpu.kernels_for(torch.device("cuda", 0)) for _ in range(3)}
    assert len(caught) == len(reasons) == 1
