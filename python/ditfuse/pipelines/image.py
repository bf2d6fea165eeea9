"""What the picture families share."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from ..errors import InputError, note
from ..options import SamplingOptions, label
from ..runtime.request import Request
from ..runtime.schedulers import even_sigmas, make_scheduler, shift_for_size
from .editing import EditingFamily


def image_defaults(steps: int, guidance: float, negative: str = "", **more: Any) -> SamplingOptions:
    return SamplingOptions(negative, 1024, 1024, 1, 24, steps, guidance, **more)


class ImageFamily(EditingFamily):
    fp16_works = False

    def set_sizes(self, patch: int, token_channels: int) -> None:
        """The DiT takes `patch` x `patch` latents as a token of so many channels."""
        vae = self.vae.model
        self.require_fit(latent=(token_channels, patch**2 * vae.channels))
        self.token_side = side = patch * vae.stride
        self.size_rules = {"height": (side, side), "width": (side, side), "num_frames": (1, 0)}

    def latent_shapes(self, options: SamplingOptions) -> dict[str, tuple[int, ...]]:
        vae = self.vae.model
        return {"visual": (1, vae.channels, options.height // vae.stride, options.width // vae.stride)}

    def token_count(self, options: SamplingOptions) -> int:
        return options.height * options.width // self.token_side**2

    def shift(self, options: SamplingOptions) -> float:
        return shift_for_size(self.scheduler_config, self.token_count(options))

    def sigmas(self, options: SamplingOptions) -> np.ndarray:
        return even_sigmas(options.num_inference_steps)

    def scheduler(self, options: SamplingOptions) -> Any:
        return make_scheduler(self.scheduler_config, options, self.shift(options), self.sigmas(options))

    def with_synonym(self, request: Request, given: Collection[str], synonym: str) -> Request:
        """Where another option is this model's guidance_scale."""
        if synonym not in given:
            return request
        scale = getattr(request.options, synonym)
        if "guidance_scale" in given and request.options.guidance_scale != scale:
            raise InputError(f"for {self.model_id}, {label(synonym)} and --guidance-scale are the same; give one")
        return request._replace(options=dataclasses.replace(request.options, guidance_scale=scale))

    def note_unused_guidance(self, options: SamplingOptions) -> None:
        if options.guidance_scale > 1:
            note(f"{self.model_id} is distilled to need no guidance, and --guidance-scale has no effect on it")
