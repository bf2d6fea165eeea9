"""SGLang Diffusion's Python interface, over `load`."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import InputError, note
from ..io.media import ChunkFiles
from ..options import EngineOptions, accepted, parse_options, parse_value
from ..options.parsers import boolean, choice, nonblank, several
from ..options.problems import Problems
from ..options.reading import picked, translated
from ..options.spellings import respelled
from ..pipelines import load
from ..runtime.device import check_frames_fit
from ..runtime.output import Output, whole_outputs
from ..runtime.pipeline import Pipeline
from ..runtime.request import Request
from .adapters import Adapters
from .files import checked_files, dump_perf, perf_record
from .job import JOB_OPTIONS, Job, checked_job, overridden
from .progress import Progress
from .requests import checked_requests, chunks_of

_SHAPE = ("width", "height", "num_frames", "adjust_frames", "num_frames_round_down")
_RETURNING = ("return_frames", "return_file_paths_only")


@dataclass(eq=False)
class GenerationResult:
    """One video or picture. `samples`, `frames`, `audio` and `output` are None if it was only saved."""

    prompt: str
    size: tuple[int, int, int]  # height, width and frames
    generation_time: float  # seconds since the call began
    metrics: dict[str, Any]  # in milliseconds
    prompt_index: int  # which output of the call this is
    output_file_path: str | None
    peak_memory_mb: float = 0.0  # so far, on the GPU if there is one
    samples: np.ndarray | None = field(default=None, repr=False)  # uint8 [T, H, W, 3]
    frames: list[np.ndarray] | None = field(default=None, repr=False)  # the same, one by one
    audio: torch.Tensor | None = field(default=None, repr=False)  # float32 [channels, samples]
    output: Output | None = field(default=None, repr=False)


class DiffGenerator:
    """A loaded model that writes its outputs to files, as `ditfuse generate` does."""

    def __init__(self, pipeline: Pipeline, defaults: Mapping[str, Any], nicknames: tuple[str, ...]) -> None:
        self.pipeline = pipeline
        self._defaults = defaults
        self._adapters = Adapters(pipeline, nicknames)

    @classmethod
    def from_pretrained(
        cls, model_path: str | os.PathLike[str] | None = None, local_mode: bool = True, **options: Any
    ) -> "DiffGenerator":
        """Keywords are `load`'s, in our words or SGLang's. Any sampling or output options hold for every call."""
        if local_mode is not True:
            raise InputError("local_mode must be True; reach a `ditfuse serve` over HTTP")
        stored = options.pop("server_args", None) or {}
        given = {**(stored if isinstance(stored, Mapping) else vars(stored)), **options}
        given |= {} if model_path is None else {"model_path": model_path}
        nicknames = parse_value("lora_nickname", several(nonblank), given.pop("lora_nickname", None) or "default")
        given = accepted(given, EngineOptions, *JOB_OPTIONS, besides=["model_path"])
        model_path = given.pop("model_path", None)
        engine = picked(given, EngineOptions)
        defaults = {name: given[name] for name in given.keys() - engine.keys()}
        parsed = parse_options(EngineOptions(), engine)
        if parsed.warms_up:
            shape = {name: defaults[name] for name in _SHAPE if name in defaults}
            engine["warmup_sampling_params"] = shape | (parsed.warmup_sampling_params or {})
        return cls(load(model_path, **engine), defaults, nicknames)

    @classmethod
    def from_server_args(cls, server_args: Any, local_mode: bool = True) -> "DiffGenerator":
        """From a mapping of `from_pretrained`'s keywords, or an object that has them as attributes."""
        return cls.from_pretrained(local_mode=local_mode, server_args=server_args)

    def generate(
        self, sampling_params_kwargs: Mapping[str, Any] | None = None
    ) -> GenerationResult | list[GenerationResult]:
        """Takes the input, sampling and output flags of `ditfuse generate`. Several outputs come as a list."""
        given = dict(sampling_params_kwargs or {})
        returning = {name: given.pop(name, None) for name in _RETURNING}
        asked = {name: parse_value(name, boolean, value) for name, value in returning.items() if value is not None}
        job = self._job(given)
        keeps = asked.get("return_frames") or asked.get("return_file_paths_only") is False or not job.output.save_output
        requests = checked_requests(job, self.pipeline, for_every_rank=True)
        if keeps:
            options = requests[0].options
            check_frames_fit(options, sum(len(each.prompts) for each in requests) * options.num_outputs_per_prompt)
        files = checked_files(job, requests)
        started = time.perf_counter()
        finished = []
        with Progress(job.output.log_level == "info") as progress, files or contextlib.nullcontext():
            for output, frames, path in self._outputs(requests, files, progress, bool(keeps)):
                record = perf_record(output, path, progress.finish_output())
                result = _result(output, frames, record, time.perf_counter() - started)
                finished.append((_with_media(result, output) if keeps else result, record))
        peaks = self.pipeline.peak_memory_mib()
        if dump := job.output.perf_dump_path:
            dump_perf(dump, {"total": time.perf_counter() - started}, peaks, [record for _, record in finished])
        results = sorted((result for result, _ in finished), key=lambda result: result.prompt_index)
        for result in results:
            result.peak_memory_mb = float(peaks.get("device", peaks.get("host", 0)))
        return results[0] if len(results) == 1 else results

    def set_lora(
        self,
        lora_nickname: Any,
        lora_path: Any = None,
        target: Any = "all",
        strength: Any = 1.0,
        merge_mode: str | None = None,
        lora_alpha: Any = None,
    ) -> None:
        """Replaces the LoRAs of each target. A nickname that has been set before needs no path. Lists give several."""
        if merge_mode and parse_value("merge_mode", choice("auto", "merge", "dynamic"), merge_mode) == "dynamic":
            note("merge_mode has no effect here: a LoRA is merged unless the weights are packed")
        self._adapters.set(lora_nickname, lora_path, target, strength, lora_alpha)

    def merge_lora_weights(self, target: str = "all", strength: float = 1.0) -> None:
        """Puts the target's LoRAs back on, at this strength."""
        self._adapters.merge(target, strength)

    def unmerge_lora_weights(self, target: str = "all") -> None:
        """Restores the target's weights, bit for bit."""
        self._adapters.unmerge(target)

    def list_loras(self) -> dict[str, Any]:
        """`loaded_adapters` has every nickname, and `active` what is on each transformer."""
        return self._adapters.status()

    def shutdown(self) -> None:
        self.pipeline.close()

    def __enter__(self) -> "DiffGenerator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _job(self, given: Mapping[str, Any]) -> Job:
        problems = Problems()
        own = {name: value for name, value in respelled(given, problems).items() if value is not None}
        options, notes = translated(overridden(self._defaults, own), JOB_OPTIONS, problems)
        job = checked_job(options, problems)
        for message in notes:
            note(message)
        return job

    def _outputs(
        self, requests: list[Request], files: ChunkFiles | None, progress: Progress, keeps: bool
    ) -> Iterator[tuple[Output, int, Path | None]]:
        """Each output, or else its last chunk, with its count of frames, once its file is whole."""
        kept: dict[int, list[Output]] = {}
        frames: dict[int, int] = {}
        for chunk in chunks_of(requests, self.pipeline, progress.on_progress):
            number = chunk.number
            frames[number] = frames.get(number, 0) + len(chunk.frames)
            kept[number] = [*kept.get(number, ()), chunk] if keeps else [chunk]
            if files:
                files.add(number, chunk)
            if chunk.final:
                yield whole_outputs(kept.pop(number))[0], frames.pop(number), files.finish(number) if files else None


def _result(output: Output, frames: int, record: dict[str, Any], seconds: float) -> GenerationResult:
    stages = {stage: 1000 * taken for stage, taken in output.timings.items()}
    steps = [1000 * taken for taken in record["step_seconds"]]
    return GenerationResult(
        prompt=output.settings.get("prompt", ""),
        size=(output.frames.shape[1], output.frames.shape[2], frames),
        generation_time=seconds,
        metrics={"stages": stages, "steps": steps, "total_duration_ms": sum(stages.values())},
        prompt_index=output.number,
        output_file_path=record["path"],
    )


def _with_media(result: GenerationResult, output: Output) -> GenerationResult:
    result.samples = output.frames
    result.frames = list(output.frames)
    result.audio = None if output.audio is None else torch.from_numpy(output.audio)
    result.output = output
    return result
