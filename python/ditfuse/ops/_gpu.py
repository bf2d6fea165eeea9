"""The backends that call the compiled CUDA or HIP module."""

import ctypes
import functools
import importlib
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from ..errors import DitfuseWarning, first_line
from ._backends import Backend, Call, dtype_refusal
from ._layout import UNALIGNED, rows_aligned
from ._native import Compiled, build_info
from ._private import current_device, current_stream

# The first grid axis holds 2^31 - 1 blocks on NVIDIA, and 2^32 - 1 threads on AMD, where a block has up to 512.
_MAX_BLOCKS = {"cuda": 2**31 - 1, "hip": 2**23 - 1}
# Each kernel's other ways, numbered as in csrc/gpu/kernels.h.
VARIANTS = {
    **{kernel: {"general": 1} for kernel in ("norm_modulate", "qk_norm_rope", "activation")},
    "attention": {"8-waves": 1},
    "hopper_attention": {"2-stages": 1, "no-turns": 2, "2-stages-no-turns": 3},
}


class Kernels(NamedTuple):
    module: ModuleType
    matrix_cores: bool
    hopper: bool
    fp8_values: bool

    @staticmethod
    def of(module: ModuleType, index: int) -> "Kernels":
        return Kernels(
            module, module.has_matrix_cores(index), module.has_hopper_attention(index), module.has_fp8_attention(index)
        )


def share_torchs_hip_runtime() -> None:
    """Our module links no HIP runtime, since a second one would not know torch's streams. It binds to this one."""
    loaded = re.search(r"/.*libamdhip64.*", Path("/proc/self/maps").read_text())
    if loaded:
        ctypes.CDLL(loaded[0], ctypes.RTLD_GLOBAL)


@functools.cache
def kernels_for(device: torch.device) -> Kernels | str:
    """The kernels, or why there are none for this device."""
    if device.type != "cuda":
        return f"the tensors are on {device}"
    wanted = "hip" if torch.version.hip else "cuda"
    try:
        if wanted == "hip" and sys.platform == "linux":
            share_torchs_hip_runtime()
        module = importlib.import_module("ditfuse._gpu")
        if module.platform != wanted:
            raise RuntimeError(f"this PyTorch is for {wanted}")
        with torch.cuda.device(device if torch.cuda.is_available() else -1):
            return Kernels.of(module, device.index or 0)
    except ModuleNotFoundError:  # Installed without a toolkit, which is no fault: Triton serves.
        return "the GPU kernels were " + build_info().get("gpu", "not built")
    except (ImportError, RuntimeError) as error:
        reason = f"the GPU kernels, {build_info().get('gpu', 'as built')}, cannot run on {device}: {first_line(error)}"
        warnings.warn(f"{reason}. Triton takes over.", DitfuseWarning, stacklevel=2)
        return reason


def _attention_refusal(call: Call, matrix_cores: bool) -> str | None:
    if not matrix_cores:
        return "it needs sm_80 or later, gfx90a, gfx942 or gfx950"
    if call.out.itemsize != 2 or call.q.shape[3] not in (64, 128):
        return "it takes fp16 or bf16 heads of 64 or 128"
    if call.block_mask is not None and (call.block_size % 128 or call.block_size > 2**29):
        return "its block_size must be a multiple of 128, up to 2^29"
    if call.scale <= 0:
        return "it needs a positive scale"
    if max(call.q.shape[1], call.k.shape[1]) > 2**29:
        return "its longest sequence is 2^29 tokens"
    # A tensor with strided channels is copied first, and the copy is aligned.
    if not all(t is None or rows_aligned(t) or t.stride(3) != 1 for t in (call.q, call.k, call.v, call.out)):
        return UNALIGNED
    return None


def _hopper_refusal(call: Call, kernels: Kernels) -> str | None:
    if not kernels.hopper:
        return "it needs an H100 or H200, and kernels built for sm_90a"
    expanded = (t.stride(3) == 1 and t.stride(i) == 0 and t.shape[i] > 1 for t in call[:3] for i in range(3))
    return "the copy engine cannot read an expanded q, k or v" if any(expanded) else None


def _quantizing_refusal(call: Call) -> str | None:
    if any(t is not None and t.dtype != torch.bfloat16 for t in call[:2]):
        return f"it writes {'int8' if call.group else 'fp8'} only from bf16"
    rows = [t for t in call if isinstance(t, torch.Tensor) and t.shape[-1] == call.x.shape[2]]
    rows = [t for t in rows if t is not getattr(call, "row_index", None) and t.stride(-1) == 1]
    return UNALIGNED if call.group and (call.x.shape[2] % 16 or not all(map(rows_aligned, rows))) else None


def _blocks(kernel: str, call: Call) -> int:
    if kernel.endswith("attention"):
        return len(call.q) * call.q.shape[2] * -(-call.q.shape[1] // 128)
    batch, tokens = call[0].shape[:2]
    return batch * (tokens + (call.k.shape[1] if kernel == "qk_norm_rope" and call.k is not None else 0))


def _backend(kernel: str, platform: str, variant: int) -> Backend:
    def refusal(call: Call) -> str | None:
        kernels = kernels_for(call[0].device)
        if isinstance(kernels, str):
            return kernels
        if kernel == "hopper_attention" and (reason := _hopper_refusal(call, kernels)):
            return reason
        if kernels.module.platform != platform:
            return f"this GPU's kernels are called {kernels.module.platform}"
        if _blocks(kernel, call) > _MAX_BLOCKS[platform]:
            return f"it needs more than {_MAX_BLOCKS[platform]} blocks"
        if getattr(call, "out_scales", None) is not None and (reason := _quantizing_refusal(call)):
            return reason
        if getattr(call, "v_scales", None) is not None and not kernels.fp8_values:
            return "fp8 values need kernels built for sm_89 or later with CUDA 12.4"
        return dtype_refusal(call) or (
            _attention_refusal(call, kernels.matrix_cores) if kernel.endswith("attention") else None
        )

    def bind(device: torch.device) -> Callable[[tuple], None]:
        index = device.index or 0
        on_gpu = device.type == "cuda"

        def launch(fields: tuple) -> None:
            kernels = kernels_for(device)
            assert not isinstance(kernels, str)
            if on_gpu and current_device() != index:
                # The module selects the device; this puts torch's choice back afterwards.
                with torch.cuda.device(index):
                    return launch(fields)
            getattr(kernels.module, kernel)(fields, variant, index, current_stream(device))

        return launch

    return Backend(Compiled(bind), refusal, needs_self_check=True)


def _with_variants(name: str, kernel: str, platform: str) -> dict[str, Backend]:
    numbers = {name: 0, **{f"{name}/{variant}": number for variant, number in VARIANTS[kernel].items()}}
    return {label: _backend(kernel, platform, number) for label, number in numbers.items()}


def gpu_backends(kernel: str) -> dict[str, Backend]:
    hopper = _with_variants("hopper", "hopper_attention", "cuda") if kernel == "attention" else {}
    return {**_with_variants("cuda", kernel, "cuda"), **_with_variants("hip", kernel, "hip"), **hopper}


def int8_attention_backend() -> Backend:
    return _backend("int8_attention", "cuda", 0)
