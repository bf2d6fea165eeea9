"""The commands and their flags: --help, and from the words of a command line to values by name."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from .._version import __version__
from ..errors import InputError
from ..offline.job import JOB_OPTIONS
from ..options import (
    ApproximateOptions,
    CommonOptions,
    EngineOptions,
    FamilyOptions,
    FileOptions,
    LongLiveOptions,
    MemoryOptions,
    ModelOptions,
    ParallelOptions,
    WarmupOptions,
    label,
    option,
    sglang,
)
from ..options.fields import parsers_of
from ..options.files import SIZES, InputOptions, OutputOptions, SourceOptions
from ..options.parsers import Parser, boolean, nonblank
from ..options.problems import Problems
from ..options.spellings import RENAMED, SHORTHANDS, SYNONYMS
from ..options.suggestions import suggestion
from ..serve.options import AccessOptions, Limits, RequestDefaults, ServeOptions
from .measuring import BenchOptions, TuneOptions

_SWITCH: dict[str, Any] = {"nargs": "?", "metavar": "BOOL"}
_FLAG = re.compile(r"--(\w[\w.-]*)(?:=(.*))?", re.DOTALL)
_ENGINE = (ApproximateOptions, ModelOptions, FileOptions, MemoryOptions, ParallelOptions, WarmupOptions)
# `generate` and `serve` each know the other's flags, in order to say what becomes of them.
_RUNNER = parsers_of(SourceOptions, ServeOptions, *JOB_OPTIONS, EngineOptions) | dict.fromkeys(SHORTHANDS, boolean)
_RUNNER["lora_weight_name"] = _RUNNER["lora_path"]  # They are repeated in pairs.


@dataclass(frozen=True)
class DoctorOptions:
    device: str | None = option(nonblank, "cpu, cuda or cuda:N (default: a GPU if present)")


@dataclass(frozen=True)
class CoverageOptions:
    models: str | None = option(nonblank, "class names, such as SD3Transformer2DModel (default: all)")


class Command(NamedTuple):
    help: str
    sections: tuple[Any, ...]
    usage: str | None = None


COMMANDS = {
    "generate": Command(
        "make a video or a picture",
        (SourceOptions, InputOptions, CommonOptions, FamilyOptions, LongLiveOptions, OutputOptions, *_ENGINE),
        "ditfuse generate --model-path MODEL (--prompt TEXT | --prompt-file-path FILE) [options]",
    ),
    "serve": Command(
        "keep a model loaded, for HTTP clients",
        (SourceOptions, AccessOptions, Limits, RequestDefaults, *_ENGINE),
        "ditfuse serve --model-path MODEL [options]",
    ),
    "doctor": Command("show what was built, and check every kernel", (DoctorOptions,)),
    "bench": Command("time the kernels on this machine", (BenchOptions,)),
    "tune": Command("find the fastest kernels for this machine", (TuneOptions,)),
    "coverage": Command("show what patch fuses in diffusers' transformers", (CoverageOptions,)),
}


class Flags(dict[str, Any]):
    """Those that could be read. What was wrong with the others is reported later, along with any bad values."""

    def __init__(self) -> None:
        self.problems = Problems()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def help_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ditfuse", description="Diffusion transformers on fused kernels.", allow_abbrev=False)
    parser.add_argument("--version", "-v", action="version", version=f"ditfuse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        own = commands.add_parser(name, help=command.help, usage=command.usage)
        for kind in command.sections:
            _describe(own.add_argument_group(kind.__doc__) if len(command.sections) > 1 else own, kind)
    return parser


def _describe(group: Any, kind: Any) -> None:
    for field in dataclasses.fields(kind):
        names = [field.name, *(synonym for synonym in SYNONYMS if SYNONYMS[synonym] == field.name)]
        parse = field.metadata["parse"]
        style = _SWITCH if parse is boolean else {"metavar": "X", "nargs": "+" if _takes_list(parse) else None}
        group.add_argument(*map(label, names), help=field.metadata["help"], **style)
    if kind is CommonOptions:
        for name, (width, height) in SIZES.items():
            group.add_argument(label(name), help=f"{width} x {height}, rounded down if the model must", **_SWITCH)
    if kind is OutputOptions:
        group.add_argument("--no-save-output", help="write no video or picture", **_SWITCH)


def parse_command(argv: Sequence[str]) -> tuple[str, Flags]:
    """argparse only explains: it stops at the first mistake, and cannot take names such as --component-paths.vae."""
    if not argv or argv[0] not in COMMANDS:
        help_parser().parse_args(argv[:1])
    command, *words = argv
    if {"-h", "--help"} & set(words):
        help_parser().parse_args([command, "--help"])
    runs_model = command in ("generate", "serve")
    own = parsers_of(*COMMANDS[command].sections)
    flags = Flags()
    groups = _grouped(words)
    if runs_model and groups and not groups[0][0] and not {"model-path", "model_path"} & dict(groups).keys():
        groups[0] = "model-path", groups[0][1]
    for written, values in groups:
        name = written.replace("-", "_")
        meant = RENAMED.get(name, name) if runs_model else name
        parse = (_RUNNER if runs_model else own).get(meant)
        # In SGLang a network's weights are not its path, so the one must not quietly replace the other.
        name = name if "weights_path" in name else meant
        with flags.problems.gathering():
            if not written:
                raise _stray(values[0])
            if parse:
                _take(flags, name, parse, values)
            elif runs_model and sglang.is_known(name):
                flags[name] = values if len(values) > 1 else values[0] if values else True
            else:
                raise InputError(f"there is no flag --{written[:100]}{suggestion(written, map(label, own))}")
    return command, flags


def _grouped(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag's name, with the values that follow it. Values that follow none come under an empty name."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        flag = _FLAG.fullmatch(word)
        is_value_due = groups[-1][0] and not groups[-1][1]
        if flag and not (is_value_due and " " in word and _is_unknown(flag[1])):  # As in --prompt "--style=raw a cat".
            groups.append((flag[1], [] if flag[2] is None else [flag[2]]))
        else:
            groups[-1][1].append(word)
    return [(name, values) for name, values in groups if name or values]


def _is_unknown(written: str) -> bool:
    name = written.replace("-", "_")
    return not sglang.is_known(name) and all(name not in parsers_of(*each.sections) for each in COMMANDS.values())


def _take(flags: Flags, name: str, parse: Parser, values: list[str]) -> None:
    if not values and parse is not boolean:
        raise InputError(f"{label(name)} needs a value")
    if name == "seed" and len(values) > 1 and all(map(str.isdigit, values)):
        flags[name] = values
        return
    if dashed := next((value for value in values[1:] if re.fullmatch(r"-+[A-Za-z-]*", value)), None):
        raise InputError(f"there is no flag {dashed[:100]}")
    if _takes_list(parse):
        flags[name] = values if name == "prompt" else [*flags.get(name, ()), *values]
        return
    flags[name] = values[0] if values else "true"
    if len(values) > 1:
        raise _stray(values[1])


def _takes_list(parse: Parser) -> bool:
    return hasattr(parse, "takes_list")


def _stray(word: str) -> InputError:
    return InputError(f"{word[:100]!r} follows no flag; put quotes round a value that has spaces")
