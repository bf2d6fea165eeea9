"""Turns a client's fields into a request that the pipeline has checked and that is within the server's limits."""

import math
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import notes_to
from ..io import media
from ..options import QUALITIES, ApproximateOptions, SamplingOptions, option_names, parse_options, parse_value
from ..options.parsers import choice, nonblank, number, text
from ..runtime.pipeline import Pipeline
from ..runtime.request import Request, nearest_valid
from .bodies import UPLOAD, refuse_unknown, uploaded_picture
from .errors import ApiError, collector, invalid, over_limit
from .options import ServeOptions

# All that is passed on to the pipeline. Other sampling options name files, so a new one stays out until it is listed.
COMMON = ("negative_prompt", "width", "height", "num_inference_steps", "guidance_scale", "flow_shift", "seed")
APPROXIMATE = tuple(option_names(ApproximateOptions))
TIMING = ("num_frames", "fps")
EXTRAS = (
    "guidance_scale_2",
    "boundary_ratio",
    "dmd_denoising_steps",
    "true_cfg_scale",
    "embedded_cfg_scale",
    "cfg_normalization",
)
_UNTIMED = (*COMMON, "scheduler", "sigmas", *EXTRAS)
SETTINGS = (*_UNTIMED, *TIMING)  # what a job records
# OpenAI's fields that choose nothing here, with the values that describe what happens anyway.
_FIXED = {
    "quality": choice("auto", "standard", "lossless"),
    "background": choice("auto", "opaque"),
    "stream": choice("false"),
    "user": text,
}
_SHARED: tuple[str, ...] = (
    "prompt",
    "model",
    "size",
    "n",
    "output_quality",
    "output_compression",
    UPLOAD,
    *_UNTIMED,
    *_FIXED,
)
_SHARED += APPROXIMATE
_KNOWN = {"video": (*_SHARED, *TIMING, "seconds"), "image": (*_SHARED, "response_format", "output_format")}
_RIVALS = (("size", "width"), ("size", "height"), ("seconds", "num_frames"), ("output_quality", "output_compression"))
_BOUNDED = (
    ("size", "pixels", ["width", "height"]),
    ("num_frames", "frames", ["num_frames"]),
    ("num_inference_steps", "steps", ["num_inference_steps"]),
)


class JobRequest(NamedTuple):
    request: Request
    format: str
    quality: int | None
    inline: bool  # whether the reply holds the pictures themselves
    notes: list[str]


class RequestParser:
    def __init__(self, pipeline: Pipeline, options: ServeOptions) -> None:
        self._pipeline = pipeline
        self._options = options
        usual = pipeline.defaults
        self.kind = "image" if usual.num_frames == 1 else "video"
        self.limits = {
            "prompt_chars": options.max_prompt_chars,
            "pixels": options.max_pixels or max(2048 * 2048, usual.width * usual.height),
            "frames": options.max_frames or max(241, usual.num_frames),
            "steps": options.max_steps,
            "outputs": options.max_outputs,
            "image_pixels": options.max_image_pixels,
            "body_bytes": options.max_body_mib << 20,
        }

    def abilities(self) -> dict[str, Any]:
        """What a client needs to build a form."""
        pipeline = self._pipeline
        names = [
            *COMMON,
            *TIMING * (self.kind == "video"),
            *(name for name in EXTRAS if name in pipeline.family.own_options),
        ]
        return {
            "makes": self.kind,
            "takes_image": "image_path" in pipeline.family.own_options,
            "defaults": {name: getattr(pipeline.defaults, name) for name in names},
            "size_rules": {
                name: {"first": first, "step": step} for name, (first, step) in pipeline.family.size_rules.items()
            },
            "limits": self.limits,
        }

    def check_model(self, name: Any) -> None:
        ours = self._pipeline.model_id
        if parse_value("model", text, name).lower() not in (
            ours.lower(),
            self._pipeline.family.checkpoint.source.lower(),
        ):
            raise ApiError(404, "model_not_found", f"this server runs {ours}, not {name[:60]!r}", "model")

    def checked(self, kind: str, fields: dict[str, Any]) -> JobRequest:
        self._check_names(kind, fields)

        def read(name: str, parse: Any, default: Any = None) -> Any:
            return parse_value(name, parse, fields[name]) if name in fields else default

        for name, parse in _FIXED.items():
            read(name, parse)
        for name, parse in (("prompt", nonblank), ("negative_prompt", text)):
            if isinstance(value := fields.get(name), str) and len(value) > self.limits["prompt_chars"]:
                raise over_limit(name, f"{name} has {len(value):,} characters", self.limits["prompt_chars"])
            read(name, parse)
        count = read("n", number(1, self.limits["outputs"] if kind == "image" else 1, whole=True), 1)
        ending = read("output_format", choice("png", "jpeg", "webp", jpg="jpeg"), "png" if kind == "image" else "mp4")
        named_quality = QUALITIES[read("output_quality", choice(*QUALITIES), "default")]
        quality = read("output_compression", number(0, 100, whole=True), named_quality)
        inline = read("response_format", choice("url", "b64_json")) == "b64_json"

        sampling = {name: fields[name] for name in (*SETTINGS, *APPROXIMATE) if name in fields}
        sampling |= read("size", _size, {}) | ({"num_frames": 1} if kind == "image" else {})
        parsed = parse_options(self._pipeline.defaults, sampling)
        self._check_limits(parsed, sampling)
        if seconds := read("seconds", number(0.001, 3600)):
            frames = nearest_valid(seconds * parsed.fps, self._pipeline.family.size_rules["num_frames"], sys.maxsize)
            if frames > self.limits["frames"]:
                raise over_limit("seconds", f"{seconds:g} seconds are {frames:,} frames", self.limits["frames"])
            sampling["num_frames"] = frames
        if UPLOAD in fields:
            sampling["image_path"] = uploaded_picture(fields[UPLOAD], self.limits["image_pixels"])
        noted: list[str] = []
        with notes_to(collector(noted)):
            request = self._pipeline.check([fields["prompt"]], num_outputs_per_prompt=count, **sampling)
        options = request.options
        self._check_limits(options, vars(options))  # A picture or a list of timesteps can imply them.
        media.check_destination(
            Path(self._options.output_path, f"0.{ending}"), options.num_frames, options.fps, quality
        )
        return JobRequest(request, ending, quality, inline, noted)

    def _check_names(self, kind: str, fields: dict[str, Any]) -> None:
        if kind == "video" and self.kind == "image":
            raise invalid("model", f"{self._pipeline.model_id} makes pictures; use /v1/images/generations")
        refuse_unknown(fields, _KNOWN[kind])
        if "prompt" not in fields:
            raise invalid("prompt", "prompt is required", "missing_required_parameter")
        if "model" in fields:
            self.check_model(fields["model"])
        for one, other in _RIVALS:
            if one in fields and other in fields:
                raise invalid(one, f"give either {one} or {other}")

    def _check_limits(self, options: SamplingOptions, known: Collection[str]) -> None:
        for param, unit, factors in _BOUNDED:
            value = math.prod(getattr(options, name) for name in factors if name in known)
            if value > self.limits[unit]:
                raise over_limit(param, f"{param} comes to {value:,} {unit}", self.limits[unit])


def _size(value: Any) -> dict[str, int]:
    if value == "auto":
        return {}
    if not isinstance(value, str) or not (sides := re.fullmatch("([0-9]{1,9})x([0-9]{1,9})", value)):
        raise ValueError("WIDTHxHEIGHT, such as 832x480, or auto")
    return {"width": int(sides[1]), "height": int(sides[2])}
