"""Feed-forward layers whose activation overwrites its input, the widest tensor in a block."""

from typing import Any

import torch
from torch import Tensor, nn

from ._hooks import may_overwrite
from ._quantized_linear import QuantizedLinear
from ._recipe import BATCH, TOKENS, Draw, Recipe

_FUSES = "activation in place"


def swiglu_(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate, inplace=True).mul_(up)


def _diffusers(ff: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    first, *others = ff.net
    if args or kwargs or not may_overwrite(first.proj):
        return None
    x = torch.ops.aten.gelu_(first.proj(hidden_states), approximate=first.approximate)
    for layer in others:
        x = layer(x)
    return x


def _sequential(ff: Any, input: Tensor) -> Tensor | None:
    up, gelu, down = ff
    return down(torch.ops.aten.gelu_(up(input), approximate=gelu.approximate)) if may_overwrite(up) else None


def _flux2(ff: Any, x: Tensor) -> Tensor | None:
    # The second layer gets half of each row, which a quantised one may not take.
    if not may_overwrite(ff.linear_in) or not takes_strided_rows(ff.linear_out):
        return None
    return ff.linear_out(swiglu_(*ff.linear_in(x).chunk(2, -1)))


def _z_image(ff: Any, x: Tensor) -> Tensor | None:
    return ff.w2(swiglu_(ff.w1(x), ff.w3(x))) if may_overwrite(ff.w1) else None


def takes_strided_rows(layer: Any) -> bool:
    return may_overwrite(layer) and (type(layer) is QuantizedLinear or type(layer.weight) is nn.Parameter)


def _samples(ff: Any, draw: Draw) -> list[dict[str, Any]]:
    first = next(layer for layer in ff.modules() if hasattr(layer, "in_features"))
    return [{"": (draw(BATCH, TOKENS, first.in_features),)}]


def _unless_three_layers(ff: Any) -> str | None:
    plain = isinstance(ff, nn.Sequential) and len(ff) == 3 and isinstance(ff[1], nn.GELU)
    return None if plain else "it is not two linear layers round a GELU"


DIFFUSERS = (Recipe(_FUSES, _diffusers, _samples, inlines=("net.0",)),)
SEQUENTIAL = (Recipe(_FUSES, _sequential, _samples, inlines=("1",), unless=_unless_three_layers),)
FLUX2 = (Recipe(_FUSES, _flux2, _samples, inlines=("act_fn", "act_fn.gate_fn")),)
Z_IMAGE = (Recipe(_FUSES, _z_image, _samples),)
