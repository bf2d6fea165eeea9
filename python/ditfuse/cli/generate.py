"""ditfuse generate: paths go to stdout, progress and times to stderr."""

import contextlib
import dataclasses
import functools
import json
import os
import shlex
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..errors import DecodingError, DitfuseWarning, InputError, RunError, note
from ..io import media
from ..io.destination import atomic_write, automatic_path, check_writable
from ..ops import _cards, _tables
from ..options import QUALITIES
from ..pipelines import open_pipeline
from ..runtime import device as devices
from ..runtime.distributed.mesh import launched
from ..runtime.output import Output
from ..runtime.pipeline import Pipeline
from ..runtime.request import Request
from ..runtime.trace import TraceRequest, trace_path
from .arguments import Job, OutputOptions
from .progress import Progress
from .stderr import hub_log_level

PERF_FORMAT_VERSION = 1
# Of a request's outputs, this many have their destinations checked before the work, and the rest as they come.
_CHECKED_AHEAD = 1000


def generate(job: Job) -> None:
    started = time.perf_counter()
    flags = job.output
    # Under torchrun every rank runs this, and the first speaks and writes for all.
    first = not launched() or os.environ.get("RANK", "0") == "0"
    engine = dataclasses.replace(job.engine, num_gpus=job.engine.num_gpus or launched())
    if flags.log_level == "error" or not first:
        warnings.simplefilter("ignore", DitfuseWarning)
    talks = first and flags.log_level == "info"
    folder = flags.output_file_path.parent if flags.output_file_path else flags.output_path or Path("outputs")

    def say(line: str) -> None:
        if talks:
            print(line, file=sys.stderr)

    with hub_log_level(flags.log_level if first else "error"), open_pipeline(job.model_path, engine) as pipeline:
        request = _checked_request(job, pipeline, folder)
        options = request.options
        files = _checked_files(request, flags, folder) if first else None
        if not request.saved and _cards.card_of(pipeline.device) and not _tables.tables_for(pipeline.device):
            note("this GPU has no tuning table; `ditfuse tune` finds its fastest kernels")
        world = pipeline.degrees.world
        if world > 1:
            say(str(pipeline.degrees))
        timings: dict[str, float] = {}
        with devices.timed(timings, "loading"):
            pipeline.prepare(request, lambda plan: say(f"memory plan for {plan}"))
        size = f"{options.width} x {options.height} x {options.num_frames}"
        say(f"{pipeline.model_id}, {size}, {engine.dit_precision} on {pipeline.device}; {_listed(timings)}")
        records = []
        with Progress(talks) as progress, _rescuing_latents(job, pipeline, folder, options.fps, first):
            chunks = pipeline.run(request, on_progress=progress.on_progress)
            for output, path in _saved(chunks, files, keeps_part=pipeline.family.is_causal):
                if path:
                    print(path, flush=True)
                say(f"seed {output.seed}: {_listed(output.timings)}")
                record = {"path": path and str(path), "settings": output.settings, "seconds": output.timings}
                step_seconds = progress.finish_output()
                if flags.perf_dump_path:
                    records.append({**record, "step_seconds": step_seconds})
        if request.trace:
            # Launched ranks each name their own.
            traces = [trace_path(request.trace.path, rank, world) for rank in range(1 if launched() else world)]
            say(f"trace: {', '.join(str(path) for path in traces if path.exists()) or 'none'}")
        peaks = pipeline.peak_memory_mib()
        say("peak memory: " + ", ".join(f"{place} {size} MiB" for place, size in peaks.items()))
    if flags.perf_dump_path and first:
        _dump(flags.perf_dump_path, {**timings, "total": time.perf_counter() - started}, peaks, records)


def _checked_request(job: Job, pipeline: Pipeline, folder: Path) -> Request:
    flags = job.output
    request = (
        pipeline.check_latents(job.latents_path) if job.latents_path else pipeline.check(job.prompts, **job.sampling)
    )
    trace = None
    if flags.profile:
        last_step = None if flags.profile_all_stages else flags.num_profiled_timesteps or 5
        trace = TraceRequest(automatic_path(folder, "trace", ".json"), last_step)
        check_writable(trace.path)
    return request._replace(trace=trace, for_every_rank=False)


def _checked_files(request: Request, flags: OutputOptions, folder: Path) -> media.ChunkFiles | None:
    """What writes the outputs, if they are saved."""
    options = request.options
    quality = QUALITIES[flags.output_quality] or flags.output_compression
    path_of = functools.partial(_destination, request, flags, folder)
    count = len(request.prompts) * options.num_outputs_per_prompt if flags.save_output else 0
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


def _saved(
    chunks: Iterable[Output], files: media.ChunkFiles | None, keeps_part: bool
) -> Iterator[tuple[Output, Path | None]]:
    """Writes chunks as they come, and yields each output's last once its file is whole."""
    if files is None:
        yield from ((chunk, None) for chunk in chunks if chunk.final)
        return
    seconds: dict[int, dict[str, float]] = {}
    with contextlib.ExitStack() as signals, files:
        try:
            for chunk in chunks:
                if not files.unfinished:
                    signals.enter_context(_endings_as_interrupts())
                with devices.timed(seconds.setdefault(chunk.number, {}), "saving"):
                    files.add(chunk.number, chunk)
                if not chunk.final:
                    continue
                with _endings_delayed():
                    with devices.timed(seconds[chunk.number], "saving"):
                        path = files.finish(chunk.number)
                    chunk.timings |= seconds.pop(chunk.number)
                    yield chunk, path
                if not files.unfinished:
                    signals.close()
        except KeyboardInterrupt:
            with contextlib.suppress(KeyboardInterrupt), _endings_delayed():
                kept = [files.finish(number) for number in list(files.unfinished) if keeps_part]
            for path in kept:
                with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
                    print(path, flush=True)
            raise


def _signals(*names: str) -> list[signal.Signals]:
    """Those of them that this thread can handle."""
    is_main = threading.current_thread() is threading.main_thread()
    return [getattr(signal, name) for name in names if is_main and hasattr(signal, name)]


@contextlib.contextmanager
def _endings_delayed() -> Iterator[None]:
    """While a file is being finished, when an interrupt would cost all of it."""
    received = []
    endings = [ending for ending in _signals("SIGINT", "SIGTERM", "SIGHUP") if callable(signal.getsignal(ending))]
    handlers = {ending: signal.signal(ending, lambda number, _: received.append(number)) for ending in endings}
    try:
        yield
    finally:
        for ending, handler in handlers.items():
            signal.signal(ending, handler)
    if received:
        signal.raise_signal(received[0])


@contextlib.contextmanager
def _endings_as_interrupts() -> Iterator[None]:
    """While a file is half written. At other times, dying at once is better than waiting for a kernel to return."""
    ours = [ending for ending in _signals("SIGTERM", "SIGHUP") if signal.getsignal(ending) == signal.SIG_DFL]

    def interrupt(*_: object) -> None:
        for ending in ours:  # A closing terminal hangs up twice.
            signal.signal(ending, signal.SIG_IGN)
        raise KeyboardInterrupt

    try:
        for ending in ours:
            signal.signal(ending, interrupt)
        yield
    finally:
        for ending in ours:
            signal.signal(ending, signal.SIG_DFL)


@contextlib.contextmanager
def _rescuing_latents(job: Job, pipeline: Pipeline, folder: Path, fps: int, writes: bool) -> Iterator[None]:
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
        family = pipeline.family
        parts = {"--model-path": family.checkpoint.source, "--vae-path": family.engine.vae_path, "--latents-path": path}
        words = [str(word) for pair in parts.items() if pair[1] for word in pair]
        command = shlex.join(["ditfuse", "generate", *words, "--vae-tiling", "--device", "cpu"])
        raise RunError(f"{error.reason}. The latents are saved; decode them with:\n  {command}") from None


def _destination(request: Request, flags: OutputOptions, folder: Path, number: int) -> Path:
    each = request.options.num_outputs_per_prompt
    suffix = ".png" if request.options.num_frames == 1 else ".mp4"
    if flags.output_file_path:
        path = flags.output_file_path
    elif name := flags.output_file_name:
        # A name such as "take-1.5" has no ending, but "clip.avi" has one that must be refused.
        path = folder / (name if Path(name).suffix[1:2].isalpha() else name + suffix)
    else:
        return automatic_path(folder, request.prompts[number // each], suffix)
    if len(request.prompts) * each == 1 or not path.name:
        return path
    return path.with_name(f"{path.stem}_{number}{path.suffix}")


def _listed(timings: dict[str, float]) -> str:
    return ", ".join(f"{stage.replace('_', ' ')} {seconds:.2f} s" for stage, seconds in timings.items())


def _dump(path: Path, seconds: dict[str, float], peaks: dict[str, int], outputs: list[dict[str, Any]]) -> None:
    versions = {"format_version": PERF_FORMAT_VERSION, "ditfuse": __version__}
    with atomic_write(path) as partial:
        partial.write_text(
            json.dumps({**versions, "seconds": seconds, "peak_memory_mib": peaks, "outputs": outputs}, indent=2)
        )
