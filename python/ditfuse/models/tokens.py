"""Where a model's tokens meet. Spreading them over ranks and making attention sparse both attach here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops


def dense_attention(q: Tensor, k: Tensor, v: Tensor, spare: Tensor | None) -> Tensor:
    return ops.attention(q, k, v, out=spare, spare=True)


class Grid(NamedTuple):
    """One segment of a sequence begins with these tokens, in row-major order."""

    segment: int
    shape: Sequence[int]  # frames, rows, columns


class Tokens:
    """The tokens of a sequence, made of segments such as text and image, that this process holds: here, all."""

    holds_all = True

    def __init__(self, *lengths: int, grid: Grid | None = None) -> None:
        self.lengths, self.grid = lengths, grid
        # Like `dense_attention`, for the whole sequence, in `order`, and some of its heads.
        self.attend: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] = dense_attention

    def order(self) -> Tensor:
        """The place in the sequence of each token that `attend` gets."""
        return torch.arange(sum(self.lengths), device="cpu")

    def take(self, segment: Tensor, dim: int = 1) -> Tensor:
        """Our share of a whole segment."""
        return segment

    def gather(self, share: Tensor, length: int) -> Tensor:
        """The whole segment, [B, length, C], from every share of it."""
        return share

    def attention(self, q: Tensor, k: Tensor, v: Tensor, spare: Tensor | None = None) -> Tensor:
        """Of our tokens to the whole sequence. The result may take the place of `spare`."""
        return self.attend(q, k, v, spare)

    def attended_by(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention to the whole sequence, of queries that every rank has. k and v are our tokens'."""
        return dense_attention(q, k, v, q)

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """From our tokens with all heads to all tokens with our heads."""
        return tensors

    def to_tokens(self, x: Tensor, like: Tensor) -> Tensor:
        """The way back, to the shape of `like`."""
        return x

    def largest(self, values: Tensor) -> Tensor:
        """Element by element, over the ranks."""
        return values


# Called with the length of each segment, and perhaps grid=.
Split = Callable[..., Tokens]
