"""NVFP4: 4-bit floats in groups of 16, each group with an 8-bit scale, under one fp32 scale for the whole matrix."""

import torch
from torch import Tensor

GROUP = 16
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def matrix_scale(largest: Tensor) -> Tensor:
    return largest.float() / (6 * 256)


def quantize(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Two codes a byte, and the groups' scales as bytes. A group's largest maps to 6, or to 4 if that errs less."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    magnitudes = x.new_tensor(_MAGNITUDES, dtype=torch.float32)
    sizes = groups.abs()
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    tried = []
    for top in (6, 4):
        group_scale = (sizes.amax(-1, keepdim=True) / (top * scale)).nan_to_num().to(torch.float8_e4m3fn)
        step = group_scale.float() * scale
        ratios = torch.where(step > 0, sizes / step, 0)
        down, up = (torch.bucketize(ratios, midpoints, out_int32=True, right=right) for right in (False, True))
        codes = torch.where(down % 2 == 0, down, up)  # They differ only in a tie, which goes to the even one.
        error = (magnitudes[codes] * step - sizes).square().sum(-1, keepdim=True)
        tried.append((error, codes.to(torch.uint8), group_scale.view(torch.uint8)))
    six, four = tried
    codes, scales = (torch.where(four[0] < six[0], four[part], six[part]) for part in (1, 2))
    codes = (codes + 8 * (groups < 0).to(torch.uint8)).flatten(-2)
    return codes[..., 0::2] + 16 * codes[..., 1::2], scales[..., 0]


def byte_values(device: torch.device) -> Tensor:
    """[256, 2]: the two numbers that each byte holds."""
    signed = [sign * magnitude for sign in (1.0, -1.0) for magnitude in _MAGNITUDES]
    return torch.tensor([(low, high) for high in signed for low in signed], device=device)


def dequantize(codes: Tensor, scales: Tensor, scale: Tensor, table: Tensor) -> Tensor:
    steps = scales.view(torch.float8_e4m3fn).float() * scale
    return (table[codes.int()].view(*steps.shape, GROUP) * steps[..., None]).flatten(-2)
