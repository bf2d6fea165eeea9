"""What a job asks of one pipeline: a request, or one for each prompt if each has its own image."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from ..errors import InputError, note
from ..io.destination import automatic_path, check_writable
from ..options.presets import with_rounded_preset
from ..runtime.output import Output
from ..runtime.pipeline import Pipeline
from ..runtime.request import Request
from ..runtime.run import ProgressCallback
from ..runtime.trace import TraceRequest
from .job import Job


def checked_requests(job: Job, pipeline: Pipeline, for_every_rank: bool = False) -> list[Request]:
    flags = job.output
    first, *others = [request._replace(for_every_rank=for_every_rank) for request in _requests(job, pipeline)]
    if flags.profile:
        last_step = None if flags.profile_all_stages else flags.num_profiled_timesteps or 5
        trace = TraceRequest(automatic_path(job.folder, "trace", ".json"), last_step)
        check_writable(trace.path)
        first = first._replace(trace=trace)
    return [first, *others]


def _requests(job: Job, pipeline: Pipeline) -> list[Request]:
    if job.latents_path:
        return [pipeline.check_latents(job.latents_path)]
    sampling = with_rounded_preset(job.sampling, pipeline.family.size_rules, pipeline.model_id)
    images = sampling.get("image_path")
    if not isinstance(images, (list, tuple)) or not 1 < len(images) == len(job.prompts):
        return [pipeline.check(job.prompts, **sampling)]
    if sampling.get("save_condition_path"):
        raise InputError("--save-condition-path cannot go with an image for each prompt; save with no images first")
    if pipeline.family.max_images > 1:
        note(f"as in SGLang, each prompt gets its own image; to give one all {len(images)}, run it alone")
    requests = [pipeline.check(job.prompts, **{**sampling, "image_path": image}) for image in images]
    return [_for_one_prompt(request, index) for index, request in enumerate(requests)]


def _for_one_prompt(request: Request, index: int) -> Request:
    each = request.options.num_outputs_per_prompt
    seeds = request.seeds if len(request.seeds) == each else request.seeds[index * each : (index + 1) * each]
    return request._replace(prompts=[request.prompts[index]], seeds=seeds)


def chunks_of(requests: Sequence[Request], pipeline: Pipeline, on_progress: ProgressCallback) -> Iterator[Output]:
    """The outputs are numbered through all the requests."""
    before = 0
    for request in requests:
        with contextlib.closing(pipeline.run(request, on_progress=on_progress)) as chunks:
            for chunk in chunks:
                yield dataclasses.replace(chunk, number=before + chunk.number)
        before += len(request.prompts) * request.options.num_outputs_per_prompt
