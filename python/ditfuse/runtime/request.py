"""Checks a request whole, against one model's rules, before any weights are needed."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ..errors import InputError
from ..io import pictures
from .options import MAX_SIDE, ApproximateOptions, SamplingOptions, label, option_names, updated

# Every model has these. It names any others that it has.
_COMMON = "negative_prompt height width num_frames fps num_inference_steps guidance_scale flow_shift seed"
# For height, width and num_frames: valid values are first, first + step, ... A step of 0 allows only the first.
SizeRules = Mapping[str, tuple[int, int]]


class TraceRequest(NamedTuple):
    path: Path
    last_step: int | None  # -1 for every step; None for every stage


class Request(NamedTuple):
    """Prompts and options that have passed every check."""

    prompts: list[str]
    options: SamplingOptions
    picture: Image.Image | None = None  # already of the output's shape, but not of its size
    latents: torch.Tensor | None = None  # to be decoded, with no sampling
    audio: np.ndarray | None = None  # that goes with them, at the settings' sample_rate
    settings: Mapping[str, Any] | None = None  # that made those latents
    trace: TraceRequest | None = None


def checked_options(
    defaults: SamplingOptions, given: Mapping[str, Any], model: str, extras: Collection[str], rules: SizeRules
) -> tuple[SamplingOptions, Image.Image | None]:
    options, picture = updated(defaults, given), None
    for name in option_names(SamplingOptions):
        asked = given.get(name) is not None and (name != "cfg_normalization" or options.cfg_normalization)
        if asked and name not in (
            *_COMMON.split(),
            "num_outputs_per_prompt",
            *option_names(ApproximateOptions),
            *extras,
        ):
            raise InputError(f"{name} ({label(name)}) is not supported by {model}, which has no use for it")
    if options.image_path is not None:
        picture = pictures.load(options.image_path)
        size = _size_following(picture, options, given, rules)
        options = dataclasses.replace(options, image_path=pictures.describe(options.image_path), **size)
        picture = pictures.cropped(picture, options.width, options.height)
    for name, (first, step) in rules.items():
        value = getattr(options, name)
        if step == 0 and value != first:
            raise InputError(f"{name} ({label(name)}) is {value}; {model} takes only {first}")
        if step and (value < first or (value - first) % step):
            below = value - (value - first) % step
            nearest = " or ".join(str(n) for n in (below, below + step) if n >= first) or str(first)
            valid = f"{first}, {first + step}, {first + 2 * step}, ..."
            raise InputError(f"{name} ({label(name)}) is {value}; this model takes {valid} (nearest: {nearest})")
    return options, picture


def nearest_valid(value: float, rule: tuple[int, int], limit: int) -> int:
    first, step = rule
    return first + step * min(max(round((value - first) / step), 0), (limit - first) // step) if step else first


def _size_following(
    picture: Image.Image, options: SamplingOptions, given: Mapping[str, Any], rules: SizeRules
) -> dict[str, Any]:
    """The sides that were not given, from the picture's shape: with neither, at the model's usual area."""
    aspect, open_sides = picture.width / picture.height, [s for s in ("width", "height") if given.get(s) is None]
    ideal = {"width": options.height * aspect, "height": options.width / aspect}
    if len(open_sides) == 2:
        area = options.width * options.height
        ideal = {"width": math.sqrt(area * aspect), "height": math.sqrt(area / aspect)}
    return {side: nearest_valid(ideal[side], rules[side], MAX_SIDE) for side in open_sides}
