"""The Wan block's residual stream, in terms of the other codebase's norm layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ._hooks import is_hooked

FUSES = "norm + modulate, gated residuals"
Step = Callable[[Tensor], Tensor]


def norm_options(norm: Any) -> dict[str, Any]:
    rms = not isinstance(norm, nn.LayerNorm)
    return {"weight": norm.weight, "bias": getattr(norm, "bias", None), "eps": norm.eps, "rms": rms}


class Stream:
    """Never writes to the block's input, nor to what passes through a submodule, where a hook may keep it."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self._ours = False

    def modulate(self, norm: Any, scale: Tensor | None, shift: Tensor | None = None) -> Tensor:
        return ops.norm_modulate(self.x, scale, shift, **norm_options(norm))

    def add(self, y: Tensor, gate: Tensor | None = None) -> Tensor:
        """The stream plus gate * y, which it becomes."""
        out = self._destination(y, gate)
        self.x = ops.gated_residual(self.x, y, gate, out=out)
        self._ours = False
        return self.x

    def add_modulate(
        self, y: Tensor, gate: Tensor | None, norm: Any, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        """`add`, then `modulate`, in one pass."""
        if scale is None and shift is None and (isinstance(norm, nn.Identity) or is_hooked(norm)):
            return norm(self.add(y, gate))
        options = {**norm_options(norm), "out": (None, self._destination(y, gate))}
        normed, self.x = ops.residual_norm_modulate(self.x, y, gate, scale, shift, **options)
        self._ours = True
        return normed

    def _destination(self, y: Tensor, gate: Tensor | None) -> Tensor | None:
        dtype = torch.promote_types(self.x.dtype, y.dtype)
        dtype = dtype if gate is None else torch.promote_types(dtype, gate.dtype)
        if dtype != self.x.dtype:
            self.x = self.x.to(dtype)
            self._ours = True
        return self.x if self._ours and not torch.compiler.is_compiling() else None


def block_body(
    stream: Stream, table: Tensor, time: Tensor, norms: tuple[Any, Any, Any], own: Step, cross: Step, ffn: Step
) -> Tensor:
    """`time` is [B, 6, C], or [B, S, 6, C] for a timestep a token."""

    def row(i: int) -> Tensor:  # One at a time, since each may be as large as the stream.
        return table[:, i] + time[..., i, :]

    x = stream.modulate(norms[0], row(1), row(0))
    x = own(x)
    x = stream.add_modulate(x, row(2), norms[1])
    x = cross(x)
    x = stream.add_modulate(x, None, norms[2], row(4), row(3))
    x = ffn(x)
    return stream.add(x, row(5))


def fits_time(time: Any, x: Tensor, axes: tuple[int, ...] = (3, 4)) -> bool:
    if not isinstance(time, Tensor) or time.ndim not in axes or time.shape[-2:] != (6, x.shape[2]):
        return False
    return time.shape[0] in (1, x.shape[0]) and (time.ndim == 3 or time.shape[1] in (1, x.shape[1]))
