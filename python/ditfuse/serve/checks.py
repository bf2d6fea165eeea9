"""Turns a client's fields into a job that the pipeline has checked and that is within the server's limits."""

import math
import secrets
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, note, notes_to
from ..io import media
from ..options import QUALITIES, SamplingOptions, parse_options
from ..runtime.pipeline import Pipeline
from ..runtime.request import Request, nearest_valid
from . import schemas, uploads
from .errors import collector, invalid, over_limit, translated
from .loras import LoraFile, LoraRegistry
from .model import ServedModel
from .record import Inputs, Job

# The operator's options that change a result, and the values with which they do.
_LOSSY = {
    "text_encoder_quantization": ("int8", "fp8"),
    "kv_cache_quant": ("nvfp4",),
    "attention_backend": ("sage",),
    "vae_tiling": (True,),
}


class JobRequest(NamedTuple):
    job: Job
    request: Request
    loras: tuple[LoraFile, ...] | None  # None for the server's
    inline: bool  # whether the reply holds the pictures themselves
    max_steps: int | None  # if a diffusers pipeline chooses its steps as it runs


class RequestChecker:
    def __init__(self, pipeline: Pipeline, model: ServedModel, loras: LoraRegistry, output_path: Path) -> None:
        self._pipeline = pipeline
        self._model = model
        self._loras = loras
        self._output_path = output_path
        self.bodies = schemas.job_bodies(model.limits)

    def checked(self, route: str, fields: dict[str, Any]) -> JobRequest:
        """`route` is video, image or edit."""
        image_field = "image" if route == "edit" else "input_reference"
        body = getattr(self.bodies, route)
        noted: list[str] = []
        try:
            with notes_to(collector(noted, image_field)):
                given = schemas.validated(body, schemas.respelled(body, fields))
                self._check_together(route, given)
                return self._job_request(route, given, noted)
        except InputError as error:
            raise translated(error, image_field) from None

    def _check_together(self, route: str, given: dict[str, Any]) -> None:
        model = self._model
        if route == "video" and model.kind == "image":
            raise invalid("model", f"{model.name} makes pictures; use /v1/images/generations")
        if "model" in given:
            model.check_name(given["model"])
        for side, length in given.get("size", {}).items():
            if given.get(side, length) != length:
                raise invalid("size", f"size and {side} disagree; give either")
        if "output_quality" in given and "output_compression" in given:
            raise invalid("output_quality", "give either output_quality or output_compression")
        if route == "edit" and not given["image"]:
            raise invalid("image", "image is required", "missing_required_parameter")
        if route == "edit" and 0 < model.max_images < len(given["image"]):  # Before any is decoded.
            raise invalid("image", f"there are {len(given['image'])} images; {model.name} takes {model.max_images}")
        if route == "image" and model.kind == "image" and model.needs_image and "input_reference" not in given:
            raise invalid("image", f"{model.name} edits an image; send one to /v1/images/edits")
        for name, harmless in schemas.NO_EFFECT.items():
            if name in given and given[name].lower() not in harmless:
                note(f"{name} has no effect on this server")

    def _job_request(self, route: str, given: dict[str, Any], noted: list[str]) -> JobRequest:
        kind = "video" if route == "video" else "image"
        loras = self._loras.requested(given["lora"]) if "lora" in given else None
        request = self._request(kind, given)
        options = request.options
        ending = given.get("output_format", "mp4" if kind == "video" else "png")
        quality = _quality(given, ending)
        media.check_destination(self._output_path / f"0.{ending}", options.num_frames, options.fps, quality)

        # An approximation that the request turned off is recorded too, since the server's default may be on.
        settings = {name: given[name] for name in schemas.APPROXIMATE if name in given}
        settings |= {name: value for name in schemas.SETTINGS["video"] if (value := getattr(options, name)) is not None}
        if quality is not None:
            settings["output_compression"] = quality
        if loras is not None:
            settings["lora"] = [lora.shown() for lora in loras]
        name = f"{kind}_{secrets.token_hex(16)}"
        job = Job(name, self._model.name, given["prompt"], settings, ending, given.get("n", 1), notes=noted)
        count = len(given.get("image", ())) + ("input_reference" in given)
        job.inputs = Inputs(images=count, mask="mask" in given, last_frame="last_frame" in given)
        engine = vars(self._pipeline.family.engine)
        job.server_settings = {name: engine[name] for name, lossy in _LOSSY.items() if engine[name] in lossy}
        inline = given.get("response_format", "b64_json" if route == "edit" else "url") == "b64_json"
        max_steps = None if options.num_inference_steps else self._model.limits["steps"]
        return JobRequest(job, request, loras, inline, max_steps)

    def _request(self, kind: str, given: dict[str, Any]) -> Request:
        limits = self._model.limits
        sampling = {name: given[name] for name in schemas.SETTINGS[kind] if name in given} | given.get("size", {})
        if kind == "image":
            sampling["num_frames"] = 1
        sampling = self._model.defaults.filled(sampling)
        if sampling["seed"] == -1:
            sampling["seed"] = secrets.randbelow(2**31)  # Every language's numbers hold it exactly.
        parsed = parse_options(self._pipeline.defaults, sampling)
        self._check_limits(parsed, sampling, "num_frames")
        if "seconds" in given:
            sampling["num_frames"] = self._frames(given["seconds"], parsed.fps, given.get("num_frames"))
        sampling |= uploads.decoded(given, limits["image_pixels"])
        request = self._pipeline.check([given["prompt"]], num_outputs_per_prompt=given.get("n", 1), **sampling)
        # A picture, a list of timesteps or a list of shots can imply them.
        length = next((name for name in ("num_frames", *schemas.SHOTS) if name in sampling), "num_frames")
        self._check_limits(request.options, vars(request.options), length)
        if request.is_size_open:
            self._check_image_sizes(request)
        return request

    def _frames(self, seconds: float, fps: int, named: int | None) -> int:
        frames = nearest_valid(seconds * fps, self._pipeline.family.size_rules["num_frames"], sys.maxsize)
        if named is not None:
            if named != frames and round(named / fps) != seconds:  # SGLang's clients send both, in whole seconds.
                found = f"seconds is {seconds:g}, and num_frames {named} at fps {fps} last {named / fps:g}"
                raise invalid("seconds", f"{found}; give either")
            return named
        if frames > self._model.limits["frames"]:
            raise over_limit("seconds", f"{seconds:g} seconds are {frames:,} frames", self._model.limits["frames"])
        return frames

    def _check_image_sizes(self, request: Request) -> None:
        """A diffusers pipeline that does not tell its size beforehand may take that of an image."""
        pixels = max((image.width * image.height for image in request.images), default=0)
        if pixels > self._model.limits["pixels"]:
            found = f"with no size, the result may be as large as the image, which has {pixels:,} pixels"
            raise over_limit("size", found, self._model.limits["pixels"])

    def _check_limits(self, options: SamplingOptions, known: Collection[str], length_param: str) -> None:
        bounded = (
            ("size", "pixels", ["width", "height"]),
            (length_param, "frames", ["num_frames"]),
            ("num_inference_steps", "steps", ["num_inference_steps"]),
            ("reference_area", "pixels", ["reference_area"]),
        )
        for param, unit, factors in bounded:
            value = math.prod(getattr(options, name) or 1 for name in factors if name in known)
            if value > self._model.limits[unit]:
                raise over_limit(param, f"{param} comes to {value:,} {unit}", self._model.limits[unit])


def _quality(given: dict[str, Any], ending: str) -> int | None:
    quality = given.get("output_compression", QUALITIES[given.get("output_quality", "default")])
    if quality is None or ending != "png":
        return quality
    name = "output_compression" if "output_compression" in given else "output_quality"
    note(f"{name} has no effect on a PNG, which is lossless")
    return None
