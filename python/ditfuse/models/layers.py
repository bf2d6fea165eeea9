"""What the DiTs share. They are for inference, and overwrite their own activations wherever they can.

A module's `compilable` names its methods that only compute: they touch no cache and no other rank.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from .. import ops

Config = TypeVar("Config")


class Linear(nn.Linear):
    multiplies_fp8 = False

    def forward(self, input: Tensor | ops.Fp8, out: Tensor | None = None, gelu: bool = False) -> Tensor:
        return ops.linear(input, self.operand(), self.bias, gelu=gelu, out=out)

    def operand(self) -> Tensor | ops.Fp8:
        """The weight as it is multiplied."""
        return self.weight

    def fp8_input(self, like: Tensor) -> ops.Fp8 | None:
        """For the kernel before this layer to write into, if the product is made in fp8."""
        return ops.Fp8.empty_like(like) if self.multiplies_fp8 else None


def gelu_(x: Tensor) -> Tensor:
    return ops.bias_gelu(x, out=x)


def silu_(x: Tensor) -> Tensor:
    return nn.functional.silu(x, inplace=True)


def swiglu_(x: Tensor) -> Tensor:
    """The result takes the place of the first half."""
    return ops.swiglu(x, out=x[..., : x.shape[2] // 2])


Activation = Callable[[Tensor], Tensor]


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Activation = gelu_, bias: bool = True):
        super().__init__()
        self.activation = activation
        self.up, self.down = Linear(inputs, hidden * (1 + (activation is swiglu_)), bias), Linear(hidden, outputs, bias)

    def forward(self, x: Tensor | ops.Fp8) -> Tensor:
        if self.down.multiplies_fp8 and self.activation in (gelu_, swiglu_):
            wide, activate = self.up(x), ops.bias_gelu if self.activation is gelu_ else ops.swiglu
            return self.down(activate(wide, out=self.down.fp8_input(wide[..., : self.down.in_features])))
        return self.down(self.up(x, gelu=True) if self.activation is gelu_ else self.activation(self.up(x)))


class Shapes(Protocol):
    """What a set of weights shows of a model's sizes, by the model's own names."""

    def has(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def depth(self, blocks: str) -> int: ...


def configured(kind: type[Config], values: Mapping[str, Any], **required: Any) -> Config:
    """A config dataclass from the keys that it knows. `required` are switches that we have one setting of."""
    for key, value in required.items():
        if values.get(key, value) != value:
            raise ValueError(f"{key} is {values[key]}, and only {value} is supported")
    known = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: values[name] for name in known if name in values})
