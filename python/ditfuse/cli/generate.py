"""ditfuse generate: paths go to stdout, progress and times to stderr."""

import contextlib
import dataclasses
import os
import shlex
import sys
import time
import warnings
from collections.abc import Iterator

import numpy as np

from ..errors import DecodingError, DitfuseWarning, RunError, note
from ..io.destination import automatic_path
from ..offline.files import checked_files, dump_perf, perf_record
from ..offline.job import Job
from ..offline.progress import Progress
from ..offline.requests import checked_requests, chunks_of
from ..ops import _cards, _tables
from ..pipelines import open_pipeline
from ..runtime import device as devices
from ..runtime.distributed.mesh import launched
from ..runtime.output import Output
from ..runtime.pipeline import Pipeline
from ..runtime.trace import trace_path
from ..runtime.warmup import warm_up, warmup_requests
from .arguments import Generation
from .endings import saved
from .stderr import hub_log_level


def generate(generation: Generation) -> None:
    started = time.perf_counter()
    model_path, engine, job, notes = generation
    flags = job.output
    # Under torchrun every rank runs this, and the first speaks and writes for all.
    first = not launched() or os.environ.get("RANK", "0") == "0"
    engine = dataclasses.replace(engine, num_gpus=engine.num_gpus or launched())
    if flags.log_level == "error" or not first:
        warnings.simplefilter("ignore", DitfuseWarning)
    for message in notes:
        note(message)
    talks = first and flags.log_level == "info"

    def say(line: str) -> None:
        if talks:
            print(line, file=sys.stderr)

    with hub_log_level(flags.log_level if first else "error"), open_pipeline(model_path, engine) as pipeline:
        requests = checked_requests(job, pipeline)
        request = requests[0]
        options = request.options
        files = checked_files(job, requests) if first else None
        warmups = warmup_requests(pipeline, request, job.sampling)
        if not request.saved and _cards.card_of(pipeline.device) and not _tables.tables_for(pipeline.device):
            note("this GPU has no tuning table; `ditfuse tune` finds its fastest kernels")
        world = pipeline.degrees.world
        if world > 1:
            say(str(pipeline.degrees))
        timings: dict[str, float] = {}
        with devices.timed(timings, "loading"):
            pipeline.prepare(request, lambda plan: say(f"memory plan for {plan}"))
        if warmups:
            with devices.timed(timings, "warm-up"):
                warm_up(pipeline, warmups)
        is_sized = len(requests) == 1 and not request.is_size_open
        size = f"{options.width} x {options.height} x {options.num_frames}, " if is_sized else ""
        say(f"{pipeline.model_id}, {size}{engine.dit_precision} on {pipeline.device}; {_listed(timings)}")
        records = []
        with Progress(talks) as progress, _rescuing_latents(job, pipeline, options.fps, first):
            chunks = chunks_of(requests, pipeline, progress.on_progress)
            for output, path in saved(chunks, files, keeps_part=pipeline.family.is_causal):
                if path:
                    print(path, flush=True)
                say(f"seed {output.seed}: {_listed(output.timings)}")
                step_seconds = progress.finish_output()
                if flags.perf_dump_path:
                    records.append(perf_record(output, path, step_seconds))
        if request.trace:
            # Launched ranks each name their own.
            traces = [trace_path(request.trace.path, rank, world) for rank in range(1 if launched() else world)]
            say(f"trace: {', '.join(str(path) for path in traces if path.exists()) or 'none'}")
        peaks = pipeline.peak_memory_mib()
        say("peak memory: " + ", ".join(f"{place} {size} MiB" for place, size in peaks.items()))
    if flags.perf_dump_path and first:
        dump_perf(flags.perf_dump_path, {**timings, "total": time.perf_counter() - started}, peaks, records)


@contextlib.contextmanager
def _rescuing_latents(job: Job, pipeline: Pipeline, fps: int, writes: bool) -> Iterator[None]:
    try:
        yield
    except DecodingError as error:
        path = job.latents_path or automatic_path(job.folder, "latents", ".safetensors")
        if writes and not job.latents_path:
            Output(
                np.zeros((0, 0, 0, 3), np.uint8),
                fps,
                error.audio,
                error.sample_rate,
                error.latents,
                settings=error.settings,
            ).save(path)
        family = pipeline.family
        parts = {"--model-path": family.checkpoint.source, "--vae-path": family.engine.vae_path, "--latents-path": path}
        words = [str(word) for pair in parts.items() if pair[1] for word in pair]
        command = shlex.join(["ditfuse", "generate", *words, "--vae-tiling", "--device", "cpu"])
        raise RunError(f"{error.reason}. The latents are saved; decode them with:\n  {command}") from None


def _listed(timings: dict[str, float]) -> str:
    return ", ".join(f"{stage.replace('_', ' ')} {seconds:.2f} s" for stage, seconds in timings.items())
