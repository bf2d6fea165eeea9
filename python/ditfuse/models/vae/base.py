"""What every VAE offers: encoding and decoding a latent frame at a time, and in tiles if need be."""

import abc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..loading import LoadSpec

# What a causal decoder remembers: each convolution's last two input frames, or its only one so far.
History = dict[nn.Module, Tensor]


class VAE(nn.Module, abc.ABC):
    """Latents are [C, T, H, W] on the DiT's scale, and pixels [3, T, H, W] from -1 to 1."""

    load_spec: LoadSpec
    channels: int
    stride: int  # pixels along a latent's side
    time_stride = 1  # frames for each latent frame but the first
    tile_pixels: int
    has_variance = True

    def __init__(self, built: Any) -> None:
        super().__init__()
        self.config: Any = built.config
        self.encoder: Any = built.encoder
        self.decoder: Any = built.decoder
        self.quant_conv: Any = getattr(built, "quant_conv", None)
        self.post_quant_conv: Any = getattr(built, "post_quant_conv", None)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.decoder.parameters()).dtype

    @property
    def encoder_dtype(self) -> torch.dtype:
        return next(self.encoder.parameters()).dtype

    @abc.abstractmethod
    def encode_tile(self, image: Tensor, frames: int, last: Tensor | None) -> Iterator[Tensor]:
        """Both halves of `posterior`, as [2 C, 1, H, W], for each latent frame in turn."""

    @abc.abstractmethod
    def decode_tile(self, latents: Tensor, history: History) -> Iterator[Tensor]:
        """The pixels of each latent frame. An empty history starts a video."""

    @abc.abstractmethod
    def encoding_values(self, pixels: int, frames: int) -> int:
        """How many values of its dtype are alive at the peak, for frames of so many pixels."""

    @abc.abstractmethod
    def decoding_values(self, pixels: int, frames: int) -> int:
        """The same for decoding. Neither grows with the length."""

    def history_values(self, pixels: int) -> int:
        """How many of those a decoder keeps between the parts of a video."""
        return 0

    def frame_count(self, latent_frames: int, at_start: bool = True) -> int:
        return latent_frames * self.time_stride - (self.time_stride - 1) * at_start

    def encode(self, image: Tensor, frames: int, tiled: bool, last: Tensor | None = None) -> Tensor:
        """The latents of a clip that is the image, [3, H, W], and then grey, but for any `last` frame."""
        return self.posterior(image, frames, tiled, last)[0]

    def posterior(self, image: Tensor, frames: int, tiled: bool, last: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Those latents, and the ones a standard deviation above them. A draw lies on the line through the two."""

        def encode_area(rows: range, columns: range) -> Iterator[Tensor]:
            area = _area(rows, columns, self.stride)
            return self.encode_tile(image[area], frames, None if last is None else last[area])

        size = [side // self.stride for side in image.shape[1:]]
        mean, upper = torch.cat(list(self._in_tiles(encode_area, size, 1, tiled)), 1).to(image.device).chunk(2)
        return mean, upper

    def decode(self, latents: Tensor, histories: dict[Any, History] | None, tiled: bool) -> Iterator[Tensor]:
        """The pixels of each latent frame. A video that comes in several parts keeps its `histories` between them."""

        def decode_area(rows: range, columns: range) -> Iterator[Tensor]:
            history = {} if histories is None else histories.setdefault((rows, columns), {})
            return self.decode_tile(latents[_area(rows, columns, 1)], history)

        return self._in_tiles(decode_area, list(latents.shape[2:]), self.stride, tiled)

    def _in_tiles(
        self, run: Callable[[range, range], Iterator[Tensor]], size: list[int], scale: int, tiled: bool
    ) -> Iterator[Tensor]:
        """`run` takes rows and columns of latents, out of `size`, and its results are `scale` times as large.

        Each tile goes through all the frames before the next starts, so only one tile's history is alive.
        """
        tile = max(self.tile_pixels // self.stride, 4)
        if not tiled or max(size) <= tile:
            yield from run(range(size[0]), range(size[1]))
            return
        overlap = tile // 4
        spans = [[range(n)[at : at + tile] for at in range(0, max(n - overlap, 1), tile - overlap)] for n in size]
        total = torch.zeros(size[0] * scale, size[1] * scale, dtype=torch.float32, device="cpu")
        sums: list[Tensor] = []
        for rows, columns in itertools.product(*spans):
            weight = torch.outer(*(_feather(len(span) * scale, overlap * scale) for span in (rows, columns)))
            area = _area(rows, columns, scale)
            total[area] += weight
            for number, result in enumerate(run(rows, columns)):
                if number == len(sums):
                    sums.append(total.new_zeros(*result.shape[:2], *total.shape))
                sums[number][area] += result.cpu() * weight
        while sums:
            yield sums.pop(0).div_(total)


def mean_and_upper(moments: Tensor) -> Tensor:
    """[2, C, ...] from an encoder's [1, 2 C, ...], which are means and then the logarithms of variances."""
    mean, log_variance = moments.float().chunk(2, 1)
    return torch.cat((mean, mean + (0.5 * log_variance.clamp(-30, 20)).exp()))


def _area(rows: range, columns: range, scale: int) -> tuple[Any, ...]:
    return ..., slice(rows.start * scale, rows.stop * scale), slice(columns.start * scale, columns.stop * scale)


def _feather(size: int, margin: int) -> Tensor:
    rising = (torch.arange(size, dtype=torch.float32, device="cpu") + 0.5) / margin
    return torch.minimum(rising, rising.flip(0)).clamp_(max=1)
