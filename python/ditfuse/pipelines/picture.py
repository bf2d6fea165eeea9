"""What the text-to-image families share."""

import abc
import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ..errors import DitfuseWarning, InputError
from ..runtime import decoding
from ..runtime.denoise import Predictor, extrapolated
from ..runtime.family import Conditions
from ..runtime.options import SamplingOptions, label
from ..runtime.passes import Pass, Passes
from ..runtime.pipeline import Pipeline
from ..runtime.schedulers import make_scheduler, shift_for_size


def picture_defaults(steps: int, guidance: float, negative: str = "", side: int = 1024, **more: Any) -> SamplingOptions:
    return SamplingOptions(negative, side, side, 1, 24, steps, guidance, **more)


class PicturePipeline(Pipeline):
    """A token is 2 x 2 of the VAE's latents."""

    fp16_works = False

    def set_sizes(self, latent_channels: int) -> None:
        self._channels, self._stride = latent_channels, decoding.stride(self.vae.outline)
        self.size_rules = {"height": (2 * self._stride,) * 2, "width": (2 * self._stride,) * 2, "num_frames": (1, 0)}

    def latent_shape(self, options: SamplingOptions) -> tuple[int, ...]:
        return 1, self._channels, options.height // self._stride, options.width // self._stride

    def token_count(self, options: SamplingOptions) -> int:
        return options.height * options.width // (2 * self._stride) ** 2

    def shift(self, options: SamplingOptions) -> float:
        return shift_for_size(self.scheduler_config, self.token_count(options))

    def scheduler(self, options: SamplingOptions) -> Any:
        return make_scheduler(
            self.scheduler_config, options.num_inference_steps, options.flow_shift, self.shift(options)
        )

    @abc.abstractmethod
    def text(self, encoded: Any, options: SamplingOptions) -> Any:
        """The DiT's form of one prompt's encoding."""

    def combine(self, towards: Tensor, away: Tensor, options: SamplingOptions) -> Tensor:
        return extrapolated(towards, away, options.guidance_scale)

    def predictor(self, conditions: Conditions, options: SamplingOptions) -> Predictor:
        shape, passes = self.latent_shape(options), Passes(self, options, [self.dit], conditions.negative is not None)

        def branch(encoded: Any) -> Pass:
            text = self.text(encoded, options)
            layout = self.dit.outline.layout(shape, text.states.shape[1], self.device, passes.split)
            return lambda dits, latents, timestep, shortcuts: dits[0](latents, timestep, text, layout, shortcuts)

        negative = None if conditions.negative is None else branch(conditions.negative)
        return passes.predictor(branch(conditions.positive), negative, lambda a, b: self.combine(a, b, options))

    def vae_input(self, latents: Tensor) -> Tensor:
        config = self.vae.outline.config
        return latents / config.scaling_factor + (config.shift_factor or 0)

    def with_synonym(self, options: SamplingOptions, given: Collection[str], synonym: str) -> SamplingOptions:
        """Where another option is this model's guidance_scale."""
        if synonym not in given:
            return options
        if "guidance_scale" in given and options.guidance_scale != getattr(options, synonym):
            raise InputError(f"for {self.model_id}, {label(synonym)} and --guidance-scale are the same; give one")
        return dataclasses.replace(options, guidance_scale=getattr(options, synonym))

    def note_unused_guidance(self, options: SamplingOptions) -> None:
        if options.guidance_scale > 1:
            message = f"{self.model_id} is distilled to need no guidance, and --guidance-scale has no effect on it"
            warnings.warn(message, DitfuseWarning, 2)
