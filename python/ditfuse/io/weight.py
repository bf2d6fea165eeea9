"""One tensor of a module: where its values lie in the files, and what adapters change in it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..errors import InputError
from .cut import Cut, overlap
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
    part_of: tuple["Weight", Cut] | None = None  # where this is only a part of the checkpoint's tensor

    def part(self, cut: Cut) -> "Weight":
        """Those rows or columns, held in the same way as the whole."""
        shape = *self.shape[: cut.axis], cut.size, *self.shape[cut.axis + 1 :]
        return type(self)(self.names, shape, self._pieces_of(cut), self.dtype, part_of=(self, cut))

    def _pieces_of(self, cut: Cut) -> list[Stored]:
        found = []
        for run in cut.runs if cut.axis == 0 else [range(self.shape[0])]:
            for first, piece in self._placed_pieces():
                if rows := overlap(run, range(first, first + piece.shape[0])):
                    if math.prod(self.shape[1:]) % piece.block:
                        raise InputError(
                            f"{self.names[0]} in {piece.file} cannot be split by --tp-size, "
                            f"since its {piece.kind} blocks run on across rows"
                        )
                    found.append(piece.rows(rows.start - first, len(rows)))
        return found if cut.axis == 0 else [piece.columns(cut) for piece in found]

    def _placed_pieces(self) -> Iterator[tuple[int, Stored]]:
        """Each with its first row, and without the axes of size 1 that a file may add."""
        first = 0
        for piece in self.pieces:
            rows = math.prod(piece.shape) // math.prod(self.shape[1:])
            yield first, replace(piece, shape=(rows, *self.shape[1:]))
            first += rows

    def _checkpoint_rows(self, device: torch.device) -> Iterator[tuple[int, Tensor]]:
        for first, piece in self._placed_pieces():
            for rows in piece.slices():
                yield first + rows.first_row - piece.first_row, rows.read().to(device, torch.float32)

    def own_deltas(self, deltas: list[Delta], device: torch.device) -> list[Delta]:
        """From those of the checkpoint's whole tensor. Only a DoRA makes a part read the whole, and only here."""
        if self.part_of is None:
            return deltas
        whole, cut = self.part_of
        return [delta.for_cut(cut) for delta in with_gains(deltas, whole._checkpoint_rows(device), device)]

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
