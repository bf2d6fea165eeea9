"""From flags and a config file to all that `generate` or `serve` needs, checked as far as it can be without torch."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from ..io.text import read_options
from ..offline.job import JOB_OPTIONS, Job, checked_job, overridden
from ..options import EngineOptions, label, parse_options, parse_value, parsers
from ..options.fields import parsers_of
from ..options.files import SourceOptions
from ..options.problems import Problems
from ..options.reading import picked, translated
from ..options.spellings import GROUPS, respelled
from ..options.unsupported import is_as_if_unset
from ..serve.options import KEY_VARIABLE, ServeOptions
from .flags import parse_command

__all__ = ["Generation", "Service", "parse_command", "read_generation", "read_service"]

_GENERATE = (SourceOptions, *JOB_OPTIONS, EngineOptions)
_SERVE = (SourceOptions, ServeOptions, EngineOptions)
_MAPPINGS = (*GROUPS, "component_residency", "diffusers_kwargs", "warmup_sampling_params", "cache_dit_params")


class Generation(NamedTuple):
    model_path: str | None
    engine: EngineOptions
    job: Job
    notes: list[str]


class Service(NamedTuple):
    model_path: str | None
    engine: EngineOptions
    options: ServeOptions
    notes: list[str]


def read_generation(flags: Mapping[str, Any]) -> Generation:
    given, problems = _with_config(flags)
    given, notes = translated(given, _GENERATE, problems)
    _require_model(given, problems)
    job = checked_job(given, problems)
    if len(job.prompts) > 1 and "prompt" in flags:
        notes.append(f"--prompt has {len(job.prompts)} prompts; if they are one, put quotes round it")
    return Generation(*_model_and_engine(given), job, notes)


def read_service(flags: Mapping[str, Any]) -> Service:
    given, problems = _with_config(flags)
    given = {"api_key": os.environ.get(KEY_VARIABLE) or None, **given}
    for name in [name for name in parsers_of(*JOB_OPTIONS) if name in given and name not in parsers_of(*_SERVE)]:
        value = given.pop(name)
        saves = name == "save_output" and parsers.means(value, "true")  # A server always does.
        if not saves and not is_as_if_unset(name, value):
            hint = "; see --default-seed" if name == "seed" else ""
            problems.append(f"{label(name)} belongs to each request, not to the server{hint}")
    given, notes = translated(given, _SERVE, problems)
    _require_model(given, problems)
    problems.raise_any()
    return Service(*_model_and_engine(given), parse_options(ServeOptions(), picked(given, ServeOptions)), notes)


def _require_model(given: Mapping[str, Any], problems: Problems) -> None:
    if given.get("model_path") is None and not given.get("transformer_path"):
        problems.append("--model-path is required: a pipeline folder, a Hub id, or demo")


def _model_and_engine(given: Mapping[str, Any]) -> tuple[str | None, EngineOptions]:
    model_path = parse_options(SourceOptions(), picked(given, SourceOptions)).model_path
    return model_path, parse_options(EngineOptions(), picked(given, EngineOptions))


def _with_config(flags: Mapping[str, Any]) -> tuple[dict[str, Any], Problems]:
    problems = Problems(getattr(flags, "problems", ()))
    given = respelled(flags, problems)
    if "config" not in given:
        return given, problems
    earlier = len(problems)
    with problems.gathering():
        given = overridden(respelled(_read_config(given["config"]), problems), given)
    if len(problems) > earlier:  # Without the file, whatever it holds would be reported as missing.
        problems.raise_any()
    return given, problems


def _read_config(written: Any) -> dict[str, Any]:
    path = parse_value("config", parsers.path, written)
    stored: dict[str, Any] = {}
    for key, value in read_options(path, lambda key: _name_of(key) in _MAPPINGS).items():
        name = _name_of(key)
        if name == "config":
            raise InputError(f"{path} cannot name another config file")
        if name in stored:
            raise InputError(f"{path} sets {name!r} twice")
        stored[name] = value
    return {name: value for name, value in stored.items() if value is not None}


def _name_of(key: str) -> str:
    return key.strip().lstrip("-").replace("-", "_")
