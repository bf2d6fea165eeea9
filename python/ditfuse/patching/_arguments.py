"""Prepares a block's arguments so that its capture is quick, and serves every length and every block like it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._blocks import linears_in

_SMALL_BATCH = 4
_WIDEST_HEAD = 256


class BlockSizes(NamedTuple):
    widths: frozenset[int]
    heads: frozenset[int]

    @classmethod
    def of(cls, block: nn.Module) -> "BlockSizes":
        settings = [item for part in block.modules() for item in vars(part).items()]
        heads = (value for name, value in settings if name.endswith("heads") and type(value) is int)
        return cls(
            frozenset(filter(None, (vars(layer)["in_features"] for layer in linears_in(block)))), frozenset(heads)
        )


class Arguments:
    """Gives the tracer aliases, since it takes its hints as marks on the tensors."""

    def __init__(self, sizes: BlockSizes) -> None:
        self._sizes = sizes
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
        elif tensor.ndim == 3 and tensor.stride(1) == 1 and tensor.stride(2) > 1 and tensor.stride(0):
            # A patch embedding leaves the first block's stream transposed.
            alias = alias.contiguous()
            self._copies.append((tensor, alias))
        sizes = tensor.shape
        fixed = self._fixed_axes(name, tensor)
        torch._dynamo.mark_static(alias, fixed)
        self.form.append((tensor.dtype, tensor.device, len(sizes), *(sizes[axis] for axis in fixed)))
        return alias

    def _fixed_axes(self, name: str, tensor: Tensor) -> list[int]:
        """Tracing is several times slower with sizes that it must find out to be fixed. A wrong guess costs a trace."""
        sizes = tensor.shape
        fixed = [0] if len(sizes) > 1 and sizes[0] <= _SMALL_BATCH else []
        if not tensor.numel() or not sizes or "mask" in name or not (tensor.is_floating_point() or tensor.is_complex()):
            return fixed
        if len(sizes) > 3:
            fixed += [axis for axis in (1, 2) if sizes[axis] in self._sizes.heads]
        last = sizes[-1]
        if any(last % width == 0 or (last <= _WIDEST_HEAD and width % last == 0) for width in self._sizes.widths):
            fixed.append(len(sizes) - 1)
        return fixed

    def unmark(self) -> None:
        """A block may return an argument, which is then the next block's."""
        for alias in self._aliases.values():
            for name in [name for name in vars(alias) if name.startswith(("_dynamo", "_has_dynamo"))]:
                delattr(alias, name)

    def write_back(self) -> None:
        """For a block that writes to its inputs."""
        for tensor, copy in self._copies:
            tensor.copy_(copy)
