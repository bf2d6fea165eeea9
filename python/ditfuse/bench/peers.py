"""Other libraries' kernels for the same work, with the inputs converted beforehand to the form that each wants."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cases import Case
from .timing import Contender

# FlashInfer's fused kernel gives each head a warp of one block.
_FLASHINFER_HEADS = 32


def _rotation_matrices(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack((cos, -sin, sin, cos), -1).view(1, len(cos), 1, -1, 2, 2)


def _comfy_kitchen(library: Any, case: Case) -> Contender | None:
    x, *rest = case.arguments
    if case.name == "norm_modulate":
        return functools.partial(
            library.rms_adaln if case.model.rms else library.adaln, x, *(t.type_as(x) for t in rest)
        )
    if case.name == "rope":
        return functools.partial(library.apply_rope1, x, _rotation_matrices(*rest))
    if case.name == "qk_norm_rope" and not case.model.across_heads:
        k, q_weight, k_weight, cos, sin = rest
        return functools.partial(library.rms_rope, x, k, _rotation_matrices(cos, sin), q_weight, k_weight)
    return None


def _liger(library: Any, case: Case) -> Contender | None:
    if case.name == "norm_modulate" and case.model.rms:
        x, *tables = case.arguments
        return functools.partial(library.liger_modulated_rms_norm, x, None, *(t.flatten().type_as(x) for t in tables))
    return None


def _flashinfer(library: Any, case: Case) -> Contender | None:
    if case.name == "qk_norm" and not case.model.across_heads and case.model.batch == 1:
        q, k, q_weight, k_weight = case.arguments
        return lambda: (library.norm.rmsnorm(q[0], q_weight)[None], library.norm.rmsnorm(k[0], k_weight)[None])
    if case.name == "qk_norm_rope" and case.model.across_heads and case.model.heads <= _FLASHINFER_HEADS:
        grid = {"ppf": case.tokens, "pph": 1, "ppw": 1}
        channels = {"num_frame_channels": case.model.head_size, "num_height_channels": 0, "num_width_channels": 0}
        heads = dict.fromkeys(("num_heads_q", "num_heads_k", "num_heads_v"), case.model.heads)
        arguments = (case.qkv.flatten(2), *case.arguments[2:4])
        return lambda: library.fused_qk_rmsnorm_rope(
            *arguments, **grid, **channels, **heads, head_dim=case.model.head_size
        )[:2]
    return None


# FlashAttention and the other attention libraries are backends of the op, and are timed as such.
_PEERS: dict[str, tuple[str, Callable[[Any, Case], Contender | None]]] = {
    "comfy-kitchen": ("comfy_kitchen", _comfy_kitchen),
    "liger": ("liger_kernel.transformers.functional", _liger),
    "flashinfer": ("flashinfer", _flashinfer),
}


def installed_peers() -> list[str]:
    return [name for name, (module, _) in _PEERS.items() if importlib.util.find_spec(module.partition(".")[0])]


def peer(name: str, case: Case) -> Contender | None:
    """None where the library has no such kernel."""
    module, adapt = _PEERS[name]
    return adapt(importlib.import_module(module), case)
