"""The files that a job writes."""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._version import __version__
from ..errors import InputError
from ..io import media
from ..io.destination import atomic_write, automatic_path, check_writable
from ..options import QUALITIES, SamplingOptions
from ..runtime import device as devices
from ..runtime.output import Output
from ..runtime.request import Request
from .job import Job

PERF_FORMAT_VERSION = 1
# Of a request's outputs, this many have their destinations checked before the work, and the rest as they come.
_CHECKED_AHEAD = 1000


def checked_files(job: Job, requests: Sequence[Request]) -> media.ChunkFiles | None:
    """What writes the outputs, if they are saved."""
    flags = job.output
    options = requests[0].options  # They differ only in size.
    prompts = [prompt for request in requests for prompt in request.prompts]
    quality = QUALITIES[flags.output_quality] or flags.output_compression
    path_of = functools.partial(_destination, job, prompts, options)
    count = len(prompts) * options.num_outputs_per_prompt if flags.save_output else 0
    paths = [path_of(number) for number in range(min(count, _CHECKED_AHEAD))]
    for path in paths:
        media.check_destination(path, options.num_frames, options.fps, quality)
        if path.suffix.lower() != ".mp4":
            devices.check_frames_fit(options)
    if flags.perf_dump_path:
        check_writable(flags.perf_dump_path)
    written = [os.path.realpath(path) for path in (*paths, flags.perf_dump_path, options.save_condition_path) if path]
    if len(set(written)) < len(written):
        raise InputError("the output, --perf-dump-path and --save-condition-path must each have their own file")
    return media.ChunkFiles(path_of, options.num_frames, quality) if flags.save_output else None


def _destination(job: Job, prompts: Sequence[str], options: SamplingOptions, number: int) -> Path:
    flags = job.output
    each = options.num_outputs_per_prompt
    suffix = ".png" if options.num_frames == 1 else ".mp4"
    if flags.output_file_path:
        path = flags.output_file_path
    elif name := flags.output_file_name:
        # A name such as "take-1.5" has no ending, but "clip.avi" has one that must be refused.
        path = job.folder / (name if Path(name).suffix[1:2].isalpha() else name + suffix)
    else:
        return automatic_path(job.folder, prompts[number // each], suffix)
    if len(prompts) * each == 1 or not path.name:
        return path
    return path.with_name(f"{path.stem}_{number}{path.suffix}")


def perf_record(output: Output, path: Path | None, step_seconds: list[float]) -> dict[str, Any]:
    record = {"path": path and str(path), "settings": output.settings, "seconds": output.timings}
    return {**record, "step_seconds": step_seconds}


def dump_perf(path: Path, seconds: dict[str, float], peaks: dict[str, int], outputs: list[dict[str, Any]]) -> None:
    versions = {"format_version": PERF_FORMAT_VERSION, "ditfuse": __version__}
    with atomic_write(path) as partial:
        partial.write_text(
            json.dumps({**versions, "seconds": seconds, "peak_memory_mib": peaks, "outputs": outputs}, indent=2)
        )
