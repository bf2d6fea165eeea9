"""Which of a pipeline's arguments each of our options becomes."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ...errors import InputError, suggestion
from ...io import images as image_files
from ...options import SamplingOptions, label
from ...runtime.request import Request
from .blueprints import Task

_SAME = """negative_prompt height width num_inference_steps guidance_scale guidance_scale_2 guidance_rescale sigmas
    true_cfg_scale cfg_normalization strength max_sequence_length latents"""
# For each option, the arguments that mean the same. The first that a pipeline has is taken.
NAMES: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in _SAME.split()},
    "num_frames": ("num_frames", "frames", "video_length"),
    "fps": ("fps", "frame_rate"),
    "image_path": ("image",),
    "mask_path": ("mask_image",),
    "last_image_path": ("last_image",),
    "embedded_cfg_scale": ("distilled_guidance_scale",),
}
GUIDER_OPTIONS = ("guidance_scale", "guidance_rescale")
# These would break the promises about seeds and outputs.
_RESERVED = {
    "prompt": "give it as the prompt",
    "generator": "use --seed and --generator-device",
    "num_images_per_prompt": "use --num-outputs-per-prompt",
    "num_videos_per_prompt": "use --num-outputs-per-prompt",
    "output_type": "an output is always frames",
    "return_dict": "an output is always frames",
}


class Call(NamedTuple):
    task: Task
    arguments: dict[str, Any]  # but for the prompt and the generator
    changes: dict[str, dict[str, Any]]  # to the configs of the guider and the scheduler
    named: frozenset[str]  # the options that were given

    def parts_for_one_output(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        """With schedulers and guiders of its own, since they remember the steps that they have seen."""
        own = {name: part for name, part in parts.items() if name in self.task.parts}
        return own | {name: copy.deepcopy(own[name]) for name in own if name.endswith(("scheduler", "guider"))}

    def configure(self, pipe: Any) -> None:
        for name, changes in self.changes.items():
            part = getattr(pipe, name)
            setattr(pipe, name, type(part).from_config(part.config, **changes))


def argument_for(option: str, arguments: Collection[str]) -> str | None:
    return next((name for name in NAMES.get(option, ()) if name in arguments), None)


def values_of(request: Request, named: Collection[str]) -> dict[str, Any]:
    """Each given option's value, in the form that diffusers takes."""
    options = request.options
    values = {name: getattr(options, name) for name in named if name in NAMES and hasattr(options, name)}
    images = list(request.images)
    if "last_image_path" in values:
        values["last_image_path"] = images.pop()
    if images:
        values["image_path"] = images if len(images) > 1 else images[0]
    if "mask_path" in values:
        values["mask_path"] = request.mask and request.mask.resize(images[0].size)
    if "sigmas" in values:
        values["sigmas"] = list(values["sigmas"])
    return values


def extra_arguments(options: SamplingOptions) -> dict[str, Any]:
    """JSON has no pictures, so one is given as its path."""
    extra = dict(options.diffusers_kwargs or {})
    for name, value in extra.items():
        if name in _RESERVED:
            raise InputError(f"diffusers_kwargs ({label('diffusers_kwargs')}) cannot set {name}; {_RESERVED[name]}")
        paths = value if isinstance(value, list) else [value]
        if name.endswith(("image", "images")) and paths and all(isinstance(path, str) for path in paths):
            extra[name] = list(map(image_files.load, paths)) if paths is value else image_files.load(value)
    return extra


def check_extra(extra: Collection[str], ours: Mapping[str, str], task: Task) -> None:
    """`ours` gives the option that has set each argument."""
    flag = f"diffusers_kwargs ({label('diffusers_kwargs')})"
    for name in extra:
        if name not in task.defaults:
            known = task.defaults.keys() - _RESERVED.keys()
            raise InputError(f"{flag} has {name!r}, which {task.kind.__name__} does not take{suggestion(name, known)}")
        if name in ours:
            raise InputError(f"{flag} has {name!r}, which {label(ours[name])} sets too; give one of them")


def shift_changes(scheduler: Any, shift: float | None) -> dict[str, Any] | None:
    """A shift that is asked for is the whole of the warp, as it is for our own families."""
    config = getattr(scheduler, "config", {})
    key = "flow_shift" if config.get("use_flow_sigmas") else "shift"
    plain = {"use_dynamic_shifting": False, "shift_terminal": None}
    return {key: shift} | {name: plain[name] for name in plain if name in config} if key in config else None
