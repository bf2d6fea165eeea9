"""Prepares a block's arguments so that its capture is quick, and serves every length and every block like it."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

_SMALL_BATCH = 4


class Arguments:
    """Gives the tracer aliases, since it takes its hints as marks on the tensors."""

    def __init__(self, widths: Collection[int]) -> None:
        self._widths = widths
        self._aliases: dict[int, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        # Equal for calls that one capture can serve.
        self.form: list[Any] = []

    def prepared(self, name: str, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(self.prepared(name, item) for item in value)
        if type(value) is not Tensor or vars(value) or value.layout != torch.strided:
            self.form.append(type(value))
            return value
        if id(value) not in self._aliases:
            self._aliases[id(value)] = self._alias(name, value)
        return self._aliases[id(value)]

    def _alias(self, name: str, tensor: Tensor) -> Tensor:
        alias = tensor.detach()
        if tensor.is_contiguous():
            alias = alias.view(tensor.shape)  # An axis of size 1 may have any stride, and the tracer tells them apart.
        elif tensor.ndim == 3 and tensor.stride(1) == 1 and tensor.stride(2) > 1:
            # A patch embedding leaves the first block's stream transposed.
            alias = alias.contiguous()
            self._copies.append((tensor, alias))
        # Tracing takes three times as long with sizes that it must find out to be fixed.
        sizes = tensor.shape
        fixed = [0] if len(sizes) > 1 and sizes[0] <= _SMALL_BATCH else []
        if sizes and tensor.is_floating_point() and "mask" not in name:
            fixed += [len(sizes) - 1] * any(sizes[-1] % width == 0 for width in self._widths)
        torch._dynamo.mark_static(alias, fixed)
        self.form.append((tensor.dtype, tensor.device, len(sizes), *(sizes[axis] for axis in fixed)))
        return alias

    def write_back(self) -> None:
        """For a block that writes to its inputs."""
        for tensor, copy in self._copies:
            tensor.copy_(copy)
