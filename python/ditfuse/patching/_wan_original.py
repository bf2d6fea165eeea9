"""The Wan block as its authors wrote it, and as MOVA has it. Recognised by its parts, and never imported.

Their attention reads lengths and grids from tensors, sample by sample, so tracing could fuse little of it.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from . import _attention, _stream
from ._attention import Rotation, from_complex, is_table, normed, projected
from ._forward import precision_of
from ._hooks import may_overwrite
from ._recipe import BATCH, TEXT_TOKENS, TOKENS, Draw, Recipe
from ._stream import Step, Stream, block_body, fits_time

# Image-to-video models put the image's tokens before this many of text.
TEXT_LENGTH = 512
_NORMS = ("norm_q", "norm_k", "norm_k_img")


def _body(block: Any, x: Tensor, table: Tensor, time: Tensor, own: Step, cross: Step) -> Tensor:
    # Their norms return x's dtype, and modulation widens that. Without autocast, wider weights depend on it.
    if not torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.promote_types(x.dtype, torch.promote_types(table.dtype, time.dtype)))
    return block_body(Stream(x), table, time, (block.norm1, block.norm3, block.norm2), own, cross, block.ffn)


def _block(time_axes: int) -> Recipe:
    """Wan2.1 has a timestep a sample, and Wan2.2 one a token."""

    def forward(
        block: Any, x: Tensor, e: Tensor, seq_lens: Any, grid_sizes: Any, freqs: Any, context: Any, context_lens: Any
    ) -> Tensor | None:
        if not fits_time(e, x, (time_axes,)) or e.dtype != torch.float32:
            return None
        own = (seq_lens, grid_sizes, freqs)
        cross = (context, context_lens)
        steps = (lambda y: block.self_attn(y, *own)), (lambda y: block.cross_attn(y, *cross))
        return _body(block, x, block.modulation, e, *steps)

    def samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
        width = block.modulation.shape[-1]
        passed_on = {name: draw(1) for name in ("seq_lens", "grid_sizes", "freqs", "context", "context_lens")}
        e = draw(*(BATCH, TOKENS)[: time_axes - 2], 6, width).float()
        return [{"x": draw(BATCH, TOKENS, width), "e": e, **passed_on}]

    return Recipe(_stream.FUSES, forward, samples, ("norm1", "norm2"), ("norm3",), _PARTS)


def _vace_blocks(base: Recipe) -> tuple[Recipe, Recipe]:
    """VACE's subclasses reach the block through super(), which no instance can intercept."""

    def control(block: Any, c: Tensor, x: Tensor, **kwargs: Any) -> Any:
        if kwargs.keys() != _BLOCK_KEYWORDS or not fits_time(kwargs["e"], c, (3,)) or kwargs["e"].itemsize != 4:
            return None
        c = base.forward(block, block.before_proj(c) + x if block.block_id == 0 else c, **kwargs)
        return c, block.after_proj(c)

    def hinted(block: Any, x: Tensor, hints: Any, context_scale: float = 1.0, **kwargs: Any) -> Tensor | None:
        y = base.forward(block, x, **kwargs) if kwargs.keys() == _BLOCK_KEYWORDS else None
        return y if y is None or block.block_id is None else y + hints[block.block_id] * context_scale

    def control_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
        return [{**sample, "c": draw(*sample["x"].shape)} for sample in base.samples(block, draw)]

    def hinted_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
        hints = [draw(block.modulation.shape[-1]) for _ in range(1 + (block.block_id or 0))]
        return [{**sample, "hints": hints, "context_scale": 0.7} for sample in base.samples(block, draw)]

    variant = functools.partial(dataclasses.replace, base, overrides=True)
    return variant(forward=control, samples=control_samples), variant(forward=hinted, samples=hinted_samples)


def _grid_rotation(freqs: Tensor, grid_sizes: Tensor, tokens: int) -> Rotation:
    """Each sample's tokens run through its own grid, and those beyond it do not turn."""
    pairs = freqs.shape[1]
    token = torch.arange(tokens, device=freqs.device)
    frames, height, width = grid_sizes.to(freqs.device)[:, :, None].unbind(1)
    # Position 0 turns by nothing in their tables, but a fork may have offset them, so padding gets a row of its own.
    padding = token >= frames * height * width
    positions = [
        p.masked_fill(padding, len(freqs)) for p in (token // (height * width), token // width % height, token % width)
    ]
    widths = (pairs - 2 * (pairs // 3), pairs // 3, pairs // 3)
    tables = []
    for table, still in zip(from_complex(freqs, freqs.device), (1.0, 0.0), strict=True):
        axes = nn.functional.pad(table, (0, 0, 0, 1), value=still).split(widths, 1)
        tables.append(
            torch.cat([nn.functional.embedding(p, axis) for p, axis in zip(positions, axes, strict=True)], -1)
        )
    return tables[0], tables[1]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None = None, keep_q: bool = False, precision: str | None = None
) -> Tensor:
    # Without lengths, a GPU's fastest kernels can take it. Theirs are on the CPU, so looking costs nothing.
    if lengths is not None and lengths.is_cpu and not torch.compiler.is_compiling() and lengths.min() >= k.shape[1]:
        lengths = None
    lengths = None if lengths is None else lengths.to(q.device)
    out = q if may_overwrite() and not keep_q else None
    return ops.attention(q, k, v, kv_lens=lengths, precision=precision, out=out, spare=True).flatten(2)


def _self_attention(masks_padding: bool) -> Recipe:
    """Their own fallback to SDPA, which many forks use, attends to the padding."""

    def forward(attn: Any, x: Tensor, seq_lens: Tensor, grid_sizes: Tensor, freqs: Tensor) -> Tensor | None:
        batch, tokens, _ = x.shape
        if not is_table(seq_lens, (batch,)) or not is_table(grid_sizes, (batch, 3)):
            return None
        if not is_table(freqs, (len(freqs), attn.head_dim // 2), complex=True) or freqs.device != x.device:
            return None
        rotation = _grid_rotation(freqs, grid_sizes, tokens)
        qkv = projected(attn, x, rotation)
        x = _attend(*qkv, seq_lens if masks_padding else None, precision=precision_of(attn))
        del qkv
        return attn.o(x)

    def samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
        grids = torch.tensor([[2, 3, 4], [3, 2, 2]], device="cpu")
        x = draw(BATCH, 24, attn.q.in_features)
        freqs = draw.turns(5, attn.head_dim // 2).to(torch.complex128)
        return [{"x": x, "seq_lens": grids.prod(1), "grid_sizes": grids, "freqs": freqs}]

    return Recipe(_attention.FUSES, forward, samples, reads=_NORMS, unless=_unless_global, overrides=True)


def _unless_global(attn: Any) -> str | None:
    return None if tuple(getattr(attn, "window_size", (-1, -1))) == (-1, -1) else "it attends within a window"


def _cross_attention(split: int) -> Recipe:
    """The image's tokens come before `split`: all but the text in Wan2.1, and a fixed 257 in Animate."""

    def forward(attn: Any, x: Tensor, context: Tensor, context_lens: Any) -> Tensor | None:
        def heads(y: Tensor) -> Tensor:
            return y.unflatten(-1, (-1, attn.head_dim))

        has_image = hasattr(attn, "k_img")
        if context_lens is not None or len(context) != len(x) or (has_image and context.shape[1] <= abs(split)):
            return None
        q = heads(normed(attn.norm_q, attn.q, attn.q(x)))
        text = context[:, split:] if has_image else context
        y = _attend(q, heads(normed(attn.norm_k, attn.k, attn.k(text))), heads(attn.v(text)), keep_q=has_image)
        if has_image:
            image = context[:, :split]
            y = y + _attend(q, heads(normed(attn.norm_k_img, attn.k_img, attn.k_img(image))), heads(attn.v_img(image)))
        return attn.o(y)

    def samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
        width = attn.q.in_features
        length = TEXT_TOKENS + TEXT_LENGTH * hasattr(attn, "k_img")
        return [{"x": draw(1, TOKENS, width), "context": draw(1, length, width), "context_lens": None}]

    return Recipe("QK-norm, attention", forward, samples, reads=_NORMS, overrides=True)


def _mova_block(block: Any, x: Tensor, context: Tensor, t_mod: Tensor, freqs: Any) -> Tensor | None:
    if not fits_time(t_mod, x):
        return None
    steps = (lambda y: block.self_attn(y, freqs)), (lambda y: block.cross_attn(y, context))
    return _body(block, x, block.modulation.to(t_mod), t_mod, *steps)


def _mova_block_samples(block: Any, draw: Draw) -> list[dict[str, Any]]:
    width = block.modulation.shape[-1]
    sample = {"x": draw(BATCH, TOKENS, width), "context": draw(1), "freqs": draw(1)}
    return [{**sample, "t_mod": draw(BATCH, 6, width)}, {**sample, "t_mod": draw(BATCH, TOKENS, 6, width)}]


# MOVA's attention proper is a submodule, which it swaps for sequence parallelism, so these two call it.
def _mova_self_attention(attn: Any, x: Tensor, freqs: Tensor) -> Tensor | None:
    if not is_table(freqs, (x.shape[1], 1, attn.head_dim // 2), complex=True):
        return None
    rotation = from_complex(freqs[:, 0], x.device)
    qkv = projected(attn, x, rotation)
    return attn.o(attn.attn(*(part.flatten(2) for part in qkv)))


def _mova_cross_attention(attn: Any, x: Tensor, y: Tensor) -> Tensor:
    q = normed(attn.norm_q, attn.q, attn.q(x))
    k = normed(attn.norm_k, attn.k, attn.k(y))
    return attn.o(attn.attn(q, k, attn.v(y)))


def _mova_self_samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
    freqs = draw.turns(TOKENS, 1, attn.head_dim // 2).to(torch.complex128)
    return [{"x": draw(BATCH, TOKENS, attn.q.in_features), "freqs": freqs}]


def _mova_cross_samples(attn: Any, draw: Draw) -> list[dict[str, Any]]:
    return [{"x": draw(BATCH, TOKENS, attn.q.in_features), "y": draw(BATCH, TEXT_TOKENS, attn.k.in_features)}]


def _unless_text_only(attn: Any) -> str | None:
    return "it has an image input" if hasattr(attn, "k_img") else None


def _feed_forward(ff: Any, input: Tensor) -> Tensor:
    up, gelu, down = ff
    x = up(input)
    return down(ops.bias_gelu(x, approximate=gelu.approximate, out=x if may_overwrite(up) else None))


def _feed_forward_samples(ff: Any, draw: Draw) -> list[dict[str, Any]]:
    return [{"input": draw(BATCH, TOKENS, ff[0].in_features)}]


def _unless_three_layers(ff: Any) -> str | None:
    plain = isinstance(ff, nn.Sequential) and len(ff) == 3 and isinstance(ff[1], nn.GELU)
    return None if plain else "it is not two linear layers round a GELU"


_FEED_FORWARD = (Recipe("activation", _feed_forward, _feed_forward_samples, ("1",), unless=_unless_three_layers),)
_BLOCK_KEYWORDS = {"e", "seq_lens", "grid_sizes", "freqs", "context", "context_lens"}
_PARTS = {
    "self_attn": (_self_attention(masks_padding=True), _self_attention(masks_padding=False)),
    "cross_attn": (_cross_attention(-TEXT_LENGTH), _cross_attention(257)),
    "ffn": _FEED_FORWARD,
}
_INNER: dict[str, Any] = {"reads": _NORMS, "parts": {"attn": ()}}
_MOVA_PARTS = {
    "self_attn": (Recipe("QK-norm + RoPE", _mova_self_attention, _mova_self_samples, **_INNER),),
    "cross_attn": (Recipe("QK-norm", _mova_cross_attention, _mova_cross_samples, unless=_unless_text_only, **_INNER),),
    "ffn": _FEED_FORWARD,
}
_MOVA = Recipe(_stream.FUSES, _mova_block, _mova_block_samples, ("norm1", "norm2", "gate"), ("norm3",), _MOVA_PARTS)
_RECIPES = (_block(3), _block(4), *_vace_blocks(_block(3)), _MOVA)


def recipes_for(module: nn.Module) -> tuple[Recipe, ...]:
    children = module._modules
    table = module._parameters.get("modulation")
    if table is None or table.shape[:-1] != (1, 6) or not {"norm1", "norm2", "norm3", *_PARTS} <= children.keys():
        return ()
    return _RECIPES if all(hasattr(children["self_attn"], name) for name in ("q", "k", "v", "o")) else ()
