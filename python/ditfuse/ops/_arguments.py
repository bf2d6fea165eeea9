"""Argument checks that the ops share. They read shapes and dtypes only, so torch.compile traces through them."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
# The order is that of Norm in csrc/common/arguments.h.
NORMS = (None, "rms", "layer")

OutPair = tuple[Tensor | None, Tensor | None] | None


def check_tensor(
    name: str, tensor: Tensor, device: torch.device | None = None, dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
) -> None:
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if device is not None and tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the op's input is on {device}")


def check_given(name: str, tensor: Tensor | None) -> None:
    """For a tensor that this op needs and its siblings on the same kernel do not."""
    if tensor is None:
        raise InputError(f"{name} must be a tensor, not None")


def shape_error(name: str, tensor: Tensor, expected: str) -> InputError:
    return InputError(f"{name} has shape {list(tensor.shape)}; it must be {expected}")


def check_input(name: str, tensor: Tensor, axes: str) -> None:
    """The tensor whose device and sizes the others must follow; `axes` has a letter for each of its axes."""
    check_tensor(name, tensor)
    if tensor.ndim != len(axes):
        raise shape_error(name, tensor, f"[{', '.join(axes)}]")


def check_rows(name: str, tensor: Tensor) -> None:
    """As `check_input`, for an op that takes any rank."""
    check_tensor(name, tensor)
    if not tensor.ndim:
        raise shape_error(name, tensor, "[..., C]")


def code_of(name: str, choice: str | None, choices: tuple[str | None, ...]) -> int:
    if choice not in choices:
        raise InputError(f"{name} is {choice!r}; it must be {' or '.join(map(repr, choices))}")
    return choices.index(choice)


def check_keys(name: str, k: Tensor, q: Tensor) -> None:
    check_tensor(name, k, q.device, (q.dtype,))
    if k.ndim != 4 or k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        raise shape_error(name, k, f"[{q.shape[0]}, length, heads, {q.shape[3]}], to match q")


def check_eps(eps: float, name: str = "eps") -> None:
    if not eps >= 0:
        raise InputError(f"{name} is {eps}; it must be 0 or more")


def split_out(out: Any) -> tuple[Any, Any]:
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise InputError("this op has two results, so out must be a pair (a, b), either of which may be None")
    return out[0], out[1]


def upcast(tensor: Tensor) -> Tensor:
    """In the precision that the references compute in."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in values)
