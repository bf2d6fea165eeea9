"""Prompts, sampling options and destinations that agree with each other. This must not import torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..io.text import read_prompts
from ..options import SamplingOptions, label, parse_options
from ..options.files import InputOptions, OutputOptions
from ..options.problems import Problems
from ..options.reading import picked
from ..options.sglang import CACHE_VARIABLE
from ..options.unsupported import is_as_if_unset

JOB_OPTIONS = (InputOptions, SamplingOptions, OutputOptions)
_SOURCES = ("prompt", "prompt_file_path", "latents_path")
_ALSO_GIVE_PROMPTS = ("condition_path", "block_prompts", "shot_prompts", "shots_path")
_RIVALS = (_SOURCES, ("output_quality", "output_compression"))


class Job(NamedTuple):
    prompts: list[str]
    latents_path: Path | None
    sampling: dict[str, Any]  # as they were written
    output: OutputOptions

    @property
    def folder(self) -> Path:
        file = self.output.output_file_path
        return file.parent if file else self.output.output_path or Path("outputs")


def overridden(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A given option replaces its stored alternatives, as well as its namesake."""
    replaced = {name for rivals in _RIVALS if given.keys() & set(rivals) for name in rivals}
    return {**{name: value for name, value in stored.items() if name not in replaced}, **given}


def checked_job(given: Mapping[str, Any], problems: Problems) -> Job:
    """From options that have been translated. It raises the earlier `problems` along with its own."""
    given = {name: value for name, value in given.items() if value is not None}
    sampling = picked(given, SamplingOptions)
    sources = given.keys() & set(_SOURCES)
    if len(sources) > 1 or not (sources or given.keys() & set(_ALSO_GIVE_PROMPTS)):
        problems.append("give either --prompt or --prompt-file-path (or --latents-path, to decode)")
    asked = {name for name, value in sampling.items() if not is_as_if_unset(name, value)}
    if os.environ.get(CACHE_VARIABLE):
        asked.discard("step_cache")
    if "latents_path" in given and asked:
        problems.append(f"--latents-path only decodes, so {label(min(asked))} would have no effect")
    if not problems:
        problems += _contradictions(parse_options(OutputOptions(), picked(given, OutputOptions)))
    problems.raise_any()
    source = parse_options(InputOptions(), picked(given, InputOptions))
    if source.prompt == ():
        raise InputError("prompt is an empty list")
    prompts = read_prompts(source.prompt_file_path) if source.prompt_file_path else list(source.prompt or ())
    return Job(prompts, source.latents_path, sampling, parse_options(OutputOptions(), picked(given, OutputOptions)))


def _contradictions(output: OutputOptions) -> list[str]:
    name = output.output_file_name
    qualities = (output.output_quality != "default", output.output_compression is not None)
    steps = output.num_profiled_timesteps
    found = {
        "--output-file-path is the whole path, so give no --output-path or --output-file-name with it": (
            output.output_file_path and (name or output.output_path)
        ),
        "--output-file-name is a name, not a path; use --output-file-path": name and Path(name).name != name,
        "give either --output-quality or --output-compression": all(qualities),
        "an output's name or quality is set, but saving is turned off": (
            not output.save_output and (output.output_file_path or name or any(qualities))
        ),
        "--profile-all-stages and --num-profiled-timesteps need --profile": (
            not output.profile and (output.profile_all_stages or steps is not None)
        ),
        "--num-profiled-timesteps is 0; it must be 1 or more, or -1 for all": steps == 0,
        "--profile-all-stages traces every step, so give no --num-profiled-timesteps with it": (
            output.profile_all_stages and steps is not None
        ),
    }
    return [problem for problem, is_present in found.items() if is_present]
