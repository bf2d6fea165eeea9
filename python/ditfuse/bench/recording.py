"""The calls that a model really makes, found by running its blocks on the meta device."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .. import ops
from ..models import joint, mova, wan, z_image
from ..models.layers import Linear, gelu_, swiglu_
from ..models.shortcuts import Time
from ..models.tokens import Tokens, dense_attention
from ..ops._activation import ACTIVATION
from ..ops._attention import ATTENTION
from ..ops._backends import Call
from ..ops._norm import NORM
from ..ops._op import Op
from ..ops._rope import ROPE
from .shapes import Model

OPS: dict[str, Op] = {op.name: op for op in (NORM, ROPE, ACTIVATION, ATTENTION)}
# Typical lengths: a prompt for Wan's cross-attention, a joint model's text, MOVA's sound, LongLive's window in blocks.
_PROMPT, _TEXT, _SOUND, _WINDOW = 128, 512, 403, 4


class LinearCall(NamedTuple):
    x: Tensor  # fp8 where the kernel before it wrote that
    weight: Tensor
    bias: Tensor | None
    gelu: bool


def recorded_calls(work: Callable[[], object]) -> list[tuple[Op, Call]]:
    """Each as a backend would get it."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function.namespace != "ditfuse":
                return function(*args, **kwargs or {})
            op = OPS[function._opname]
            calls.append((op, op.call_type(*args[:-1])))

    with torch.no_grad(), Recorder():
        work()
    return calls


def _rotation(tokens: int, model: Model) -> tuple[Tensor, Tensor]:
    return torch.empty(tokens, model.head_size // 2), torch.empty(tokens, model.head_size // 2)


# A block, the pattern of its weights that stay in fp32, and what runs it.
Block = tuple[nn.Module, str, Callable[[], object]]


def _wan(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Block]:
    block = wan.WanBlock(wan.WanConfig(model.heads, model.head_size, model.hidden), 0)
    context = torch.empty(1, _PROMPT, 2, model.heads, model.head_size, dtype=dtype).unbind(2)
    text = wan.WanText(context[0], torch.empty(1, _PROMPT), keys_values={0: [(context[0], context[1])]})
    index = torch.empty(tokens, dtype=torch.int32) if model.family == "wan-5b" else None
    layout = wan.WanLayout(Tokens(tokens), _rotation(tokens, model), index)
    if model.family == "longlive":
        cache = torch.empty(1, _WINDOW * tokens, model.heads, model.head_size, dtype=dtype)
        layout.tokens.attend = lambda q, k, v, spare: dense_attention(q, cache, cache, spare)
    x, time = torch.empty(1, tokens, model.width, dtype=dtype), torch.empty(1, 1 + (index is not None), 6, model.width)
    yield block, wan.WanDiT.fp32_names, lambda: block(x, time, text, layout)


def _mova(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Block]:
    yield from _wan(model, tokens, dtype)
    config = mova.BridgeConfig()
    bridge, clocks = mova.BridgeLayer(config), (_rotation(tokens, model), _rotation(_SOUND, model))
    layout = mova.MovaLayout(
        wan.WanLayout(Tokens(tokens), clocks[0]), wan.WanLayout(Tokens(_SOUND), clocks[1]), *clocks
    )
    video, audio = (
        torch.empty(1, tokens, model.width, dtype=dtype),
        torch.empty(1, _SOUND, config.audio_hidden_dim, dtype=dtype),
    )
    yield bridge, mova.Bridge.fp32_names, lambda: bridge(video, audio, layout)


def _z_image(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Block]:
    block = z_image.ZImageBlock(z_image.ZImageConfig(model.width, model.heads))
    x, time = torch.empty(1, tokens, model.width, dtype=dtype), Time(torch.empty(1, z_image.TIME_WIDTH, dtype=dtype))
    positions = z_image.Positions(Tokens(tokens), _rotation(tokens, model))
    yield block, z_image.ZImageDiT.fp32_names, lambda: block(x, time, positions)


def _joint(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Block]:
    first = model.family != "flux.2"
    style = joint.Style(
        model.heads, model.head_size, model.hidden / model.width, gelu_ if first else swiglu_, bias=first
    )
    words = min(_TEXT, tokens // 2)
    layout = joint.JointLayout(Tokens(tokens), _rotation(tokens, model), (slice(0, words), slice(words, None)))
    x, time = torch.empty(1, tokens, model.width, dtype=dtype), Time(torch.empty(1, model.width, dtype=dtype))
    double, single = joint.DoubleBlock(style), joint.SingleBlock(style)
    yield double, joint.JointDiT.fp32_names, lambda: double(x, (time, time), layout)
    if model.family != "qwen-image":
        yield single, joint.JointDiT.fp32_names, lambda: single(x, time, layout)


_BLOCKS = {"wan": _wan, "wan-5b": _wan, "longlive": _wan, "mova": _mova, "z-image": _z_image}


def model_calls(
    model: Model, tokens: int, dtype: torch.dtype, fp8: bool = False
) -> tuple[list[tuple[Op, Call]], list[LinearCall]]:
    """The ops and the products of one block of each kind that the model has."""
    with torch.device("meta"):
        blocks = list(_BLOCKS.get(model.family, _joint)(model, tokens, dtype))
    calls, products = [], []

    def note_product(layer: Any, arguments: tuple, options: dict[str, Any]) -> None:
        x = arguments[0]
        if fp8 and not isinstance(x, ops.Fp8):
            ops.quantize_fp8(x)
        products.append(
            LinearCall(x.values if isinstance(x, ops.Fp8) else x, layer.weight, layer.bias, options.get("gelu", False))
        )

    for block, fp32_names, run in blocks:
        for name, parameter in block.named_parameters():
            parameter.data = parameter.data if re.search(fp32_names, name) else parameter.data.to(dtype)
        for name, layer in block.named_modules():
            if isinstance(layer, Linear) and "modulation" not in name:
                layer.multiplies_fp8 = fp8
                layer.register_forward_pre_hook(note_product, with_kwargs=True)
        calls += recorded_calls(run)
    return calls, products
