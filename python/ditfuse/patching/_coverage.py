"""Tries `patch` on a tiny build of one of diffusers' transformers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import _zoo
from ._apply import patch
from ._instance import fused_forward

# What a model can have fused besides plain norms, and the word for each in a report.
FORMULAS = ("modulate", "residual", "QK-norm", "RoPE", "attention", "activation")


class Coverage(NamedTuple):
    fused: tuple[str, ...]
    route: str
    # Relative to the unpatched model's result, in fp32.
    error: float


def _flat(results: Any) -> Tensor:
    return torch.cat([t.flatten() for t in tree_leaves(results) if isinstance(t, Tensor)]).double()


@torch.no_grad()
def coverage_of(name: str) -> Coverage:
    model, inputs = _zoo.build(name)
    expected = _flat(model(**inputs(0)))
    patch(model)
    error = (_flat(model(**inputs(0))) - expected).norm() / expected.norm()
    forwards = list(filter(None, map(fused_forward, model.modules())))
    words = " ".join(name for forward in forwards for name in forward.fused())
    fused = tuple(formula for formula in FORMULAS if formula in words)
    route = "in parts" if any(forward.split for forward in forwards) else "whole"
    return Coverage(fused, route if fused else "not", float(error))
