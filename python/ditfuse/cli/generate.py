"""ditfuse generate: paths go to stdout, progress and times to stderr."""

import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import DitfuseWarning
from ..io import media
from ..io.destination import atomic_write, automatic_path, check_writable
from ..pipelines import open_pipeline
from ..runtime import devices
from ..runtime.pipeline import Request
from .arguments import QUALITIES, Job, OutputOptions
from .progress import Progress, Trace

PERF_FORMAT_VERSION = 1


def generate(job: Job) -> None:
    started, flags = time.perf_counter(), job.output
    if flags.log_level == "error":
        warnings.simplefilter("ignore", DitfuseWarning)

    def say(line: str) -> None:
        if flags.log_level == "info":
            print(line, file=sys.stderr)

    with open_pipeline(job.model_path, job.engine) as pipeline:
        request = pipeline.check(job.prompts, **job.sampling)
        options, timings = request.options, dict[str, float]()
        quality = QUALITIES[flags.output_quality] or flags.output_compression
        folder = flags.output_file_path.parent if flags.output_file_path else flags.output_path or Path("outputs")
        paths = _destinations(request, flags, folder) if flags.save_output else []
        for path in paths:
            media.check_destination(path, options.num_frames, options.fps, quality)
        trace = Trace(automatic_path(folder, "trace", ".json"), flags) if flags.profile else None
        if flags.perf_dump_path:
            check_writable(flags.perf_dump_path)

        with devices.timed(timings, "loading", pipeline.device):
            pipeline.prepare()
        size = f"{options.width} x {options.height} x {options.num_frames}"
        say(f"{pipeline.model_id}, {size}, {job.engine.dit_precision} on {pipeline.device}; {_listed(timings)}")
        records = []
        with Progress(visible=flags.log_level == "info", trace=trace) as progress:
            for number, output in enumerate(pipeline.run(request, progress.on_step)):
                if paths:
                    with devices.timed(output.timings, "saving", pipeline.device):
                        output.save(paths[number], quality=quality)
                    print(paths[number], flush=True)
                say(f"seed {output.seed}: {_listed(output.timings)}")
                record = {"path": str(paths[number]) if paths else None, "settings": output.settings}
                records.append({**record, "seconds": output.timings, "step_seconds": progress.finish_output()})
        if trace:
            say(f"trace: {trace.path}")
        peaks = devices.peak_memory_mib(pipeline.device)
        say("peak memory: " + ", ".join(f"{place} {size} MiB" for place, size in peaks.items()))
    if flags.perf_dump_path:
        _dump(flags.perf_dump_path, {**timings, "total": time.perf_counter() - started}, peaks, records)


def _destinations(request: Request, flags: OutputOptions, folder: Path) -> list[Path]:
    prompts = [prompt for prompt in request.prompts for _ in range(request.options.num_outputs_per_prompt)]
    suffix = ".png" if request.options.num_frames == 1 else ".mp4"
    if flags.output_file_path:
        path = flags.output_file_path
    elif name := flags.output_file_name:
        # A name such as "take-1.5" has no ending, but "clip.avi" has one that must be refused.
        path = folder / (name if Path(name).suffix[1:2].isalpha() else name + suffix)
    else:
        return [automatic_path(folder, prompt, suffix) for prompt in prompts]
    if len(prompts) == 1 or not path.name:
        return [path]
    return [path.with_name(f"{path.stem}_{number}{path.suffix}") for number in range(len(prompts))]


def _listed(timings: dict[str, float]) -> str:
    return ", ".join(f"{stage.replace('_', ' ')} {seconds:.2f} s" for stage, seconds in timings.items())


def _dump(path: Path, seconds: dict[str, float], peaks: dict[str, int], outputs: list[dict[str, Any]]) -> None:
    versions = {"format_version": PERF_FORMAT_VERSION, "ditfuse": __version__}
    with atomic_write(path) as partial:
        partial.write_text(
            json.dumps({**versions, "seconds": seconds, "peak_memory_mib": peaks, "outputs": outputs}, indent=2)
        )
