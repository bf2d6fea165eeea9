"""Sinusoidal tables for timesteps and positions."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# cos and sin, each [tokens, channels / 2]
Rotation = tuple[Tensor, Tensor]


def timestep_features(timesteps: Tensor, width: int) -> Tensor:
    """[..., width]: cosines, then sines."""
    half = width // 2
    frequencies = (-math.log(10000) * torch.arange(half, dtype=torch.float32, device=timesteps.device) / half).exp()
    angles = timesteps.float()[..., None] * frequencies
    return torch.cat((angles.cos(), angles.sin()), -1)


def axis_rotation(positions: Iterable[float], width: int, device: torch.device, base: float = 10000) -> Rotation:
    # In float64, since far positions lose their angle in fp32; on the CPU, since some devices have no float64.
    frequencies = float(base) ** -(torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width)
    angles = torch.tensor(list(positions), dtype=torch.float64, device="cpu")[:, None] * frequencies
    return angles.cos().float().to(device), angles.sin().float().to(device)


def grid_rotation(
    axes: Sequence[Sequence[float]], widths: Sequence[int], device: torch.device, base: float = 10000
) -> Rotation:
    """For every combination of the axes' positions, in row-major order. Each axis turns its own channels."""
    grid, cosines, sines = [len(positions) for positions in axes], [], []
    for axis, (positions, width) in enumerate(zip(axes, widths, strict=True)):
        shape = *(size if other == axis else 1 for other, size in enumerate(grid)), width // 2
        cos, sin = axis_rotation(positions, width, device, base)
        cosines.append(cos.view(shape).expand(*grid, -1))
        sines.append(sin.view(shape).expand(*grid, -1))
    return torch.cat(cosines, -1).flatten(0, -2), torch.cat(sines, -1).flatten(0, -2)


def joined(rotations: Iterable[Rotation], dim: int = 0) -> Rotation:
    cosines, sines = zip(*rotations, strict=True)
    return torch.cat(cosines, dim), torch.cat(sines, dim)
