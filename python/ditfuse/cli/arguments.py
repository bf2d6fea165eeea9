"""From flags and a config file to a checked job."""

import argparse
import dataclasses
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .. import __version__
from ..errors import InputError, suggestion
from ..io.text import read_options, read_prompts
from ..options import (
    QUALITIES,
    ApproximateOptions,
    CommonOptions,
    EngineOptions,
    FamilyOptions,
    FileOptions,
    LongLiveOptions,
    MemoryOptions,
    ModelOptions,
    ParallelOptions,
    SamplingOptions,
    label,
    option,
    option_names,
    parse_options,
    parse_value,
    refuse,
)
from ..options.parsers import boolean, choice, nonblank, number
from ..options.parsers import path as _path
from ..options.unsupported import UNSUPPORTED
from ..serve.options import KEY_VARIABLE, AccessOptions, Limits, ServeOptions

SIZES = {"720p": (1280, 720), "1080p": (1920, 1080), "2k": (2560, 1440), "4k": (3840, 2160)}
_SWITCH: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "BOOL"}
_LIST: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "X"}
SYNONYMS = {
    "prompt_path": "prompt_file_path",
    "num_outputs": "num_outputs_per_prompt",
    "dp": "dp_size",
    "data_parallel_size": "dp_size",
}
_ALSO_GIVE_PROMPTS = {"condition_path", "block_prompts", "shot_prompts", "shots_path"}
ENGINE_GROUPS = (ApproximateOptions, ModelOptions, FileOptions, MemoryOptions, ParallelOptions)


@dataclass(frozen=True)
class SourceOptions:
    """Model"""

    model_path: str | None = option(nonblank, "a pipeline folder, a Hub id, or demo (default: --transformer-path's)")
    config: Path | None = option(_path, "a JSON or YAML file of these options; flags override it")


@dataclass(frozen=True)
class InputOptions(SourceOptions):
    """Input"""

    prompt: str | None = option(nonblank, "what to make")
    prompt_file_path: Path | None = option(_path, "a text file with one prompt on each line")
    latents_path: Path | None = option(_path, "in place of a prompt: a .safetensors output, to be decoded again")


@dataclass(frozen=True)
class OutputOptions:
    """Output"""

    save_output: bool = option(boolean, "default true", True)
    output_file_path: Path | None = option(_path, "ends in .mp4, .gif, .webp, .png, .jpg or .safetensors")
    output_path: Path | None = option(_path, "the folder for outputs and traces (default: outputs)")
    output_file_name: str | None = option(nonblank, "a name in that folder (default: a new one made from the prompt)")
    output_quality: str = option(choice(*QUALITIES), ", ".join(QUALITIES), "default")
    output_compression: int | None = option(number(0, 100, whole=True), "quality as a number: 0 to 100 (best)")
    perf_dump_path: Path | None = option(_path, "write stage times and peak memory to this JSON file")
    profile: bool = option(boolean, "write a torch.profiler trace of the first denoising steps", False)
    num_profiled_timesteps: int | None = option(number(-1, 1000, whole=True), "default 5; -1 for all")
    profile_all_stages: bool = option(boolean, "trace the whole of the first output", False)
    log_level: str = option(
        choice("info", "warning", "error"), "info (default); warning or error hide progress", "info"
    )


def _shape(value: Any) -> tuple[int, ...]:
    sizes = tuple(map(number(1, 2**20, whole=True), str(value).replace("x", ",").split(",")))
    if len(sizes) != 4 or sizes[3] % 2:
        raise ValueError("batch,tokens,heads,head size, such as 1,4096,24,128, with an even head size")
    return sizes


@dataclass(frozen=True)
class MeasuringOptions:
    device: str | None = option(nonblank, "cpu, cuda or cuda:N (default: a GPU if present)")
    ops: str | None = option(nonblank, "such as attention,linear,norm_modulate (default: all)")
    models: str | None = option(nonblank, "such as flux.1,wan-5b (default: wan-1.3b,wan-14b,z-image,qwen-image)")
    tokens: int | None = option(number(1, 2**20, whole=True), "instead of each model's own count")
    dtype: str = option(choice("bf16", "fp16", "fp32"), "bf16 (default), fp16 or fp32", "bf16")


@dataclass(frozen=True)
class TuneOptions(MeasuringOptions):
    time_limit: float = option(number(1, 10**6), "seconds for a kernel to compile and run once (default 120)", 120)


@dataclass(frozen=True)
class BenchOptions(MeasuringOptions):
    shape: tuple[int, ...] | None = option(_shape, "your own, in place of the models': batch,tokens,heads,head size")
    rounds: int | None = option(
        number(1, 1000, whole=True), "timed calls of each (default 15; 3 for products on a CPU)"
    )
    torch_compile: bool = option(boolean, "also time torch.compile (default true)", True)
    hopper: bool = option(boolean, "also time the Hopper attention kernel, which has yet to pass on a card", False)
    output_path: Path = option(_path, "the folder for the JSON file and the chart (default: outputs)", Path("outputs"))


def chosen_names(name: str, listed: str | None, known: Collection[str], default: Iterable[str]) -> list[str]:
    return [parse_value(name, choice(*known), item.strip()) for item in listed.split(",")] if listed else list(default)


GROUPS = (InputOptions, SamplingOptions, OutputOptions, EngineOptions)
_KNOWN = [*(name for group in GROUPS for name in option_names(group)), *SIZES, *SYNONYMS, "no_save_output"]
_SERVE_GROUPS = (SourceOptions, ServeOptions, EngineOptions)
_SERVE_KNOWN = [name for group in _SERVE_GROUPS for name in option_names(group)]
_NO_MODEL = "--model-path is required: a pipeline folder, a Hub id, or demo"


class Job(NamedTuple):
    model_path: str | None
    prompts: list[str]
    latents_path: Path | None
    engine: EngineOptions
    sampling: dict[str, Any]
    output: OutputOptions


class Service(NamedTuple):
    model_path: str | None
    engine: EngineOptions
    options: ServeOptions


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _add_flags(parser: Any, kind: Any) -> None:
    for field in dataclasses.fields(kind):
        flags = [label(name) for name in (field.name, *(s for s in SYNONYMS if SYNONYMS[s] == field.name))]
        parse = field.metadata["parse"]
        style = _SWITCH if parse is boolean else _LIST if hasattr(parse, "takes_list") else {"metavar": "X"}
        parser.add_argument(*flags, help=field.metadata["help"], **style)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ditfuse", description="Diffusion transformers on fused kernels.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"ditfuse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    common: dict[str, Any] = {"allow_abbrev": False, "argument_default": argparse.SUPPRESS}
    usage = "ditfuse generate --model-path MODEL (--prompt TEXT | --prompt-file-path FILE) [options]"
    generate = commands.add_parser("generate", help="make a video or a picture", usage=usage, **common)
    for kind in (InputOptions, CommonOptions, FamilyOptions, LongLiveOptions, OutputOptions, *ENGINE_GROUPS):
        group = generate.add_argument_group(kind.__doc__)
        _add_flags(group, kind)
        if kind is CommonOptions:
            for name, (width, height) in SIZES.items():
                group.add_argument(label(name), help=f"{width} x {height}", **_SWITCH)
        if kind is OutputOptions:
            group.add_argument("--no-save-output", help="write no video or picture", **_SWITCH)
    for name in UNSUPPORTED:
        generate.add_argument(label(name), help=argparse.SUPPRESS, **_SWITCH)
    usage = "ditfuse serve --model-path MODEL [options]"
    serve = commands.add_parser("serve", help="keep a model loaded, for HTTP clients", usage=usage, **common)
    for section in (SourceOptions, AccessOptions, Limits, *ENGINE_GROUPS):
        _add_flags(serve.add_argument_group(section.__doc__), section)
    for name in {*UNSUPPORTED, *option_names(SamplingOptions), "prompt"} - {*_SERVE_KNOWN}:
        serve.add_argument(label(name), help=argparse.SUPPRESS, **_SWITCH)
    doctor = commands.add_parser("doctor", help="show what was built, and check every kernel", **common)
    doctor.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if present)")
    _add_flags(commands.add_parser("bench", help="time the kernels on this machine", **common), BenchOptions)
    _add_flags(commands.add_parser("tune", help="find the fastest kernels for this machine", **common), TuneOptions)
    coverage = commands.add_parser("coverage", help="show what patch fuses in diffusers' transformers", **common)
    coverage.add_argument("--models", help="class names, such as SD3Transformer2DModel (default: all)", metavar="X")
    return parser


def parse_command(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The subcommand, and the flags that were given."""
    namespace, strays = _build_parser().parse_known_args(argv)
    given = vars(namespace)
    if strays and strays[0].startswith("-"):
        others = {"serve": _SERVE_KNOWN, "bench": option_names(BenchOptions), "tune": option_names(TuneOptions)}
        flag = strays[0].partition("=")[0]
        known = (others | {"coverage": ["models"]}).get(given["command"], _KNOWN)
        raise InputError(f"there is no flag {flag}{suggestion(flag, map(label, known))}")
    if strays:
        raise InputError(f"{strays[0]!r} follows no flag; put quotes round a value that has spaces")
    return given.pop("command"), given


def read_job(flags: dict[str, Any]) -> Job:
    given = _spelled_out(flags)
    if "config" in given:
        stored = _read_config(parse_value("config", _path, given["config"]))
        # A flag replaces its alternatives in the file, as well as its namesake.
        for rivals in (("prompt", "prompt_file_path", "latents_path"), ("output_quality", "output_compression")):
            if any(name in given for name in rivals):
                stored = {name: value for name, value in stored.items() if name not in rivals}
        given = {**stored, **given}
    for name in given:
        if name not in _KNOWN:
            refuse(name, given[name], _KNOWN)
    chosen = {kind: {name: given[name] for name in option_names(kind) if name in given} for kind in GROUPS}
    source = parse_options(InputOptions(), chosen[InputOptions])
    output = parse_options(OutputOptions(), chosen[OutputOptions])
    parse_options(SamplingOptions(), chosen[SamplingOptions])  # Bad numbers are refused before torch is imported.
    if source.model_path is None and not given.get("transformer_path"):
        raise InputError(_NO_MODEL)
    sources = 3 - [source.prompt, source.prompt_file_path, source.latents_path].count(None)
    if sources > 1 or not (sources or given.keys() & _ALSO_GIVE_PROMPTS):
        raise InputError("give either --prompt or --prompt-file-path (or --latents-path, to decode)")
    if source.latents_path and chosen[SamplingOptions]:
        raise InputError(f"--latents-path only decodes, so {label(min(chosen[SamplingOptions]))} would have no effect")
    _check_combinations(output)
    prompts = read_prompts(source.prompt_file_path) if source.prompt_file_path else [*filter(None, [source.prompt])]
    engine = parse_options(EngineOptions(), chosen[EngineOptions])
    return Job(source.model_path, prompts, source.latents_path, engine, chosen[SamplingOptions], output)


def read_service(flags: dict[str, Any]) -> Service:
    stored = _read_config(parse_value("config", _path, flags["config"])) if "config" in flags else {}
    given = {"api_key": os.environ.get(KEY_VARIABLE) or None, **stored, **flags}
    for name in given:
        if name in _SERVE_KNOWN:
            continue
        if name in ("prompt", *option_names(SamplingOptions)):
            raise InputError(f"{label(name)} belongs to each request, not to the server")
        if name in ("webui_port", "scheduler_port"):
            raise InputError(f"{label(name)} is not supported: everything is served on --port")
        refuse(name, given[name], _SERVE_KNOWN)
    chosen = {kind: {name: given[name] for name in option_names(kind) if name in given} for kind in _SERVE_GROUPS}
    model_path = parse_options(SourceOptions(), chosen[SourceOptions]).model_path
    if model_path is None and not given.get("transformer_path"):
        raise InputError(_NO_MODEL)
    engine = parse_options(EngineOptions(), chosen[EngineOptions])
    options = parse_options(ServeOptions(), chosen[ServeOptions])
    return Service(model_path, engine, options)


def _read_config(path: Path) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for key, value in read_options(path).items():
        name = key.strip().lstrip("-").replace("-", "_")
        name = SYNONYMS.get(name, name)
        if name == "config":
            raise InputError(f"{path} cannot name another config file")
        if name in stored:
            raise InputError(f"{path} sets {name!r} twice")
        stored[name] = value
    return _spelled_out({name: value for name, value in stored.items() if value is not None})


def _spelled_out(given: dict[str, Any]) -> dict[str, Any]:
    """With each shorthand replaced by the options that it stands for."""
    shorthands: dict[str, dict[str, Any]] = {name: {"width": w, "height": h} for name, (w, h) in SIZES.items()}
    shorthands["no_save_output"] = {"save_output": False}
    spelled = {name: value for name, value in given.items() if name not in shorthands}
    for name, meaning in shorthands.items():
        if name in given and parse_value(name, boolean, given[name]):
            if clash := meaning.keys() & spelled.keys():
                raise InputError(f"{label(name)} sets {label(min(clash))}, which is already set")
            spelled |= meaning
    return spelled


def _check_combinations(output: OutputOptions) -> None:
    quality = (output.output_quality != "default", output.output_compression is not None)
    if output.output_file_path and (output.output_file_name or output.output_path):
        raise InputError("--output-file-path is the whole path, so give no --output-path or --output-file-name with it")
    if output.output_file_name and Path(output.output_file_name).name != output.output_file_name:
        raise InputError("--output-file-name is a name, not a path; use --output-file-path")
    if all(quality):
        raise InputError("give either --output-quality or --output-compression")
    if not output.save_output and (output.output_file_path or output.output_file_name or any(quality)):
        raise InputError("an output's name or quality is set, but saving is turned off")
    if not output.profile and (output.profile_all_stages or output.num_profiled_timesteps is not None):
        raise InputError("--profile-all-stages and --num-profiled-timesteps need --profile")
    if output.num_profiled_timesteps == 0:
        raise InputError("--num-profiled-timesteps is 0; it must be 1 or more, or -1 for all")
    if output.profile_all_stages and output.num_profiled_timesteps is not None:
        raise InputError("--profile-all-stages traces every step, so give no --num-profiled-timesteps with it")
