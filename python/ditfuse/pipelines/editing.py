"""A picture family that is given images: to start from, to keep outside a mask, or to refer to."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError, note
from ..options import MAX_SIDE, SamplingOptions, label
from ..runtime.family import Family, Sampled, Sampler, Source, Step
from ..runtime.request import Request, size_following
from ..runtime.weights import WeightStore
from .image_sizes import USUAL_AREA, Size, floored, resized, within_area

IMAGE_OPTIONS = ("image_path", "strength", "mask_path")
REFERENCE_OPTIONS = (*IMAGE_OPTIONS, "reference_area")
MOST_REFERENCES = 10
_MOST_ASPECT = 50


class Encoded(NamedTuple):
    references: list[Tensor]  # but for the image that is redrawn
    posterior: tuple[Tensor, Tensor] | None = None  # of that image; see `VAE.posterior`
    mask: Tensor | None = None


class EditingFamily(Family):
    """With a strength, the first image is redrawn. A model with REFERENCE_OPTIONS also attends to every image."""

    token_side: int  # in pixels
    # These follow each family's pipelines in diffusers.
    usual_strength = 0.6
    usual_masked_strength = 0.6
    samples_posterior = True  # Otherwise the image to redraw is its mean.
    mask_interpolation = "nearest"

    @property
    def takes_references(self) -> bool:
        return "reference_area" in self.own_options

    def reference_size(self, size: Size, area: int | None) -> Size:
        """What an image of this size is scaled to. `area` is the request's reference_area."""
        raise NotImplementedError

    def fit_reference(self, image: Image.Image, size: Size, area: int | None) -> Image.Image:
        return resized(image, size)

    def fit_source(self, image: Image.Image, size: Size) -> Image.Image:
        return resized(image, size)

    def main_image(self, request: Request) -> Image.Image:
        """The one whose shape the output takes."""
        return request.images[0]

    def output_size(self, size: Size, area: int | None) -> Size:
        """For a main image of this size, where the request names neither side."""
        if self.takes_references:
            return self.reference_size(size, area)
        # A picture that was made here keeps its size, and a photo comes down to one that the model knows.
        return floored(size if math.prod(size) <= 2 * USUAL_AREA else within_area(size, USUAL_AREA), self.token_side)

    # Checking a request

    def resolve(self, request: Request, given: Collection[str]) -> Request:
        if not request.images:
            if self.needs_image:
                raise InputError(f"{self.model_id} edits an image; give one as image_path (--image-path)")
            if "image_path" in given:
                raise InputError("image_path (--image-path) is an empty list; leave it out to start from noise")
            for name in filter(given.__contains__, REFERENCE_OPTIONS):
                raise InputError(f"{name} ({label(name)}) needs an image; give one as image_path (--image-path)")
            return request
        for image in request.images:
            if max(image.size) > _MOST_ASPECT * min(image.size):
                size = f"{image.width} x {image.height}"
                raise InputError(f"image_path (--image-path) is {size}; the limit is {_MOST_ASPECT} to 1")
        request = _with(request, strength=self._strength(request))
        main = self.main_image(request)
        if "width" in given or "height" in given:
            request = _with(request, **size_following(main, request.options, given, self.size_rules))
            if request.options.strength is not None:
                _note_stretching(main, request.options, 0.05)
            return request
        width, height = self.output_size(main.size, request.options.reference_area)
        request = _with(request, width=min(width, MAX_SIDE), height=min(height, MAX_SIDE))
        _note_stretching(main, request.options, 0.1)  # Kontext's sizes lie up to 8% from an ordinary photo's shape.
        return request

    def _strength(self, request: Request) -> float | None:
        strength = request.options.strength
        if strength is None and (request.mask or not self.takes_references):
            strength = self.usual_masked_strength if request.mask else self.usual_strength
            note(f"the image is redrawn with --strength {strength:g}; less keeps more of it, and 1 keeps nothing")
        return strength

    def reference_sizes(self, request: Request) -> list[Size]:
        if not self.takes_references:
            return []
        options = request.options
        sizes = [self.reference_size(image.size, options.reference_area) for image in request.images]
        return sizes if options.strength is None else [(options.width, options.height), *sizes[1:]]

    def extra_tokens(self, request: Request) -> int:
        return sum(map(math.prod, self.reference_sizes(request))) // self.token_side**2

    # Encoding and sampling

    def encode_images(self, weights: WeightStore, request: Request, tiled: bool) -> Encoded:
        options = request.options
        (vae,) = weights.use(self.vae)

        def posterior(image: Image.Image) -> tuple[Tensor, Tensor]:
            mean, upper = (latents.transpose(0, 1) for latents in vae.posterior(self.pixels_of(image), 1, tiled))
            return mean, upper

        references = list(zip(request.images, self.reference_sizes(request), strict=False))
        others = references if options.strength is None else references[1:]
        encoded = Encoded([posterior(self.fit_reference(*other, options.reference_area))[0] for other in others])
        if options.strength is None:
            return encoded
        source = self.fit_source(request.images[0], (options.width, options.height))
        mask = self._latent_mask(request.mask, options) if request.mask else None
        return encoded._replace(posterior=posterior(source), mask=mask)

    def _latent_mask(self, mask: Image.Image, options: SamplingOptions) -> Tensor:
        redrawn = torch.from_numpy(np.array(resized(mask, (options.width, options.height))) >= 128)
        size = self.latent_shapes(options)["visual"][2:]
        latent = torch.nn.functional.interpolate(redrawn[None, None].float(), size, mode=self.mask_interpolation)
        if not latent.any():
            note(f"the mask is finer than the latents, which are {self.vae.model.stride} pixels wide; nothing changes")
        return latent

    def conds(self, sampler: Sampler, references: Sequence[Tensor] = ()) -> list[Any]:
        return [self.cond(sampler.text(text), references, sampler.options) for text in self.branch_prompts(sampler)]

    def sample(self, sampler: Sampler) -> Iterator[Step | Sampled]:
        encoded: Encoded = sampler.image or Encoded([])
        references = encoded.references
        source = None
        if encoded.posterior:
            mean, upper = encoded.posterior
            draws = self.samples_posterior and self.vae.model.has_variance
            latents = mean.lerp(upper, sampler.noise(mean.shape)) if draws else mean
            source = Source(latents, encoded.mask)
            references = [source.latents, *references] if self.takes_references else []
        noise = sampler.starting_noise(sampler.noise(self.latent_shapes(sampler.options)["visual"]))
        yield Sampled((yield from sampler.denoise({"visual": noise}, self.conds(sampler, references), source)))


def _with(request: Request, **changes: Any) -> Request:
    return request._replace(options=dataclasses.replace(request.options, **changes))


def _note_stretching(image: Image.Image, options: SamplingOptions, tolerance: float) -> None:
    width, height = image.size
    if abs(math.log(width / height * options.height / options.width)) > tolerance:
        note(f"the image is {width} x {height}, and is stretched to {options.width} x {options.height}")
