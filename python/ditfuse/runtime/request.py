"""A request, and its options checked against one model's rules before any weights are needed."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..errors import InputError, note
from ..io import images as image_files
from ..options import (
    MAX_SIDE,
    ApproximateOptions,
    CommonOptions,
    SamplingOptions,
    label,
    option_names,
    parse_options,
)
from .trace import TraceRequest

TEACACHE_THRESHOLD = 0.1
SPARSITY = 0.5
# For height, width and num_frames: valid values are first, first + step, ... A step of 0 allows only the first.
SizeRules = Mapping[str, tuple[int, int]]


class Saved(NamedTuple):
    """Latents to decode with no sampling, and what was saved with them."""

    latents: torch.Tensor
    audio: np.ndarray | None
    settings: dict[str, Any]


class Request(NamedTuple):
    """Prompts, images and options that have passed every check."""

    prompts: list[str]
    options: SamplingOptions
    images: tuple[Image.Image, ...] = ()  # upright RGB, at their own sizes; any last frame comes last
    saved: Saved | None = None
    trace: TraceRequest | None = None
    for_every_rank: bool = True  # Otherwise only rank 0 gets the frames.
    noise: torch.Tensor | None = None  # the caller's starting latents, a row for each output in turn
    mask: Image.Image | None = None  # grey, of the first image's shape, and white where that is redrawn
    call: Any = None  # for a diffusers pipeline: its class, and the arguments that the options come to
    is_size_open: bool = False  # Then that pipeline chooses as it runs, and the options' size is only a guess.
    seeds: tuple[int, ...] = ()  # if the caller listed them, one for each output in turn

    def options_of(self, number: int) -> SamplingOptions:
        """With that output's seed."""
        counted = self.options.seed + number % self.options.num_outputs_per_prompt
        return dataclasses.replace(self.options, seed=self.seeds[number % len(self.seeds)] if self.seeds else counted)


def with_seeds(request: Request, seeds: tuple[int, ...]) -> Request:
    each = request.options.num_outputs_per_prompt
    counts = sorted({each, each * len(request.prompts)})
    if len(seeds) not in counts:
        needed = " or ".join(map(str, counts))
        raise InputError(
            f"seed (--seed) lists {len(seeds)}; with --num-outputs-per-prompt {each}, a list needs {needed}"
        )
    return request._replace(seeds=seeds)


def parse_request(
    defaults: SamplingOptions,
    given: Mapping[str, Any],
    model: str,
    own_options: Collection[str],
    rules: SizeRules,
    max_images: int,
) -> Request:
    """One with no prompts yet. `own_options` are those that the model has, besides the common ones."""
    options = parse_options(defaults, given)
    supported = {*option_names(CommonOptions), *option_names(ApproximateOptions), *own_options}
    for name in option_names(SamplingOptions):
        asked = given.get(name) is not None and (name != "cfg_normalization" or options.cfg_normalization)
        if asked and name not in supported:
            raise InputError(f"{name} ({label(name)}) is not supported by {model}, which has no use for it")
    request = _with_images(options, model, max_images)
    options = request.options
    if options.sigmas:
        options = _following_sigmas(options, given)
    if request.images:
        named = [name for name in given if given[name] is not None]
        options = dataclasses.replace(options, **size_following(request.images[0], options, named, rules))
    for name, rule in rules.items():
        _check_size(name, getattr(options, name), rule, model)
    return request._replace(options=options)


def _with_images(options: SamplingOptions, model: str, max_images: int) -> Request:
    """Reads the images and the mask, and leaves their descriptions in the options."""
    sources = options.image_path or ()
    if len(sources) > max_images:
        raise InputError(f"image_path (--image-path) names {len(sources)} images; {model} takes {max_images}")
    images = tuple(map(image_files.load, sources))
    names = [image_files.describe(source) for source in sources]
    described: dict[str, Any] = {"image_path": names if len(names) > 1 else next(iter(names), None)}
    mask = None
    if options.mask_path is not None and images:
        mask = image_files.load_mask(options.mask_path, images[0].size)
        described["mask_path"] = image_files.describe(options.mask_path)
    if options.last_image_path is not None:
        images += (image_files.load(options.last_image_path),)
        described["last_image_path"] = image_files.describe(options.last_image_path)
    return Request([], dataclasses.replace(options, **described), images, mask=mask)


def _following_sigmas(options: SamplingOptions, given: Mapping[str, Any]) -> SamplingOptions:
    sigmas = tuple(filter(None, options.sigmas or ()))
    if given.get("num_inference_steps") is not None and options.num_inference_steps != len(sigmas):
        raise InputError(f"--sigmas lists {len(sigmas)} steps, and --num-inference-steps {options.num_inference_steps}")
    # ComfyUI's lists end in 0, and have been shifted already.
    if sigmas != options.sigmas and given.get("flow_shift") is None:
        note("--sigmas are shifted like the model's own; with --flow-shift 1 they are used as they are")
    return dataclasses.replace(options, sigmas=sigmas, num_inference_steps=len(sigmas))


def _check_size(name: str, value: int, rule: tuple[int, int], model: str) -> None:
    first, step = rule
    if step == 0 and value != first:
        raise InputError(f"{name} ({label(name)}) is {value}; {model} takes only {first}")
    if step and (value < first or (value - first) % step):
        below = value - (value - first) % step
        nearest = " or ".join(str(n) for n in (below, below + step) if n >= first) or str(first)
        valid = f"{first}, {first + step}, {first + 2 * step}, ..."
        raise InputError(f"{name} ({label(name)}) is {value}; this model takes {valid} (nearest: {nearest})")


def nearest_valid(value: float, rule: tuple[int, int], limit: int) -> int:
    first, step = rule
    return first + step * min(max(round((value - first) / step), 0), (limit - first) // step) if step else first


def size_following(
    image: Image.Image, options: SamplingOptions, given: Collection[str], rules: SizeRules
) -> dict[str, Any]:
    """The sides that were not given, from the image's shape: with neither, at the model's usual area."""
    aspect = image.width / image.height
    open_sides = [side for side in ("width", "height") if side not in given]
    ideal = {"width": options.height * aspect, "height": options.width / aspect}
    if len(open_sides) == 2:
        area = options.width * options.height
        ideal = {"width": math.sqrt(area * aspect), "height": math.sqrt(area / aspect)}
    return {side: nearest_valid(ideal[side], rules[side], MAX_SIDE) for side in open_sides}


def inherit_approximations(engine: ApproximateOptions, given: Mapping[str, Any]) -> dict[str, Any]:
    """The request's options, with the pipeline's approximations for whatever they leave open."""
    own = {name: value for name, value in given.items() if value is not None}
    names = ["quantization", "attention_precision"]
    if not own.keys() & {"step_cache", "enable_teacache"}:
        names += ["step_cache", "enable_teacache"]
    if str(own.get("sparse_attention")).lower() not in ("off", "false"):
        names += ["sparse_attention", "sparsity", "dense_steps"]
    return {**given, **{name: getattr(engine, name) for name in names if name not in own}}


def resolve_approximations(options: SamplingOptions) -> SamplingOptions:
    """The options with None for whatever is off, and a value for all that is on."""
    threshold = options.step_cache
    if options.enable_teacache:
        threshold = TEACACHE_THRESHOLD if threshold is None else threshold
        note(f"--enable-teacache selects ditfuse's own step cache, as --step-cache {threshold:g} does")
    sparse: dict[str, Any] = {"sparsity": SPARSITY, "dense_steps": (options.num_inference_steps or 0) // 5}
    chosen = {name: getattr(options, name) for name in sparse if getattr(options, name) is not None}
    if options.sparse_attention in (None, "off"):
        if chosen:
            raise InputError(f"{min(chosen)} ({label(min(chosen))}) needs sparse_attention (--sparse-attention)")
        sparse = dict.fromkeys((*sparse, "sparse_attention"))
    changes = {"step_cache": threshold or None, "enable_teacache": None}
    changes |= {name: None for name in ("quantization", "attention_precision") if getattr(options, name) == "off"}
    return dataclasses.replace(options, **{**sparse, **chosen, **changes})
