"""Checks one layer's tensors against the weight that they adapt, and reads them."""

import math
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ...errors import InputError
from ..deltas import Hadamard, Kronecker, Matrix, Product
from ..stored import Stored
from .names import Layer
from .places import Place

# What makes a layer one of each method's.
METHODS = {
    "lora": ("up",),
    "lokr": ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b"),
    "loha": ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"),
}
_FIRST_AXIS_IS_RANK = ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")


class MisfitError(InputError):
    """A tensor's shape is not the model's."""


def rank_of(layer: Layer, stored: Mapping[str, Stored]) -> int | None:
    shapes = (stored[layer.keys[role]].shape for role in _FIRST_AXIS_IS_RANK if role in layer.keys)
    return next(((shape or (1,))[0] for shape in shapes), None)


class LayerTensors:
    def __init__(self, layer: Layer, place: Place, stored: Mapping[str, Stored], values: dict[str, Tensor]) -> None:
        """`values` are those of the file that have been read, which two experts then share."""
        self.used: set[str] = set()
        self._layer = layer
        self._shape = place.weight.shape
        self._rows = place.rows
        self._columns = math.prod(self._shape[1:])
        self._stored = stored
        self._values = values
        self._file: Path = next(iter(stored.values())).file

    def matrix(self, kind: str) -> Matrix:
        """Of a method, or of a role that is a plain delta."""
        size = self._rows, self._columns
        if kind == "lora":
            return self._product("up", "down", *size)
        if kind == "loha":
            return Hadamard(*(self._product(f"{w}_a", f"{w}_b", *size) for w in ("hada_w1", "hada_w2")))
        if kind == "lokr":
            return self._kronecker()
        if kind == "up_bias":
            self._shape_of("down")  # Its strength depends on the rank.
        # Namings differ on axes of size 1.
        if math.prod(self._shape_of(kind)) == math.prod(size) and len(self._shape) != 2:
            return Product(self._read(kind).view(size))
        return Product(self._matrix(kind, *size))

    def magnitudes(self, role: str) -> Tensor:
        """PEFT's are always for the outputs. A `dora_scale` says by its shape which axis it is for."""
        shape = self._shape_of(role)
        count = math.prod(shape)
        if count == self._rows and (role == "magnitude" or shape[:1] == (count,)):
            return self._read(role).view(-1, 1, 1)
        if role == "dora_scale" and (count,) == self._shape[1:2] and shape[:2] in ((count,), (1, count)):
            return self._read(role).view(1, -1, 1)
        raise self._misfit(role, self._rows, 1)

    def number(self, role: str) -> float:
        if math.prod(self._shape_of(role)) != 1:
            raise InputError(f"{self._layer.keys[role]} in {self._file} must be one number")
        return float(self._read(role))

    def _kronecker(self) -> Kronecker:
        if "lokr_w1" in self._layer.keys:
            rows, columns = _as_matrix(self._shape_of("lokr_w1"))
        else:
            rows = _as_matrix(self._shape_of("lokr_w1_a"))[0]
            columns = _as_matrix(self._shape_of("lokr_w1_b"))[1]
        if not rows or not columns or self._rows % rows or self._columns % columns:
            raise MisfitError(
                f"the first factor of {self._layer.name} in {self._file} is [{rows}, {columns}], which does not divide "
                f"this model's [{self._rows}, {self._columns}]; it was made for another model or size"
            )
        left = self._factor("lokr_w1", rows, columns)
        return Kronecker(left, self._factor("lokr_w2", self._rows // rows, self._columns // columns))

    def _factor(self, role: str, rows: int, columns: int) -> Product:
        if role in self._layer.keys:
            return Product(self._matrix(role, rows, columns))
        return self._product(f"{role}_a", f"{role}_b", rows, columns)

    def _product(self, up: str, down: str, rows: int, columns: int) -> Product:
        rank = _as_matrix(self._shape_of(down))[0]
        right = self._matrix(down, rank, columns)
        return Product(self._matrix(up, rows, rank), right)

    def _matrix(self, role: str, rows: int, columns: int) -> Tensor:
        if _as_matrix(self._shape_of(role)) != (rows, columns) or not rows:
            raise self._misfit(role, rows, columns)
        return self._read(role).view(rows, columns)

    def _misfit(self, role: str, rows: int, columns: int) -> MisfitError:
        return MisfitError(
            f"{self._layer.keys[role]} in {self._file} is {list(self._shape_of(role))}, and this model needs "
            f"[{rows}, {columns}]; it was made for another model or size"
        )

    def _shape_of(self, role: str) -> tuple[int, ...]:
        if role not in self._layer.keys:
            present = ", ".join(self._layer.keys.values())
            raise InputError(f"{self._file} has {present}, but not the other half of that layer ({role})")
        return self._stored[self._layer.keys[role]].shape

    def _read(self, role: str) -> Tensor:
        key = self._layer.keys[role]
        if key not in self._values:
            values = self._stored[key].read()
            if not values.float().isfinite().all():
                raise InputError(f"{self._layer.name} in {self._file} has values that are not finite")
            self._values[key] = values
        self.used.add(key)
        return self._values[key]


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape or (1,))[0], math.prod(shape[1:])
