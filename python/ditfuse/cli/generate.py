"""ditfuse generate: paths go to stdout, progress and times to stderr."""

import contextlib
import dataclasses
import json
import os
import shlex
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..errors import DecodingError, DitfuseWarning, InputError, RunError
from ..io import media
from ..io.destination import atomic_write, automatic_path, check_writable
from ..ops import _cards, _tables
from ..pipelines import open_pipeline
from ..runtime import devices
from ..runtime.options import QUALITIES
from ..runtime.output import Output
from ..runtime.parallel.ranks import launched
from ..runtime.request import Request, TraceRequest
from ..runtime.trace import trace_path
from .arguments import Job, OutputOptions
from .progress import Progress

PERF_FORMAT_VERSION = 1


def generate(job: Job) -> None:
    started, flags, engine = time.perf_counter(), job.output, job.engine
    # Under torchrun every rank runs this, and the first speaks and writes for all.
    first = not launched() or os.environ.get("RANK", "0") == "0"
    engine = dataclasses.replace(engine, num_gpus=engine.num_gpus or launched())
    if flags.log_level == "error" or not first:
        warnings.simplefilter("ignore", DitfuseWarning)
    talks = first and flags.log_level == "info"

    def say(line: str) -> None:
        if talks:
            print(line, file=sys.stderr)

    with open_pipeline(job.model_path, engine) as pipeline:
        request = pipeline.check_latents(job.latents_path) if job.latents_path else None
        request = request or pipeline.check(job.prompts, **job.sampling)
        options, timings, world = request.options, dict[str, float](), pipeline.degrees.world
        quality = QUALITIES[flags.output_quality] or flags.output_compression
        folder = flags.output_file_path.parent if flags.output_file_path else flags.output_path or Path("outputs")
        paths = _destinations(request, flags, folder) if flags.save_output and first else []
        for path in paths:
            media.check_destination(path, options.num_frames, options.fps, quality)
            if path.suffix.lower() != ".mp4":
                devices.check_frames_fit(options.num_frames * options.height * options.width * 3)
        if flags.profile:
            last_step = None if flags.profile_all_stages else flags.num_profiled_timesteps or 5
            request = request._replace(trace=TraceRequest(automatic_path(folder, "trace", ".json"), last_step))
        if request.trace:
            check_writable(request.trace.path)
        if flags.perf_dump_path and first:
            check_writable(flags.perf_dump_path)

        written = [os.path.realpath(p) for p in (*paths, flags.perf_dump_path, options.save_condition_path) if p]
        if len(set(written)) < len(written):
            raise InputError("the output, --perf-dump-path and --save-condition-path must each have their own file")

        if request.latents is None and _cards.card_of(pipeline.device) and not _tables.tables_for(pipeline.device):
            warnings.warn("this GPU has no tuning table; `ditfuse tune` finds its fastest kernels", DitfuseWarning, 2)
        if world > 1:
            say(str(pipeline.degrees))
        with devices.timed(timings, "loading"):
            pipeline.prepare(request, lambda plan: say(f"memory plan for {plan}"))
        size = f"{options.width} x {options.height} x {options.num_frames}"
        say(f"{pipeline.model_id}, {size}, {engine.dit_precision} on {pipeline.device}; {_listed(timings)}")
        records = []
        with Progress(talks) as progress, _rescuing_latents(job, folder, options.fps, first):
            chunks = pipeline.run(request, progress.on_step)
            for output in _saved(chunks, paths, options.num_frames, quality, pipeline.streams_blocks):
                if paths:
                    print(paths[output.number], flush=True)
                say(f"seed {output.seed}: {_listed(output.timings)}")
                record = {"path": str(paths[output.number]) if paths else None, "settings": output.settings}
                records.append({**record, "seconds": output.timings, "step_seconds": progress.finish_output()})
        if request.trace:
            # Launched ranks each name their own.
            traces = (trace_path(request.trace.path, rank, world) for rank in range(1 if launched() else world))
            say(f"trace: {', '.join(map(str, traces))}")
        peaks = pipeline.peak_memory_mib()
        say("peak memory: " + ", ".join(f"{place} {size} MiB" for place, size in peaks.items()))
    if flags.perf_dump_path and first:
        _dump(flags.perf_dump_path, {**timings, "total": time.perf_counter() - started}, peaks, records)


def _saved(
    chunks: Iterable[Output], paths: list[Path], frames: int, quality: int | None, keeps_part: bool
) -> Iterator[Output]:
    """Writes chunks as they come, and yields each output's last once its file is whole."""
    open_files: dict[int, tuple[contextlib.ExitStack, Callable[[media.Media], None], dict[str, float]]] = {}
    with contextlib.ExitStack() as unfinished:
        try:
            for chunk in chunks:
                if paths and chunk.number not in open_files:
                    file = unfinished.enter_context(contextlib.ExitStack())
                    file.enter_context(_sigterm_as_interrupt())
                    add = file.enter_context(media.writing(paths[chunk.number], chunk, frames, quality))
                    open_files[chunk.number] = file, add, {}
                if paths:
                    file, add, seconds = open_files[chunk.number]
                    with devices.timed(seconds, "saving"):
                        add(chunk)
                        if chunk.final:
                            open_files.pop(chunk.number)[0].close()
                    chunk.timings |= seconds
                if chunk.final:
                    yield chunk
        except KeyboardInterrupt:
            for number in open_files if keeps_part else ():
                open_files[number][0].close()
                print(paths[number], flush=True)
            raise


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """While a file is half written. At other times, dying at once is better than waiting for a kernel to return."""
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def _rescuing_latents(job: Job, folder: Path, fps: int, writes: bool) -> Iterator[None]:
    try:
        yield
    except DecodingError as error:
        path = job.latents_path or automatic_path(folder, "latents", ".safetensors")
        if writes and not job.latents_path:
            Output(
                np.zeros((0, 0, 0, 3), np.uint8),
                fps,
                error.audio,
                error.sample_rate,
                error.latents,
                settings=error.settings,
            ).save(path)
        parts = {"--model-path": job.model_path, "--vae-path": job.engine.vae_path, "--latents-path": path}
        words = [str(word) for pair in parts.items() if pair[1] for word in pair]
        command = shlex.join(["ditfuse", "generate", *words, "--vae-tiling", "--device", "cpu"])
        raise RunError(f"{error.reason}. The latents are saved; decode them with:\n  {command}") from None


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
