"""Plain norm layers, in any model."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from ..nn._norms import normalize
from ._recipe import BATCH, TOKENS, Draw, Recipe


def _shape(norm: Any) -> tuple[int, ...]:
    return tuple(norm.normalized_shape if hasattr(norm, "normalized_shape") else norm.dim)


def _forward(norm: Any, *args: Tensor, **kwargs: Any) -> Tensor | None:
    if kwargs or len(args) != 1:
        return None
    (x,) = args
    weight = norm.weight
    bias = getattr(norm, "bias", None)
    # Each class has its own rules for the result's dtype and strides. They agree on this much.
    if x.shape[-1:] != _shape(norm) or torch.is_autocast_enabled(x.device.type):
        return None
    if not isinstance(norm, nn.LayerNorm) and not x.is_contiguous():
        return None
    dtypes = (x.dtype, torch.float32) if type(norm).__name__ == "FP32LayerNorm" else (x.dtype,)
    if any(t is not None and (type(t) is not nn.Parameter or t.dtype not in dtypes) for t in (weight, bias)):
        return None
    return normalize(norm, x, _shape(norm))


def _at_inference(norm: Any, *args: Tensor, **kwargs: Any) -> Tensor | None:
    """A block that is trained keeps the original's gradients to the last bit. A compiler fuses more than a norm."""
    return None if torch.is_grad_enabled() or torch.compiler.is_compiling() else _forward(norm, *args, **kwargs)


def _samples(norm: Any, draw: Draw) -> list[dict[str, Any]]:
    return [{"": (draw(BATCH, TOKENS, *_shape(norm)),)}]


def _unless(norm: Any) -> str | None:
    return None if len(_shape(norm)) == 1 else "it normalises over more than one axis"


_NORM = Recipe("norm", _forward, _samples, unless=_unless, overrides=True, any_axes=True, can_be_traced=False)
_IN_A_BLOCK = dataclasses.replace(_NORM, forward=_at_inference)
_DIFFUSERS = {"diffusers.models.normalization.RMSNorm", "diffusers.models.normalization.FP32LayerNorm"}


def recipes_for(module: nn.Module, in_block: bool) -> tuple[Recipe, ...]:
    """These exact classes only: a subclass or a namesake may do anything."""
    kind = type(module)
    is_plain = kind in (nn.LayerNorm, nn.RMSNorm) or f"{kind.__module__}.{kind.__name__}" in _DIFFUSERS
    return (_IN_A_BLOCK if in_block else _NORM,) * is_plain
