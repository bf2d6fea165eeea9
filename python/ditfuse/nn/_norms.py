"""LayerNorm and RMSNorm, with modulation in the same pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import InputError
from ..ops._layout import check_storages


def normalize(
    norm: Any, x: Tensor, shape: tuple[int, ...], scale: Tensor | None = None, shift: Tensor | None = None
) -> Tensor:
    """What a LayerNorm or anyone's RMSNorm computes over the last axes of x, which must be `shape`."""
    if x.shape[x.ndim - len(shape) :] != shape:
        raise InputError(f"the input has shape {list(x.shape)}; it must end in {list(shape)}")
    weight = norm.weight
    bias = getattr(norm, "bias", None)
    rows = x
    if x.ndim != 3 or len(shape) != 1:
        check_storages(input=x, weight=weight, bias=bias)
        lead = x.shape[: x.ndim - len(shape)]
        rows = x.reshape(math.prod(lead[:1]), math.prod(lead[1:]), math.prod(shape))
        weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
    # torch's RMSNorm takes None to mean the epsilon of the type that it computes in.
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if norm.eps is None else norm.eps
    y = ops.norm_modulate(rows, scale, shift, weight=weight, bias=bias, eps=eps, rms=not isinstance(norm, nn.LayerNorm))
    return y if rows is x else y.view(x.shape)


class LayerNorm(nn.LayerNorm):
    """torch.nn.LayerNorm. `scale` and `shift` are as for `ops.norm_modulate`."""

    def forward(self, input: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        return normalize(self, input, self.normalized_shape, scale, shift)


class RMSNorm(nn.RMSNorm):
    """torch.nn.RMSNorm, or diffusers' with its `dim` and `bias`. `scale` and `shift` are as for `ops.norm_modulate`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        dim: int | Sequence[int] | None = None,
        bias: bool = False,
    ) -> None:
        if (normalized_shape is None) == (dim is None):
            raise InputError("RMSNorm needs its size, as either normalized_shape or dim")
        if isinstance(device, bool):  # diffusers' fourth argument.
            device, bias = None, device
        shape: Any = dim if normalized_shape is None else normalized_shape
        super().__init__(shape, eps, elementwise_affine, device, dtype)
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros_like(self.weight)) if bias and elementwise_affine else None
        )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if (bias := getattr(self, "bias", None)) is not None:
            nn.init.zeros_(bias)

    def forward(self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        return normalize(self, x, self.normalized_shape, scale, shift)
