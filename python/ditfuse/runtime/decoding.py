"""From one output's latents to its frames. Running out of memory costs first time, then exactness, and never work."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import RunError, first_line, is_out_of_memory, note
from .component import ComponentSpec
from .weights import WeightStore


class Decoder:
    """A video's latents may come in several parts, in order."""

    def __init__(self, weights: WeightStore, vae: ComponentSpec, tiled: bool) -> None:
        self.tiled = tiled
        self.started = False
        self._weights = weights
        self._vae = vae
        self._histories: dict[Any, Any] | None = None

    def frames(self, latents: Tensor, final: bool = True) -> Iterator[np.ndarray]:
        """uint8 [T, H, W, 3] for each latent frame. Raises MemoryError when every remedy has failed."""
        delivered = 0
        # A decoder that has started cannot go back, since its history has moved on.
        remedies = [] if self.started else [self._unload_others] if self.tiled else [self._unload_others, self._tile]
        while True:
            try:
                for frames in self._attempt(latents, final, delivered):
                    delivered += 1
                    yield frames
                self.started = True
                return
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                reason = first_line(error)  # Leaving the handler frees what its traceback held.
            if not remedies:
                raise MemoryError(reason)
            self._histories = None
            remedies.pop(0)()

    def _attempt(self, latents: Tensor, final: bool, delivered: int) -> Iterator[np.ndarray]:
        if not self.started:
            self._histories = None if final else {}
        clip = latents[0].view(latents.shape[1], -1, *latents.shape[-2:]).to(self._weights.device)
        pixels = itertools.islice(self._vae.model.decode(clip, self._histories, self.tiled), delivered, None)
        for _ in range(clip.shape[1] - delivered):
            self._weights.use(self._vae)  # Another request may have sent it away since the last frames.
            yield to_levels(next(pixels))

    def _unload_others(self) -> None:
        self._weights.unload_all_but(self._vae)

    def _tile(self) -> None:
        note("decoding ran out of memory, so it goes on in tiles, which changes the pixels slightly")
        self.tiled = True


def to_levels(pixels: Tensor) -> np.ndarray:
    if pixels.isnan().any():
        raise RunError("the VAE turned finite latents into NaN: a weight is damaged, or its precision is too narrow")
    levels = pixels.float().mul(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
    return levels.permute(1, 2, 3, 0).contiguous().cpu().numpy()
