"""The contract between a DiT and the runtime. The defaults here let a model run alone."""

import abc
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .. import ops
from .loading import LoadSpec, Shapes

T = TypeVar("T")


class Grid(NamedTuple):
    """One segment of a sequence begins with these tokens, in row-major order."""

    segment: int
    shape: Sequence[int]  # frames, rows, columns


def dense_attention(q: Tensor, k: Tensor, v: Tensor, spare: Tensor | None, precision: str | None = None) -> Tensor:
    return ops.attention(q, k, v, precision=precision, out=spare, spare=True)


class TokenSequence:
    """Segments of tokens, such as text and image, that attend to each other. This process holds them all."""

    is_sharded = False
    precision: str | None = None  # of its tokens' attention to each other

    def __init__(self, *lengths: int, grid: Grid | None = None) -> None:
        self.lengths = lengths
        self.grid = grid
        # It gets the whole sequence, in `order`, and some of its heads.
        self.attend: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] = dense_attention
        # From the largest values of the heads and tokens that we hold to those of all.
        self.all_reduce_max: Callable[[Tensor], Tensor] = lambda values: values

    def order(self) -> Tensor:
        """The place in the sequence of each token that `attend` gets."""
        return torch.arange(sum(self.lengths), device="cpu")

    def shard(self, segment: Tensor, dim: int = 1) -> Tensor:
        """Our share of a whole segment."""
        return segment

    def gather(self, share: Tensor, length: int) -> Tensor:
        """The whole segment, [B, length, C], from every share of it."""
        return share

    def attention(self, q: Tensor, k: Tensor, v: Tensor, spare: Tensor | None = None) -> Tensor:
        """Attention of our tokens to the whole sequence. The result may take the place of `spare`."""
        return self.attend(q, k, v, spare)

    def cross_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention to the whole sequence, of queries that every rank has. k and v are our tokens'."""
        return dense_attention(q, k, v, q)

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The all-to-all from our tokens with all heads to all tokens with our heads."""
        return tensors

    def to_tokens(self, x: Tensor, like: Tensor) -> Tensor:
        """The all-to-all back, to the shape of `like`."""
        return x


class Context:
    """All that a model sees of the runtime. One serves a run of steps with the same prompt, size and weights."""

    def __init__(self) -> None:
        self.step = 0
        self._cache: dict[Hashable, Any] = {}

    @torch.compiler.disable  # A compiled block must not depend on what the cache holds.
    def once(self, key: Hashable, make: Callable[..., T], *arguments: Any) -> T:
        """A value that is the same at every step. The key is usually the module that makes it."""
        if key not in self._cache:
            self._cache[key] = make(*arguments)
        return self._cache[key]

    def sequence(self, *lengths: int, grid: Grid | None = None) -> TokenSequence:
        """Sequence parallelism attaches here, and so does sparse attention if there is a grid."""
        return TokenSequence(*lengths, grid=grid)

    def timesteps(self, timestep: Tensor) -> Tensor:
        """The timesteps to embed for `per_step`: this step's, or those of every step."""
        return timestep

    def per_step(self, layer: Callable[[Tensor], Tensor], time: Tensor) -> Tensor:
        """This step's row of layer(time). With a row for every step, the layer's weights are read only once."""
        return layer(time)

    def run_blocks(self, blocks: Iterable[T], *streams: Tensor) -> Iterator[T]:
        """The blocks to run. They must work in place, and only `streams` may be read afterwards."""
        return iter(blocks)

    def prefetch(self, blocks: Sequence[nn.Module]) -> None:
        """Says which blocks run next, in order, where that depends on the data."""


class DiT(nn.Module, abc.ABC):
    """Its blocks are the members of its outermost module lists, and use their weights only inside `forward`."""

    load_spec: LoadSpec
    heads: int
    width: int

    @abc.abstractmethod
    def forward(self, latents: Tensor, timestep: Tensor, cond: Any, ctx: Context) -> Tensor:
        """The velocity of fp32 latents at timestep [B], which runs from 1,000 to 0."""

    @abc.abstractmethod
    def resized(self, stored: Shapes) -> "DiT":
        """A model of the sizes that these weights have."""

    @abc.abstractmethod
    def activation_values(self, tokens: int, branches: int, steps: int) -> int:
        """How many values of its dtype are alive at a pass's peak, with what each branch's context caches."""
