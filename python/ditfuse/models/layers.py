"""What the DiTs share. They are for inference, and overwrite their own activations wherever they can."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .. import ops

Config = TypeVar("Config")


class Linear(nn.Linear):
    def forward(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        return ops.linear(input, self.weight, self.bias, out=out)


def gelu_(x: Tensor) -> Tensor:
    return torch.ops.aten.gelu_(x, approximate="tanh")


def silu_(x: Tensor) -> Tensor:
    return nn.functional.silu(x, inplace=True)


def swiglu_(x: Tensor) -> Tensor:
    """The result takes the place of the first half."""
    gate, values = x.chunk(2, -1)
    return silu_(gate).mul_(values)


Activation = Callable[[Tensor], Tensor]


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Activation = gelu_, bias: bool = True):
        super().__init__()
        self.activation = activation
        self.up, self.down = Linear(inputs, hidden * (1 + (activation is swiglu_)), bias), Linear(hidden, outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Tokens:
    """The tokens of a sequence, made of segments such as text and image, that this process holds: here, all.

    A model goes through one wherever tokens meet, so that they can be spread over ranks from outside.
    """

    holds_all = True

    def __init__(self, *lengths: int) -> None:
        self.lengths = lengths

    def take(self, segment: Tensor, dim: int = 1) -> Tensor:
        """Our share of a whole segment."""
        return segment

    def gather(self, share: Tensor, length: int) -> Tensor:
        """The whole segment, [B, length, C], from every share of it."""
        return share

    def attention(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        """Of our tokens to the whole sequence."""
        return ops.attention(q, k, v, out=out)

    def attended_by(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention to the whole sequence, of queries that every rank has. k and v are our tokens'."""
        return ops.attention(q, k, v, out=q)

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """From our tokens with all heads to all tokens with our heads."""
        return tensors

    def to_tokens(self, x: Tensor, out: Tensor) -> Tensor:
        """The way back."""
        return x if x is out else out.copy_(x)

    def largest(self, values: Tensor) -> Tensor:
        """Element by element, over the ranks."""
        return values


# Called with the length of each segment.
Split = Callable[..., Tokens]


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
