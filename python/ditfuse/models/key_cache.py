"""The rolling cache of keys and values that makes a Wan DiT block-causal, as in LongLive.

Attention does not care in what order its keys lie, so a new block takes the slots of the frames that it evicts, and
nothing is ever moved. A slot holds one latent frame.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from .. import ops
from . import nvfp4
from .embeddings import Rotation
from .tokens import Tokens

# (q, k, the rotation or None, where k goes): normalises both, and rotates them
Normalise = Callable[[Tensor, Tensor, Rotation | None, Tensor], object]


class Window:
    """Which frames are remembered, and where. The first `sink` always are, and so is the pinned start of a shot."""

    def __init__(self, capacity: int, sink: int) -> None:
        self.capacity, self.sink = capacity, sink
        self.order: list[int] = []  # the slots, oldest frame first; they are always 0 to len(order) - 1
        self.block: list[int] = []  # those of the block being made
        self._pin: tuple[int, int] | None = None  # its place in `order`, and its length

    def admit(self, frames: int) -> None:
        length, excess = len(self.order), max(len(self.order) + frames - self.capacity, 0)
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
        self.order, self._pin = self.order[: min(self.sink, len(self.order) - len(self.block))], None
        self.admit(len(self.block))

    def runs(self, frame_tokens: int) -> list[tuple[slice, slice]]:
        """The block's tokens and the cache's, for each stretch of neighbouring slots."""
        runs = []
        for _, stretch in itertools.groupby(enumerate(self.block), lambda pair: pair[1] - pair[0]):
            (frame, slot), *rest = stretch
            runs.append([slice(n * frame_tokens, (n + 1 + len(rest)) * frame_tokens) for n in (frame, slot)])
        return [(ours, theirs) for ours, theirs in runs]


class KeyCache:
    """One guidance branch's, for every layer. It allocates on first use, and holds only this rank's heads."""

    holds_plain_values = True

    def __init__(self, window: Window, frame_tokens: int) -> None:
        self.window, self.frame_tokens = window, frame_tokens
        # With relative positions, keys are kept unrotated, and these turn every slot and the block at each pass.
        self.relative: tuple[Rotation, Rotation] | None = None
        # In the clean pass: the last layer, which only has to store.
        self.stores_through: int | None = None
        self._layers: dict[int, Tensor] = {}

    def _buffer(self, layer: int, like: Tensor) -> Tensor:
        """[keys and values, B, tokens, heads, D]"""
        if layer not in self._layers:
            self._layers[layer] = like.new_empty(
                2, len(like), self.window.capacity * self.frame_tokens, *like.shape[2:]
            )
        return self._layers[layer]

    def attend(
        self, layer: int, qkv: tuple[Tensor, ...], normalise: Normalise, rotation: Rotation, tokens: Tokens
    ) -> Tensor | None:
        (q, k, v), runs = qkv, self.window.runs(self.frame_tokens)
        if tokens.holds_all and self.relative is None and self.holds_plain_values:
            keys, values = self._buffer(layer, k)
            for ours, slots in runs:
                normalise(q[:, ours], k[:, ours], (rotation[0][ours], rotation[1][ours]), keys[:, slots])
                values[:, slots] = v[:, ours]
        else:
            normalise(q, k, None if self.relative else rotation, k)
            q, k, v = tokens.to_heads(q, k, v)
            keys, values = self._stored(layer, k, v, tokens)
        if layer == self.stores_through:
            return None
        keys, values = (t[:, : len(self.window.order) * self.frame_tokens] for t in (keys, values))
        if q.shape[2]:  # With more ranks than heads, some have none.
            if self.relative:
                keys, q = ops.rope(keys, *self.relative[0]), ops.rope(q, *self.relative[1], out=q)
            q = ops.attention(q, keys, values, out=None if tokens.holds_all else q, spare=True)
        return tokens.to_tokens(q, qkv[0])

    def _stored(self, layer: int, k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
        buffer = self._buffer(layer, k)
        for ours, slots in self.window.runs(self.frame_tokens):
            buffer[0][:, slots], buffer[1][:, slots] = k[:, ours], v[:, ours]
        return buffer


class QuantisedKeyCache(KeyCache):
    """Past blocks are kept in NVFP4, 9/16 of a byte a value, and widened into one buffer that all layers share."""

    holds_plain_values = False

    def __init__(self, window: Window, frame_tokens: int) -> None:
        super().__init__(window, frame_tokens)
        self._packed: dict[tuple[int, int], list[tuple[Tensor, ...]]] = {}  # by layer and slot
        self._table: Tensor | None = None

    def _stored(self, layer: int, k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
        # The authors centre the keys of the block being made, and not those that they store.
        buffer = super()._stored(0, k - k.mean(-1, keepdim=True), v, tokens)
        frames = buffer.unflatten(2, (self.window.capacity, self.frame_tokens))
        self._table = nvfp4.byte_values(k.device) if self._table is None else self._table
        for slot in set(self.window.order) - set(self.window.block):
            for target, (codes, scales, scale) in zip(frames[:, :, slot], self._packed[layer, slot], strict=True):
                target.copy_(nvfp4.widened(codes, scales, scale, self._table))
        if self.stores_through is not None:
            # One scale covers every head, whichever rank has it.
            largest = torch.stack([t.abs().amax() if t.numel() else t.new_zeros(()) for t in (k, v)])
            matrix_scales = nvfp4.matrix_scale(tokens.largest(largest))
            for frame, slot in enumerate(self.window.block):
                parts = (t[:, frame * self.frame_tokens :][:, : self.frame_tokens] for t in (k, v))
                self._packed[layer, slot] = [
                    (*nvfp4.quantised(t, s), s) for t, s in zip(parts, matrix_scales, strict=True)
                ]
        return buffer
