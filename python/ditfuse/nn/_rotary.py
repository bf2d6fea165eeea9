"""What happens to queries and keys before attention: RMSNorm and rotary embedding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import InputError
from ..ops._layout import check_storages
from ._norms import RMSNorm


class RotaryEmbedding(nn.Module):
    """Makes cos and sin for `QKNormRoPE`, `Attention` and the ops. It holds no tensor, so no cast can coarsen it.

    `axes_dim` counts the channels that turn: one number for a sequence, or one for each axis of an image or a video.
    """

    def __init__(self, axes_dim: int | Sequence[int], theta: float = 10000.0) -> None:
        super().__init__()
        self.has_axes = not isinstance(axes_dim, int)
        self.axes_dim = (axes_dim,) if isinstance(axes_dim, int) else tuple(axes_dim)
        self.theta = theta
        if not self.axes_dim or any(width < 0 or width % 2 for width in self.axes_dim):
            raise InputError(f"axes_dim is {axes_dim}; channels turn in pairs, so each count must be even")
        if not isinstance(theta, (int, float)) or not theta > 0:
            raise InputError(f"theta is {theta}; it must be a positive number")

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """fp32 [..., sum(axes_dim) / 2], for positions [...], or [..., axes] if `axes_dim` is a sequence."""
        check_storages(positions=positions)
        if self.has_axes and positions.shape[-1:] != (len(self.axes_dim),):
            raise InputError(f"positions has shape {list(positions.shape)}; it must end in {len(self.axes_dim)} axes")
        # Far positions lose their angle in fp32. Apple's GPUs have no float64.
        device = torch.device("cpu") if positions.is_mps else positions.device
        exact = (positions if self.has_axes else positions[..., None]).to(device).double()
        parts = [
            exact[..., axis, None]
            * self.theta ** -(torch.arange(0, width, 2, dtype=exact.dtype, device=device) / width)
            for axis, width in enumerate(self.axes_dim)
        ]
        angles = torch.cat(parts, -1)
        return angles.cos().float().to(positions.device), angles.sin().float().to(positions.device)

    def grid(self, *sizes: int, device: torch.device | str | None = None) -> tuple[Tensor, Tensor]:
        """The tables for every point of a grid, in row-major order."""
        if len(sizes) != len(self.axes_dim):
            raise InputError(f"the grid has {len(sizes)} axes, but axes_dim has {len(self.axes_dim)}")
        points = torch.stack(torch.meshgrid(*(torch.arange(size, device=device) for size in sizes), indexing="ij"), -1)
        return self(points.flatten(0, -2) if self.has_axes else points.flatten())

    def extra_repr(self) -> str:
        return f"{self.axes_dim}, theta={self.theta}"


class QKNorm(nn.Module):
    """RMSNorm of q and k, [B, S, H, D], in one pass. `dim` is D to norm each head, or H * D to norm across heads."""

    def __init__(
        self, dim: int, eps: float = 1e-6, *, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.eps = eps
        self.norm_q, self.norm_k = (RMSNorm(dim, eps, device=device, dtype=dtype) for _ in range(2))

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return ops.qk_norm(q, k, self.norm_q.weight, self.norm_k.weight, eps=self.eps)


class QKNormRoPE(QKNorm):
    """`QKNorm`, then rotation, in one pass: of neighbouring pairs, or of two halves unless `interleaved`."""

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        interleaved: bool = True,
        *,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, eps, device=device, dtype=dtype)
        self.interleaved = interleaved

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor | None = None, sin: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        weights = self.norm_q.weight, self.norm_k.weight
        return ops.qk_norm_rope(q, k, *weights, cos, sin, eps=self.eps, interleaved=self.interleaved)
