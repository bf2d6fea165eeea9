"""The rolling cache of keys and values that makes a Wan DiT block-causal, as in LongLive.

Attention does not care in what order its keys lie, so a new block takes the slots of the frames that it evicts, and
nothing is ever moved. A slot holds one latent frame.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from . import nvfp4
from .context import TokenSequence
from .layers import Rope

# (q, k, the RoPE table or None, where k goes): normalises both, and rotates them
NormRope = Callable[[Tensor, Tensor, Rope | None, Tensor], object]


class Window:
    """Which frames are remembered, and where. The first `sink` always are, and so is the pinned start of a shot."""

    def __init__(self, capacity: int, sink: int) -> None:
        self.capacity = capacity
        self.sink = sink
        self.order: list[int] = []  # the slots, oldest frame first; they are always 0 to len(order) - 1
        self.block: list[int] = []  # those of the block being made
        self._pin: tuple[int, int] | None = None  # its place in `order`, and its length

    def admit(self, frames: int) -> None:
        length = len(self.order)
        excess = max(len(self.order) + frames - self.capacity, 0)
        kept = self.sink + (self._pin[1] if self._pin and self._pin[0] == self.sink else 0)
        first = min(kept, length - excess)
        self.block = [*sorted(self.order[first : first + excess]), *range(length, length + frames - excess)]
        self.order = self.order[:first] + self.order[first + excess :] + self.block
        if self._pin and self._pin[0] >= kept:
            self._pin = (self._pin[0] - excess, self._pin[1]) if self._pin[0] >= excess else None

    def pin_block(self) -> None:
        self._pin = len(self.order) - len(self.block), min(self.sink, len(self.block))

    def forget_all_but_sink(self) -> None:
        """The block being made starts again right after it."""
        self.order = self.order[: min(self.sink, len(self.order) - len(self.block))]
        self._pin = None
        self.admit(len(self.block))

    def runs(self, frame_tokens: int) -> list[tuple[slice, slice]]:
        """The block's tokens and the cache's, for each stretch of neighbouring slots."""
        runs = []
        for _, stretch in itertools.groupby(enumerate(self.block), lambda pair: pair[1] - pair[0]):
            (frame, slot), *rest = stretch
            runs.append([slice(n * frame_tokens, (n + 1 + len(rest)) * frame_tokens) for n in (frame, slot)])
        return [(ours, theirs) for ours, theirs in runs]


class KVCache:
    """One guidance branch's keys and values, for every layer. It holds only this rank's heads."""

    is_quantized = False

    def __init__(self, window: Window, frame_tokens: int) -> None:
        self.window = window
        self.frame_tokens = frame_tokens
        self._layers: dict[int, Tensor] = {}

    def buffer(self, layer: int, like: Tensor) -> Tensor:
        """[keys and values, B, tokens, heads, D], allocated on first use."""
        if layer not in self._layers:
            tokens = self.window.capacity * self.frame_tokens
            self._layers[layer] = like.new_empty(2, len(like), tokens, *like.shape[2:])
        return self._layers[layer]

    def store(self, layer: int, k: Tensor, v: Tensor, sequence: TokenSequence, is_clean: bool) -> Tensor:
        """Puts the block in its slots, and returns the layer's buffer."""
        buffer = self.buffer(layer, k)
        for ours, slots in self.window.runs(self.frame_tokens):
            buffer[0][:, slots] = k[:, ours]
            buffer[1][:, slots] = v[:, ours]
        return buffer


class QuantizedKVCache(KVCache):
    """Past blocks are kept in NVFP4, 9/16 of a byte a value, and dequantised into one buffer that all layers share."""

    is_quantized = True

    def __init__(self, window: Window, frame_tokens: int) -> None:
        super().__init__(window, frame_tokens)
        self._packed: dict[tuple[int, int], list[tuple[Tensor, ...]]] = {}  # by layer and slot
        self._table: Tensor | None = None

    def store(self, layer: int, k: Tensor, v: Tensor, sequence: TokenSequence, is_clean: bool) -> Tensor:
        # The authors centre the keys of the block being made, and not those that they store.
        buffer = super().store(0, k - k.mean(-1, keepdim=True), v, sequence, is_clean)
        frames = buffer.unflatten(2, (self.window.capacity, self.frame_tokens))
        self._table = nvfp4.byte_values(k.device) if self._table is None else self._table
        for slot in set(self.window.order) - set(self.window.block):
            for target, (codes, scales, scale) in zip(frames[:, :, slot], self._packed[layer, slot], strict=True):
                target.copy_(nvfp4.dequantize(codes, scales, scale, self._table))
        if is_clean:
            # One scale covers every head, whichever rank has it.
            largest = torch.stack([t.abs().amax() if t.numel() else t.new_zeros(()) for t in (k, v)])
            matrix_scales = nvfp4.matrix_scale(sequence.all_reduce_max(largest))
            for frame, slot in enumerate(self.window.block):
                parts = (t[:, frame * self.frame_tokens :][:, : self.frame_tokens] for t in (k, v))
                pairs = zip(parts, matrix_scales, strict=True)
                self._packed[layer, slot] = [(*nvfp4.quantize(part, scale), scale) for part, scale in pairs]
        return buffer


class CausalBlock(NamedTuple):
    """A block of frames that attends to itself and to the cache."""

    cache: KVCache
    times: list[float]  # its frames' positions
    slot_times: list[float] | None  # every slot's, if positions are relative. Then keys are stored unrotated.
    is_clean: bool = False  # The block is finished, and this pass only stores its keys and values.

    def attention(
        self, layer: int, is_last: bool, qkv: tuple[Tensor, ...], norm_rope: NormRope, layout: Any
    ) -> Tensor | None:
        """`layout` is the DiT's. The result is None for a clean pass's last layer, which nothing reads."""
        q, k, v = qkv
        cache = self.cache
        sequence, (cos, sin), _, relative = layout
        if sequence.is_sharded or relative or cache.is_quantized:
            norm_rope(q, k, None if relative else (cos, sin), k)
            q, k, v = sequence.to_heads(q, k, v)
            keys, values = cache.store(layer, k, v, sequence, self.is_clean)
        else:
            keys, values = cache.buffer(layer, k)
            for ours, slots in cache.window.runs(cache.frame_tokens):
                norm_rope(q[:, ours], k[:, ours], (cos[ours], sin[ours]), keys[:, slots])
                values[:, slots] = v[:, ours]
        if self.is_clean and is_last:
            return None
        used = len(cache.window.order) * cache.frame_tokens
        if q.shape[2]:  # With more ranks than heads, some have none.
            keys = ops.rope(keys[:, :used], *relative[0]) if relative else keys[:, :used]
            q = ops.rope(q, *relative[1], out=q) if relative else q
            spare = q if sequence.is_sharded else None
            q = ops.attention(q, keys, values[:, :used], precision=sequence.precision, out=spare, spare=True)
        return sequence.to_tokens(q, qkv[0])
