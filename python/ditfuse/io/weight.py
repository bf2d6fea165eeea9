"""One tensor of a module: where its values lie in the files, and what adapters change in it."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .deltas import Delta, temporary_bytes, with_gains
from .stored import Stored, read_together


@dataclass(eq=False)
class Weight:
    """One tensor of a module: the checkpoint's values, plus any deltas."""

    names: list[str]  # several, where modules share it
    shape: tuple[int, ...]
    pieces: list[Stored]  # joined along the first axis
    dtype: torch.dtype = torch.float32
    deltas: list[Delta] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, raw: Tensor) -> Tensor:
        return raw.view(self.dtype).view(self.shape)

    def scratch_bytes(self, has_deltas: bool) -> int:
        """What it takes on the device for a moment, besides its own place, to read it or to multiply by it."""
        values = math.prod(self.shape)
        return (4 * values + temporary_bytes(values)) * has_deltas

    def targets(self, values: Tensor) -> list[tuple[Stored, Tensor]]:
        """Each piece, with its part of `values`."""
        parts = values.view(-1).split([math.prod(piece.shape) for piece in self.pieces])
        return list(zip(self.pieces, parts, strict=True))

    def read_fp32(self, device: torch.device) -> Tensor:
        values = torch.empty(self.shape, dtype=torch.float32, device=device)
        read_together(self.targets(values))
        for delta in with_gains(self.deltas, [(0, values)], device):
            delta.add_to(values)
        return values

    def read_into(self, target: Tensor, device: torch.device) -> None:
        """Deltas are added on `device` wherever the target is, so that placement never changes a bit."""
        if self.deltas:
            target.copy_(self.read_fp32(device))
        else:
            read_together(self.targets(target))
