"""From what a user gave to checked options. Everything that is wrong is reported in one error."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from ..errors import InputError, note
from .engine import EngineOptions
from .fields import option_names, parse_value, parsers_of
from .problems import Problems
from .sampling import SamplingOptions
from .sglang import Translation, from_environment
from .suggestions import suggestion
from .unsupported import is_as_if_unset, is_listed, remark_on

Options = TypeVar("Options")
# Of SGLang's names that have a meaning here, those that a client may send. None of them names a file.
_FOR_CLIENTS = ("enable_cache_dit", "quality", "chunks_per_shot")


def parse_options(options: Options, given: Mapping[str, Any]) -> Options:
    """`options` with the given values, which have our own names. None leaves an option as it is."""
    problems = Problems()
    changes = parse_values(given, [options], problems)
    problems.raise_any()
    return dataclasses.replace(options, **changes)  # type: ignore[type-var]


def translated(given: Mapping[str, Any], kinds: Sequence[Any], problems: Problems) -> tuple[dict[str, Any], list[str]]:
    """The options in our own words but still as they were written, and notes. What is wrong goes to `problems`."""
    own = parsers_of(*kinds)
    translation = Translation(given, own, problems)
    if EngineOptions in kinds:
        with problems.gathering():
            translation.notes += from_environment(translation.options)
    parse_values(translation.options, kinds, problems)
    return {name: value for name, value in translation.options.items() if name in own}, translation.notes


def accepted(given: Mapping[str, Any], *kinds: Any, besides: Collection[str] = ()) -> dict[str, Any]:
    """Keywords in our words or SGLang's, checked and in ours. Those named in `besides` are not looked at."""
    problems = Problems()
    options, notes = translated({name: given[name] for name in given if name not in besides}, kinds, problems)
    problems.raise_any()
    for message in notes:
        note(message)
    return options | {name: given[name] for name in besides if name in given}


def engine_options(given: Mapping[str, Any]) -> EngineOptions:
    return parse_options(EngineOptions(), accepted(given, EngineOptions))


def from_client(fields: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """An HTTP request's fields, with SGLang's put in our words, noted or refused. Any others are left as they are."""
    theirs = [name for name in fields if name not in known and (name in _FOR_CLIENTS or is_listed(name))]
    context = [name for name in ("step_cache", "enable_teacache", "shot_prompts", "shot_durations") if name in fields]
    if not theirs:
        return dict(fields)
    ours = accepted({name: fields[name] for name in (*theirs, *context)}, SamplingOptions)
    return {name: value for name, value in fields.items() if name not in theirs} | ours


def picked(given: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    return {name: given[name] for name in option_names(kind) if name in given}


def parse_values(given: Mapping[str, Any], kinds: Sequence[Any], problems: Problems) -> dict[str, Any]:
    parsers = parsers_of(*kinds)
    values = {}
    for name, value in given.items():
        with problems.gathering():
            if name not in parsers:
                refuse(name, value, list(parsers))
            elif value is not None:
                values[name] = parse_value(name, parsers[name], value)
    return values


def refuse(name: str, value: Any, known: list[str]) -> None:
    """Raises for a name that is not among the known, unless it is SGLang's and does no harm."""
    if is_as_if_unset(name, value):
        return
    if is_listed(name):
        for message in remark_on(name, value):
            note(message)
        return
    for kind, home in ((EngineOptions, "ditfuse.load"), (SamplingOptions, "generate")):
        if name in option_names(kind):
            if value is None:
                return
            raise InputError(f"{name} is an option of {home}(...)")
    raise InputError(f"there is no option {name[:100]}{suggestion(name, known)}")
