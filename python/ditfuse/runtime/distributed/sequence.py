"""Sequence parallelism: Ulysses within a group of ranks, and a ring across the groups.

Tokens and heads that do not divide are shared unevenly, so nothing is padded and nothing needs a mask.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import ops
from ...models.context import Grid, TokenSequence

# Attention backends that give no log-sum-exp, which merging the results of several ranks needs.
WITHOUT_LSE = ("sage",)


class Axis(NamedTuple):
    group: Any
    size: int
    rank: int


ALONE = Axis(None, 1, 0)


def shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def merge_attention(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys, in fp32, from each one's (output, log-sum-exp)."""
    lse = torch.logaddexp(a[1], b[1])
    # Where neither had a key, the weight is NaN and both outputs are zero.
    weight = (b[1] - lse).exp().nan_to_num().mT[..., None]
    return a[0].float().lerp(b[0].float(), weight), lse


class SequenceParallel(TokenSequence):
    """Rank u of Ulysses group r is number r * ulysses.size + u of `everyone`, and holds that share of each segment."""

    is_sharded = True

    def __init__(self, everyone: Axis, ulysses: Axis, ring: Axis, *lengths: int, grid: Grid | None = None) -> None:
        super().__init__(*lengths, grid=grid)
        self.everyone = everyone
        self.ulysses = ulysses
        self.ring = ring
        held = [sum(counts) for counts in zip(*(shares(length, everyone.size) for length in lengths), strict=True)]
        groups = [held[start : start + ulysses.size] for start in range(0, len(held), ulysses.size)]
        self._ulysses_tokens = groups[ring.rank]
        self._ring_tokens = [sum(group) for group in groups]

    def order(self) -> Tensor:
        parts = [
            segment.split(shares(len(segment), self.everyone.size)) for segment in super().order().split(self.lengths)
        ]
        return torch.cat([share for held in zip(*parts, strict=True) for share in held])

    def shard(self, segment: Tensor, dim: int = 1) -> Tensor:
        return segment.split(shares(segment.shape[dim], self.everyone.size), dim)[self.everyone.rank].contiguous()

    def gather(self, share: Tensor, length: int) -> Tensor:
        counts = shares(length, self.everyone.size)
        parts = all_gather(torch.nn.functional.pad(share, (0, 0, 0, counts[0] - share.shape[1])), self.everyone)
        return torch.cat([part[:, :count] for part, count in zip(parts, counts, strict=True)], 1)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, spare: Tensor | None = None) -> Tensor:
        if self.ulysses.size == 1:
            return self._around_the_ring(q, k, v).to(q.dtype)
        heads, k, v = self.to_heads(q, k, v)
        if heads.shape[2]:  # With more ranks than heads, some have none.
            heads = self._around_the_ring(heads, k, v) if self.ring.size > 1 else self.attend(heads, k, v, heads)
        return self.to_tokens(heads, q)

    def cross_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        backend = "auto" if ops.default_backend("attention") in WITHOUT_LSE else None
        ours = ops.attention(q, k, v, return_lse=True, backend=backend)
        outputs, lses = (all_gather(part, self.everyone) for part in ours)
        return functools.reduce(merge_attention, zip(outputs, lses, strict=True))[0].to(q.dtype)

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Within the Ulysses group, in one all-to-all for all of the tensors."""
        batch, tokens, heads, width = tensors[0].shape
        count = len(tensors)
        split = shares(heads, self.ulysses.size)
        outgoing = [(tokens, batch, count, theirs, width) for theirs in split]
        send, views = _flat(tensors[0], outgoing)
        for number, tensor in enumerate(tensors):
            for view, part in zip(views, tensor.split(split, 2), strict=True):
                view[:, :, number] = part.transpose(0, 1)
        each = batch, count, split[self.ulysses.rank], width
        received = self._exchange(send, outgoing, [(theirs, *each) for theirs in self._ulysses_tokens])[0]
        return received.view(sum(self._ulysses_tokens), *each).transpose(0, 1).unbind(2)

    def to_tokens(self, x: Tensor, like: Tensor) -> Tensor:
        out = ops.empty(like.shape, like.dtype, like.device)
        batch, tokens, heads, width = out.shape
        ours = x.shape[2]
        split = shares(heads, self.ulysses.size)
        outgoing = [(n, batch, ours, width) for n in self._ulysses_tokens]
        send = x.transpose(0, 1).to(out.dtype).contiguous().view(-1)
        views = self._exchange(send, outgoing, [(tokens, batch, theirs, width) for theirs in split])[1]
        for part, view in zip(out.split(split, 2), views, strict=True):
            part.copy_(view.transpose(0, 1))
        return out

    def _exchange(self, send: Tensor, outgoing: list[Any], incoming: list[Any]) -> tuple[Tensor, list[Tensor]]:
        received, views = _flat(send, incoming)
        sizes = [[math.prod(shape) for shape in shapes] for shapes in (incoming, outgoing)]
        dist.all_to_all_single(received, send, sizes[0], sizes[1], group=self.ulysses.group)
        return received, views

    def _around_the_ring(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        group, size, rank = self.ring
        after, before = (dist.get_global_rank(group, (rank + way) % size) for way in (1, -1))
        held = torch.stack((k, v))
        result = None
        for turn in range(1, size + 1):
            arriving = held
            transfers = []
            if turn < size:  # The next keys travel while these are used.
                arriving = held.new_empty(2, len(k), self._ring_tokens[(rank - turn) % size], *k.shape[2:])
                moves = [(dist.isend, held, after), (dist.irecv, arriving, before)]
                if operations := [dist.P2POp(*move, group) for move in moves if move[1].numel()]:
                    transfers = dist.batch_isend_irecv(operations)
            part = ops.attention(q, held[0], held[1], return_lse=True, precision=self.precision)
            result = part if result is None else merge_attention(result, part)
            for transfer in transfers:
                transfer.wait()
            held = arriving
        assert result is not None
        return result[0]


def _flat(like: Tensor, shapes: list[Any]) -> tuple[Tensor, list[Tensor]]:
    """One buffer, and a view of it in each shape."""
    sizes = [math.prod(shape) for shape in shapes]
    buffer = like.new_empty(sum(sizes))
    return buffer, [part.view(shape) for part, shape in zip(buffer.split(sizes), shapes, strict=True)]


def all_reduce(x: Tensor, axis: Axis, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    """In place, if x is contiguous."""
    x = x.contiguous()
    if axis.size > 1 and x.numel():
        dist.all_reduce(x, operation, axis.group)
    return x


def all_gather(x: Tensor, axis: Axis) -> list[Tensor]:
    parts = list(x.new_empty(axis.size, *x.shape))
    dist.all_gather(parts, x.contiguous(), axis.group)
    return parts
