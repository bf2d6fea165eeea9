"""Runs a request's first steps and a decoding for nothing, so that the next request pays no costs of first use."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from ..errors import InputError, RunError, note
from ..options.presets import with_rounded_preset
from .pipeline import Pipeline
from .request import Request

PROMPT = "a red circle moving left"


class _Enough(RunError):
    """Ends a warm-up. Ranks hand a RunError to each other as it is."""


def warmup_requests(
    pipeline: Pipeline, request: Request | None = None, sampling: Mapping[str, Any] | None = None
) -> list[Request]:
    """What the engine options ask for. `request`, made from `sampling`, is the one that will follow, if it is known."""
    engine = pipeline.family.engine
    if not engine.warms_up:
        return []
    if request and request.saved:
        note("--latents-path only decodes, so there is no warm-up")
        return []
    changes = dict(engine.warmup_sampling_params or {})
    if engine.warmup_num_frames:
        changes["num_frames"] = engine.warmup_num_frames
    sizes = [{"width": width, "height": height} for width, height in engine.warmup_resolutions or ()]
    if request and not changes and not sizes:
        return [_trial(request)]
    if request:
        size = {} if request.is_size_open else {"width": request.options.width, "height": request.options.height}
        # `sampling` may also list the seeds and images of other prompts.
        images = request.images[:-1] if request.options.last_image_path else request.images
        prompts, usual = request.prompts[:1], {**(sampling or {}), **size, "seed": None, "image_path": images or None}
    else:
        prompts, usual = [PROMPT], stand_in_images(pipeline)
    try:
        asked = [{**usual, **changes, **size} for size in sizes or [{}]]
        rounded = [with_rounded_preset(each, pipeline.family.size_rules, pipeline.model_id) for each in asked]
        return [_trial(pipeline.check(prompts, **each)) for each in rounded]
    except InputError as error:
        raise InputError(f"the warm-up's request cannot be made: {error}") from None


def _trial(request: Request) -> Request:
    """All its steps are scheduled, so that each has the shapes that it will have in earnest."""
    options = dataclasses.replace(request.options, save_condition_path=None)
    return request._replace(prompts=request.prompts[:1], options=options, trace=None)


def stand_in_images(pipeline: Pipeline) -> dict[str, Any]:
    family = pipeline.family
    white = Image.new("RGB", (family.defaults.width or 512, family.defaults.height or 512), "white")
    needed = {"image_path": family.needs_image, "last_image_path": family.needs_image, "mask_path": family.needs_mask}
    return {name: white for name in needed if needed[name] and name in family.own_options}


def warm_up(pipeline: Pipeline, requests: Sequence[Request] | None = None) -> None:
    """A request's result never depends on those before it, so this changes none. Nor does its failure end the work."""
    for request in warmup_requests(pipeline) if requests is None else requests:
        try:
            latents = _first_steps(pipeline, request, pipeline.family.engine.warmup_steps or 1)
            if latents is not None and request.call is None:  # diffusers' pipelines cannot decode by themselves.
                for _ in pipeline.run(pipeline.check_latents(latents)._replace(for_every_rank=False)):
                    pass
        except RunError as error:
            if not pipeline.alive:
                raise
            note(f"the warm-up failed, so the first request may be slow: {error}")


def _first_steps(pipeline: Pipeline, request: Request, steps: int) -> Tensor | None:
    reached = None

    def on_step(done: int, total: int, latents: Tensor) -> None:
        nonlocal reached
        if done >= min(steps, total):
            reached = latents
            raise _Enough

    with contextlib.suppress(_Enough):
        for _ in pipeline.run(request, on_step):
            pass
    return reached
