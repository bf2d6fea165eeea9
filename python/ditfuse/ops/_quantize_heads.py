"""Queries or keys to rotated int8, with a scale for each head of each token."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ._dispatch import Op, Results
from ._int8 import Int8, group_for
from ._native import cpu_backend
from ._self_check import RandomInputs
from ._triton import triton_backends


class HeadsCall(NamedTuple):
    x: Tensor  # [B, S, H, D]
    minus: Tensor | None  # fp32 [B, H, D], which is subtracted first
    along: Tensor | None  # the same, for `dots`
    out: Tensor | None
    out_scales: Tensor | None  # fp32 [B, H, S]
    dots: Tensor | None  # the same: the exact x's products with `along`
    group: int


def quantize_heads(x: Tensor, minus: Tensor | None = None, along: Tensor | None = None) -> list[Tensor]:
    """Values, scales and any dots. The caller has checked the arguments."""
    return QUANTIZE_HEADS(HeadsCall(x, minus, along, None, None, None, group_for(x.shape[3])), None)


class HeadsOp(Op):
    name = "quantize_heads"
    schema = (
        "Tensor x, Tensor? minus, Tensor? along, Tensor(a!) out, Tensor(b!) out_scales, Tensor(c!)? dots, int group"
    )
    call_type = HeadsCall
    outputs: ClassVar = {"out": (), "out_scales": (), "dots": ()}
    backend_names = ("triton", "cpu", "torch")

    def checked(self, call: HeadsCall) -> tuple[HeadsCall, Results]:
        batch, tokens, heads, _ = call.x.shape
        each = (batch, heads, tokens), torch.float32
        return call, ((call.x.shape, torch.int8), each, None if call.along is None else each)

    def reference(self, call: HeadsCall) -> tuple[Tensor, Tensor, Tensor | None]:
        x = call.x.float()
        result = Int8.of(x if call.minus is None else x - call.minus[:, None], call.group)
        dots = None if call.along is None else (x * call.along[:, None]).sum(3).mT
        return result.values, result.scales[..., 0].mT, dots

    def variant(self, call: HeadsCall) -> tuple:
        return (call.x.shape[3],)

    def sample(self, call: HeadsCall, draw: RandomInputs) -> HeadsCall:
        x = draw(call.x, 2, 37, 3)
        out = draw(call.out, 2, 37, 3)
        minus, along = (draw(t, 2, 3) for t in (call.minus, call.along))
        return HeadsCall(x, minus, along, out, draw(call.out_scales, 2, 3, 37), draw(call.dots, 2, 3, 37), call.group)


QUANTIZE_HEADS = HeadsOp(cpu=cpu_backend("quantize_heads"), **triton_backends("quantize_heads"))
