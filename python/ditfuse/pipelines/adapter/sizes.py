"""The sizes that a diffusers pipeline can make. Left to themselves, many round a size without a word."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from ...errors import InputError, note
from ...options import SamplingOptions, label
from ...runtime.request import SizeRules

NAMES = ("width", "height", "num_frames")
_STRIDES = ("canvas_multiple", "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor")
_FRAME_STRIDES = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")


def _first(owner: Any, names: Collection[str]) -> int:
    return next((value for name in names if type(value := getattr(owner, name, None)) is int), 1)


def rules_of(pipe: Any, arguments: Collection[str], makes_video: bool, usual_frames: int | None) -> SizeRules:
    """What a size must at least be. The pipeline may ask for more."""
    processor = getattr(getattr(pipe, "image_processor", None), "config", None)
    stride = max(_first(pipe, _STRIDES), _first(processor, ["vae_scale_factor"]))
    if spatial := getattr(pipe, "vae_scale_factor_spatial", None):  # CogVideoX would fail on half a patch.
        stride = max(
            stride, spatial * _first(getattr(getattr(pipe, "transformer", None), "config", None), ["patch_size"])
        )
    if "use_resolution_binning" in arguments:  # It makes the nearest size that it knows, and resizes that.
        stride = 1
    frames = (1, _first(pipe, _FRAME_STRIDES) if makes_video else 0)
    if hasattr(pipe, "vae_frames_per_chunk"):
        frames = (pipe.vae_latents_per_chunk, pipe.vae_frames_per_chunk)
    elif usual_frames and makes_video and (usual_frames - 1) % frames[1]:  # Its VAE does not take one frame first.
        frames = (1, 1)
    return {"width": (stride, stride), "height": (stride, stride), "num_frames": frames}


def guesses(rules: SizeRules) -> dict[str, int]:
    """For a pipeline that does not say. They serve only for limits, and are never passed to it."""
    first, step = rules["num_frames"]
    return {"width": 1024, "height": 1024, "num_frames": first + (120 // step * step if step else 0)}


def check_chosen(model: str, options: SamplingOptions, named: Collection[str], chosen: Mapping[str, int]) -> None:
    if changed := [name for name in chosen if name in named and chosen[name] != getattr(options, name)]:
        asked = " ".join(f"{label(name)} {getattr(options, name)}" for name in changed)
        made = " ".join(f"{label(name)} {chosen[name]}" for name in changed)
        raise InputError(f"{model} would change {asked} to {made}; ask for a size that it makes")


def note_other_shape(model: str, picture: tuple[int, int], chosen: Mapping[str, int]) -> None:
    """Many pipelines stretch a picture to their usual size."""
    width, height = chosen.get("width"), chosen.get("height")
    if width and height and not math.isclose(width / height, picture[0] / picture[1], rel_tol=0.1):
        note(
            f"{model} makes {width} x {height} from a picture of {picture[0]} x {picture[1]}; "
            "give --width and --height to keep its shape"
        )


def as_made(model: str, options: SamplingOptions, named: Collection[str], shape: tuple[int, ...]) -> SamplingOptions:
    """The options with the size of these frames. By now a refusal would only lose them."""
    made = {"num_frames": shape[0], "height": shape[1], "width": shape[2]}
    for name, value in made.items():
        if name in named and value != (asked := getattr(options, name)):
            note(f"{name} ({label(name)}) is {asked}, but {model} has made it {value}")
    return dataclasses.replace(options, **made)  # type: ignore[arg-type]
