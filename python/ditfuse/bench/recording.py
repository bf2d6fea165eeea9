"""The calls that a model really makes, found by running its blocks on the meta device."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .. import ops
from ..models import mmdit, mova, wan, z_image
from ..models.context import Context, TokenSequence, dense_attention
from ..models.layers import Linear, Rope, gelu_, swiglu_
from ..ops._activation import ACTIVATION
from ..ops._attention import ATTENTION
from ..ops._backends import Call
from ..ops._dequantize import DEQUANTIZE
from ..ops._dispatch import Op
from ..ops._int8 import group_for
from ..ops._int8_attention import INT8_ATTENTION
from ..ops._int8_product import INT8_PRODUCT
from ..ops._norm import NORM
from ..ops._quantize_heads import QUANTIZE_HEADS
from ..ops._rope import ROPE
from .shapes import Model

OPS: dict[str, Op] = {
    op.name: op for op in (NORM, ROPE, ACTIVATION, ATTENTION, INT8_PRODUCT, QUANTIZE_HEADS, INT8_ATTENTION, DEQUANTIZE)
}
# Typical lengths: a prompt for Wan's cross-attention, a joint model's text, MOVA's sound, LongLive's window in blocks.
_PROMPT = 128
_TEXT = 512
_SOUND = 403
_WINDOW = 4


class LinearCall(NamedTuple):
    x: Tensor  # 8-bit where the kernel before it wrote that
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


def _rope(tokens: int, model: Model) -> Rope:
    return torch.empty(tokens, model.head_size // 2), torch.empty(tokens, model.head_size // 2)


# A block, the pattern of its weights that stay in fp32, and what runs it.
Block = tuple[nn.Module, str, Callable[[], object]]


def _wan(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Block]:
    block = wan.WanBlock(wan.WanConfig(model.heads, model.head_size, model.hidden), 0)
    text = torch.empty(1, _PROMPT, 2, model.heads, model.head_size, dtype=dtype)
    ctx = Context()
    ctx.once(block.cross_attention.contexts[0], text.unbind, 2)  # As at every step but the first.
    cond = wan.WanCond(text, torch.empty(1, _PROMPT))
    index = torch.empty(tokens, dtype=torch.int32) if model.family == "wan-5b" else None
    layout = wan.WanLayout(TokenSequence(tokens), _rope(tokens, model), index)
    if model.family == "longlive":
        cache = torch.empty(1, _WINDOW * tokens, model.heads, model.head_size, dtype=dtype)
        layout.sequence.attend = lambda q, k, v, spare: dense_attention(q, cache, cache, spare)
    x = torch.empty(1, tokens, model.width, dtype=dtype)
    time = torch.empty(1, 1 + (index is not None), 6, model.width)
    yield block, wan.WanDiT.load_spec.fp32, lambda: block(x, time, cond, layout, ctx)


def _mova(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Block]:
    yield from _wan(model, tokens, dtype)
    config = mova.BridgeConfig()
    bridge = mova.BridgeLayer(config)
    towers = [wan.WanLayout(TokenSequence(length), _rope(length, model)) for length in (tokens, _SOUND)]
    layout = mova.MovaLayout(towers[0], towers[1], towers[0].rope, towers[1].rope)
    video = torch.empty(1, tokens, model.width, dtype=dtype)
    audio = torch.empty(1, _SOUND, config.audio_hidden_dim, dtype=dtype)
    yield bridge, mova.Bridge.load_spec.fp32, lambda: bridge(video, audio, layout)


def _z_image(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Block]:
    block = z_image.ZImageBlock(z_image.ZImageConfig(model.width, model.heads))
    x = torch.empty(1, tokens, model.width, dtype=dtype)
    time = torch.empty(1, z_image.TIME_WIDTH, dtype=dtype)
    layout = z_image.Layout(TokenSequence(tokens), _rope(tokens, model))
    yield block, z_image.ZImageDiT.load_spec.fp32, lambda: block(x, time, layout, Context())


def _mmdit(model: Model, tokens: int, dtype: torch.dtype) -> Iterator[Block]:
    first = model.family != "flux.2"
    ratio = model.hidden / model.width
    config = mmdit.BlockConfig(model.heads, model.head_size, ratio, gelu_ if first else swiglu_, bias=first)
    text_len = min(_TEXT, tokens // 2)
    rows = slice(0, text_len), slice(text_len, tokens), slice(tokens, None)
    layout = mmdit.MMDiTLayout(TokenSequence(tokens), _rope(tokens, model), *rows)
    x = torch.empty(1, tokens, model.width, dtype=dtype)
    times = [torch.empty(1, model.width, dtype=dtype)] * 3
    double = mmdit.DoubleBlock(config)
    yield double, mmdit.FP32_NAMES, lambda: double(x, times, layout, Context())
    if model.family != "qwen-image":
        single = mmdit.SingleBlock(config)
        yield single, mmdit.FP32_NAMES, lambda: single(x, times, layout, Context())


_BLOCKS = {"wan": _wan, "wan-5b": _wan, "longlive": _wan, "mova": _mova, "z-image": _z_image}


def model_calls(
    model: Model, tokens: int, dtype: torch.dtype, quantization: str | None = None
) -> tuple[list[tuple[Op, Call]], list[LinearCall]]:
    """The ops and the products of one block of each kind that the model has."""
    with torch.device("meta"):
        blocks = list(_BLOCKS.get(model.family, _mmdit)(model, tokens, dtype))
    calls = []
    products = []

    def note_product(layer: Any, arguments: tuple, options: dict[str, Any]) -> None:
        x = arguments[0]
        is_quantized = not isinstance(x, Tensor)
        if quantization == "fp8" and not is_quantized:
            ops.quantize_fp8(x)
        products.append(
            LinearCall(x.values if is_quantized else x, layer.weight, layer.bias, options.get("gelu", False))
        )

    for block, fp32_names, run in blocks:
        for name, parameter in block.named_parameters():
            parameter.data = parameter.data if re.search(fp32_names, name) else parameter.data.to(dtype)
        for name, layer in block.named_modules():
            if isinstance(layer, Linear) and "modulation" not in name:
                layer.multiplies_fp8 = quantization == "fp8"
                if quantization == "int8":
                    layer.int8_group = group_for(layer.in_features)
                    layer.operand = functools.partial(ops.Int8.empty_like, layer.weight)  # type: ignore[method-assign]
                layer.register_forward_pre_hook(note_product, with_kwargs=True)
        # The meta device has no fp8 product, and widens its input instead.
        calls += [(op, call) for op, call in recorded_calls(run) if op is not DEQUANTIZE]
    return calls, products
