"""attention.py's kernel, given int8 queries and keys, and perhaps fp8 values."""

from typing import Any

from torch import Tensor

from . import attention
from .launching import Launch

refusal = attention.refusal


def prepare(q_scales: Tensor, k_scales: Tensor, v_scales: Tensor | None, *others: Any) -> Launch:
    *exact, _rounds_values, variant = others
    arguments: list[Any] = [*exact, variant, (q_scales, k_scales, v_scales)]
    return attention.prepare(*arguments)
