"""Sinusoidal tables for timesteps and positions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def timestep_features(timesteps: Tensor, width: int) -> Tensor:
    """[..., width]: cosines, then sines."""
    half = width // 2
    frequencies = (-math.log(10000) * torch.arange(half, dtype=torch.float32, device=timesteps.device) / half).exp()
    angles = timesteps.float()[..., None] * frequencies
    return torch.cat((angles.cos(), angles.sin()), -1)


def grid_rotation(grid: Sequence[int], widths: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """cos and sin, [tokens, sum(widths) / 2], for tokens in row-major order. Each axis turns its own channels."""
    cosines, sines = [], []
    for axis, (size, width) in enumerate(zip(grid, widths, strict=True)):
        # In float64, since far positions lose their angle in fp32; on the CPU, since some devices have no float64.
        frequencies = 10000.0 ** -(torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width)
        angles = torch.arange(size, dtype=torch.float64, device="cpu")[:, None] * frequencies
        angles = angles.view(*(size if other == axis else 1 for other in range(len(grid))), width // 2)
        cosines.append(angles.cos().float().to(device).expand(*grid, -1))
        sines.append(angles.sin().float().to(device).expand(*grid, -1))
    return torch.cat(cosines, -1).flatten(0, -2), torch.cat(sines, -1).flatten(0, -2)
