"""How to fuse one kind of module, and how to check that against the original."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

# Small enough to cost nothing at any width, and all different, so that mixing two up shows.
BATCH = 2
TOKENS = 6
TEXT_TOKENS = 3


class Draw:
    """Random tensors for a trial, from a generator of its own."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._generator = torch.Generator("cpu").manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        return (values + 0.3).to(self.device, self.dtype)

    def integers(self, below: int, count: int) -> Tensor:
        return torch.randint(below, (count,), generator=self._generator, device="cpu").to(self.device)

    def turns(self, *shape: int) -> Tensor:
        """Complex numbers of size one."""
        angles = 3 * self(*shape).float()
        return torch.polar(torch.ones_like(angles), angles)


class Mixer(nn.Module):
    """Stands for a linear layer in a trial, however that is wrapped or quantised. It needs no matrix."""

    def __init__(self, inputs: int, outputs: int, draw: Draw) -> None:
        super().__init__()
        self.in_features = inputs
        self.out_features = outputs
        self.columns = draw.integers(inputs, outputs)
        self.weight = nn.Parameter(draw(outputs))
        self.bias = nn.Parameter(draw(outputs))

    def forward(self, x: Tensor) -> Tensor:
        # Casts as autocast would, since the original Wan hands its layers fp32.
        return x.to(self.weight.dtype).index_select(-1, self.columns) * self.weight + self.bias


@dataclass(frozen=True, eq=False)
class Recipe:
    # What gets fused, in the report's words.
    fuses: str
    # Takes the module and then the original's arguments. None, before any other work, leaves a call to the original.
    forward: Callable[..., Any]
    # Keyword arguments for calls that between them reach every branch of `forward`.
    samples: Callable[[Any, Draw], list[dict[str, Any]]]
    # Submodules whose work `forward` does itself. It steps aside while one has a hook, or has been replaced.
    inlines: tuple[str, ...] = ()
    # The same, except that `forward` calls one of these if it has a hook. Offloading hooks whatever has weights.
    reads: tuple[str, ...] = ()
    # Submodules that `forward` calls, with the recipes to try for each. Each has a trial of its own.
    parts: Mapping[str, tuple["Recipe", ...]] = field(default_factory=dict)
    # Why this instance cannot be fused, or None.
    unless: Callable[[Any], str | None] = lambda module: None
    # Whether the original's `forward` is known to override another's.
    overrides: bool = False
    # Whether the input may have other axes than [B, S, C].
    any_axes: bool = False
    # Whether it is a block or a part of one, which is traced for the calls that the recipe cannot take.
    can_be_traced: bool = True
    # Makes the trial's twin, where the usual one would be too large.
    twin: Callable[[Any, Draw], nn.Module] | None = None


def forward_owners(module: nn.Module) -> list[type]:
    """The module's classes that define `forward`, the one in force first."""
    return [cls for cls in type(module).__mro__ if "forward" in vars(cls) and cls is not nn.Module]


def submodule(module: Any, path: str) -> Any:
    """None if there is none."""
    for name in path.split("."):
        module = None if module is None else module._modules.get(name)
    return module
