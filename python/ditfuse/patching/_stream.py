"""A block's residual stream, in terms of the other codebase's norm layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ._hooks import is_hooked

FUSES = "norm + modulate, gated residuals"


def norm_options(norm: Any) -> dict[str, Any]:
    rms = not isinstance(norm, nn.LayerNorm)
    return {"weight": norm.weight, "bias": getattr(norm, "bias", None), "eps": norm.eps, "rms": rms}


def modulate(norm: Any, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, **options: Any) -> Tensor:
    return ops.norm_modulate(x, scale, shift, **norm_options(norm), **options)


def clipped(x: Tensor) -> Tensor:
    """FLUX and Qwen-Image keep fp16 streams finite."""
    return x.clamp_(-65504, 65504) if x.dtype == torch.float16 else x


class Stream:
    """Never writes to the block's input, nor to what passes through a submodule, where a hook may keep it."""

    def __init__(self, x: Tensor, index: Tensor | None = None, promotes: bool = True) -> None:
        """`index` names each token's row of the tables. Unless it `promotes`, the stream keeps x's dtype."""
        self.x = x
        self._index = index
        self._promotes = promotes
        self._ours = False

    def modulate(self, norm: Any, scale: Tensor | None, shift: Tensor | None = None) -> Tensor:
        return modulate(norm, self.x, scale, shift, index=self._index)

    def add(self, y: Tensor, gate: Tensor | None = None) -> Tensor:
        """The stream plus gate * y, which it becomes."""
        out = self._destination(y, gate)
        self.x = ops.gated_residual(self.x, y, gate, index=self._index, out=out)
        self._ours = False
        return self.x

    def add_modulate(
        self, y: Tensor, gate: Tensor | None, norm: Any, scale: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        """`add`, then `modulate`, in one pass."""
        if scale is None and shift is None and (isinstance(norm, nn.Identity) or is_hooked(norm)):
            return norm(self.add(y, gate))
        options = {**norm_options(norm), "index": self._index, "out": (None, self._destination(y, gate))}
        normed, self.x = ops.residual_norm_modulate(self.x, y, gate, scale, shift, **options)
        self._ours = True
        return normed

    def _destination(self, y: Tensor, gate: Tensor | None) -> Tensor | None:
        if self._promotes:
            dtype = torch.promote_types(self.x.dtype, y.dtype)
            dtype = dtype if gate is None else torch.promote_types(dtype, gate.dtype)
            if dtype != self.x.dtype:
                self.x = self.x.to(dtype)
                self._ours = True
        return self.x if self._ours and not torch.compiler.is_compiling() else None


class Branch(NamedTuple):
    """The image's or the text's side of a double-stream block."""

    stream: Stream
    tables: Sequence[Tensor]  # Shift, scale and gate for attention, then for the feed-forward layer.
    first_norm: nn.Module
    second_norm: nn.Module
    feed_forward: nn.Module

    def before_attention(self) -> Tensor:
        return self.stream.modulate(self.first_norm, self.tables[1], self.tables[0])

    def after_attention(self, x: Tensor) -> Tensor:
        _, _, gate, shift, scale, last_gate = self.tables
        x = self.stream.add_modulate(x, gate, self.second_norm, scale, shift)
        x = self.feed_forward(x)
        return self.stream.add(x, last_gate)


def double_body(attn: nn.Module, image: Branch, text: Branch, /, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The block that FLUX.1, FLUX.2 and Qwen-Image share. Returns the text's stream and the image's."""
    results = list(
        attn(hidden_states=image.before_attention(), encoder_hidden_states=text.before_attention(), **kwargs)
    )
    image_out = image.after_attention(results.pop(0))
    text_out = text.after_attention(results.pop(0))
    # An IP-Adapter's processor has a third result.
    return text_out, image_out + results[0] if results else image_out
