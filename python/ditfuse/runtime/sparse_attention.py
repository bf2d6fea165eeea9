"""Block-sparse self-attention. Tokens are put in an order in which each block is a compact tile of the video.

Blocks that hold text attend, and are attended to, everywhere.
"""

import math

import torch
from torch import Tensor

from .. import ops
from ..models.context import TokenSequence, dense_attention


def tile_order(places: Tensor, size: int) -> Tensor:
    """Halves the points [N, 3] along their longest side, again and again, until `size` are left together."""

    def ordered(members: Tensor) -> list[Tensor]:
        if len(members) <= size:
            return [members]
        own = places[members]
        members = members[own[:, (own.amax(0) - own.amin(0)).argmax()].argsort(stable=True)]
        middle = math.ceil(len(members) / size) // 2 * size
        return ordered(members[:middle]) + ordered(members[middle:])

    return torch.cat(ordered(torch.arange(len(places), device="cpu")))


def block_size(tokens: int) -> int:
    """What the kernels are fastest with, unless that leaves too few blocks to choose from."""
    if ops.default_backend("attention") in ("cuda", "hip", "hopper"):
        return 128
    return next((size for size in (128, 64, 32) if tokens >= 16 * size), 16)


class SparseAttention:
    """For one sequence. The result does not depend on how its tokens and heads are spread over ranks."""

    def __init__(self, sequence: TokenSequence, kind: str, sparsity: float, device: torch.device) -> None:
        assert sequence.grid is not None
        self.is_dense = False  # as it is for a request's first steps
        self._precision = sequence.precision
        count = math.prod(sequence.grid.shape)
        start = sum(sequence.lengths[: sequence.grid.segment])
        self._size = size = block_size(count)
        places = torch.ones(sequence.grid.shape, device="cpu").nonzero()
        tiled = tile_order(places, size)
        everything = torch.arange(sum(sequence.lengths), device="cpu")
        wanted = torch.cat((start + tiled, everything[:start], everything[start + count :]))
        order = sequence.order().argsort()[wanted]
        self._order = order.to(device)
        self._back = order.argsort().to(device)
        self._blocks = math.ceil(len(wanted) / size)
        self._tiles = self._blocks if len(wanted) == count else count // size
        self._kept = min(max(math.ceil((1 - sparsity) * self._tiles - 1e-9), 1), self._tiles)
        self._window: Tensor | None = None
        if kind == "tile" or not self._tiles:
            centres = self._pooled(places[tiled].double()[None, :, None])[0, 0]
            offsets = (centres[:, None] - centres).abs()
            # The nearest tiles form a box, which at an edge moves inwards and keeps its size.
            self._window = self._mask(-offsets.amax(2) - 1e-3 * offsets.norm(dim=2))[None, None].to(device)

    def _pooled(self, x: Tensor) -> Tensor:
        """[B, H, tiles, D]: each tile's mean."""
        whole = min(x.shape[1] // self._size, self._tiles)
        exact = torch.promote_types(x.dtype, torch.float32)
        means = [x[:, : whole * self._size].unflatten(1, (whole, self._size)).mean(2, dtype=exact)]
        if whole < self._tiles:
            means.append(x[:, whole * self._size :].mean(1, keepdim=True, dtype=exact))
        return torch.cat(means, 1).transpose(1, 2)

    def _mask(self, scores: Tensor) -> Tensor:
        """Each tile attends to itself and to the others that score highest."""
        scores.diagonal(0, -2, -1).fill_(math.inf)
        mask = scores.new_ones(*scores.shape[:-2], self._blocks, self._blocks, dtype=torch.bool)
        tiles = mask[..., : self._tiles, : self._tiles].fill_(False)
        tiles.scatter_(-1, scores.topk(self._kept).indices, True)
        return mask

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, spare: Tensor | None = None) -> Tensor:
        if self.is_dense:
            return dense_attention(q, k, v, spare, self._precision)
        q, k, v = (t.index_select(1, self._order) for t in (q, k, v))
        mask = self._mask(self._pooled(q) @ self._pooled(k).mT) if self._window is None else self._window
        ordered = ops.attention(
            q, k, v, block_mask=mask, block_size=self._size, precision=self._precision, out=q, spare=True
        )
        del k, v
        return ordered.index_select(1, self._back)
